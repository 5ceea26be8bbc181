"""Seeing what the caller's own loss is a mean over, as it is computed. That needs no graph."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookfit.report.terms import to_number
from hookfit.values.types import Number

_KEEPS_SCALE = {"neg", "to", "float", "double", "clone", "squeeze", "detach", "nan_to_num"}
_ADDS = {"add", "sub", "rsub", "radd", "iadd", "isub"}
_MULTIPLIES = {"mul", "rmul", "imul"}
_DIVIDES = {"div", "truediv", "itruediv", "true_divide"}
_OF_ELEMENTS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy)
_OF_ELEMENTS += (F.binary_cross_entropy_with_logits,)  # type: ignore[assignment]


class Reduction(NamedTuple):
    """What a scalar is, in terms of the batch.

    Attributes:
        kind: A "sum" over its items; a "weighted" sum, whose weights may already add up to one; a
            "mean" over so many `items`; or "other".
    """

    kind: Literal["sum", "weighted", "mean", "other"]
    items: Number = 0


_OTHER = Reduction("other")


class Reductions(TorchFunctionMode):
    """Follows the scalars that are computed while it is on."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        # By id, with the tensor itself, so that no other gets its id. Only scalars are kept.
        self._found: dict[int, tuple[Tensor, Reduction]] = {}
        self._pauses: list[bool] = []  # For each call of the model, whether it turned this off.
        self._is_weighted = False  # Whether the items may have been given weights.

    def of(self, value: object) -> Reduction | None:
        return self._found[id(value)][1] if id(value) in self._found else None

    @contextmanager
    def outside(self, model: nn.Module) -> Iterator[None]:
        """Be on, but not inside a call of the model, whose layers would lose their fast paths."""
        with ExitStack() as stack:
            stack.enter_context(self)
            if not isinstance(model, torch.jit.ScriptModule) and not _is_compiled_in_place(model):
                stack.enter_context(model.register_forward_pre_hook(self._pause, prepend=True))
                stack.enter_context(model.register_forward_hook(self._go_on, always_call=True))
            yield

    def _pause(self, *_: object) -> None:
        self._pauses.append(torch.overrides._get_current_function_mode() is self)
        if self._pauses[-1]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _go_on(self, *_: object) -> None:
        if self._pauses and self._pauses.pop():
            self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or type(result) is not Tensor or result.is_meta:
            return result
        name = getattr(function, "__name__", "").strip("_")
        if not result.ndim:
            self._found[id(result)] = result, self._reduction(function, name, args, kwargs or {})
        elif name in ("stack", "cat", "softmax") or (
            name in _MULTIPLIES | _DIVIDES and _has_weights(args)
        ):
            self._is_weighted = True
        return result

    def _reduction(
        self,
        function: Callable[..., Any],
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Reduction:
        if function in (F.cross_entropy, F.nll_loss, *_OF_ELEMENTS):
            return _of_torch_loss(function, args, kwargs)
        if not args or not isinstance(args[0], Tensor):
            return _OTHER
        first, second = self.of(args[0]), self.of(args[1]) if len(args) > 1 else None
        if args[0].ndim:
            is_of_samples = self._samples and len(args[0]) % self._samples == 0
            if name == "sum":
                return Reduction("sum" if is_of_samples and not self._is_weighted else "weighted")
            # A mean of a few stacked losses has as many items in every batch.
            is_of_items = is_of_samples or not any(
                r.kind == "mean" for _, r in self._found.values()
            )
            return Reduction("mean", args[0].numel()) if name == "mean" and is_of_items else _OTHER
        if first is None:
            return _OTHER
        if name in _KEEPS_SCALE or name in ("mean", "sum"):
            return first
        if name in _DIVIDES and first.kind in ("sum", "weighted"):
            return Reduction("mean", _number(args[1]))
        if name in _ADDS and second is not None:
            return first if first.kind == second.kind == "sum" else _OTHER
        if name in _ADDS and first.kind != "mean":
            return _OTHER  # A constant would be added once for each batch.
        is_constant = len(args) > 1 and isinstance(args[1], (int, float))
        return first if is_constant and name in _ADDS | _MULTIPLIES | _DIVIDES else _OTHER


def _of_torch_loss(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Reduction:
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | dict(kwargs)
    scores, target, reduction = given["input"], given["target"], given.get("reduction", "mean")
    if reduction != "mean":
        return Reduction("sum") if reduction == "sum" else _OTHER
    if function in _OF_ELEMENTS:
        return Reduction("mean", max(scores.numel(), target.numel()))
    if target.is_floating_point():  # Class probabilities.
        return Reduction("mean", scores.numel() // scores.shape[min(1, scores.ndim - 1)])
    counts = target != given.get("ignore_index", -100)
    if (weight := given.get("weight")) is not None:
        counts = counts * weight[target.clamp(0, len(weight) - 1)]
    return Reduction("mean", to_number(counts.sum()))


def _has_weights(args: Sequence[Any]) -> bool:
    """Whether two tensors meet, of which neither is a mask."""
    return sum(isinstance(value, Tensor) and value.dtype != torch.bool for value in args) > 1


def _number(value: Any) -> Number:
    return to_number(value) if isinstance(value, Tensor) else value


def _is_compiled_in_place(model: nn.Module) -> bool:
    """After `model.compile()`, its hooks would be compiled too."""
    return getattr(model, "_compiled_call_impl", None) is not None
