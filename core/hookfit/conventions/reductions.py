"""Seeing what the caller's own loss is a mean over, as it is computed. That needs no graph."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookfit.conventions.counting import count_targets
from hookfit.conventions.losses import IGNORED, OF_ELEMENTS
from hookfit.report.terms import to_number
from hookfit.values.types import Number

_KEEPS_SCALE = {"neg", "to", "float", "double", "clone", "squeeze", "detach", "nan_to_num"}
_ADDS = {"add", "sub", "rsub", "radd", "iadd", "isub"}
_MULTIPLIES = {"mul", "rmul", "imul"}
_DIVIDES = {"div", "truediv", "itruediv", "true_divide"}


class Reduction(NamedTuple):
    """What a scalar is, in terms of the batch. Whatever is in doubt is "other".

    Attributes:
        kind: A plain "sum" over its items; a "weighted" sum, whose weights may already add up to
            one; a "total" that is such a sum kept away from 0; a "mean"; or "other".
        items: For a mean, gives the number of its items. For a total, what it was before a clamp.
        terms: How many means have been added up.
    """

    kind: Literal["sum", "weighted", "total", "mean", "other"]
    items: Callable[[], Number] | None = None
    terms: int = 1


_OTHER = Reduction("other")
_SUMS = ("sum", "weighted")


class Reductions(TorchFunctionMode):
    """Follows the scalars that are computed while it is on."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        # By id, with the tensor itself, so that no other gets its id. Only scalars are kept.
        self._found: dict[int, tuple[Tensor, Reduction]] = {}
        self._pauses: list[bool] = []  # For each open pause, whether it turned this off.
        self._totals: list[object] = []  # The sums that have been read as numbers.
        self._selected: set[int] = set()  # How many items each mask has chosen.
        self._has_taken_rows = False  # Whether a tensor was indexed or unbound, as in a loop.
        self.is_weighted = False  # Whether the items may have been given weights.

    def of(self, value: object) -> Reduction | None:
        return self._found[id(value)][1] if id(value) in self._found else None

    def pause(self, *_: object) -> None:
        """Turn this off until `go_on`, unless another mode has been entered inside it."""
        self._pauses.append(torch.overrides._get_current_function_mode() is self)
        if self._pauses[-1]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def go_on(self, *_: object) -> None:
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
        if torch.compiler.is_compiling():
            return result
        name = getattr(function, "__name__", "").strip("_")
        self._has_taken_rows |= name == "unbind" or (name == "getitem" and type(args[1]) is int)
        if type(result) is not Tensor:
            if name in ("item", "float", "int") and (self.of(args[0]) or _OTHER).kind in _SUMS:
                self._totals.append(result)
        elif not result.ndim:
            self._found[id(result)] = result, self._reduction(function, name, args, kwargs or {})
        elif (
            name in ("getitem", "masked_select") and getattr(args[-1], "dtype", None) == torch.bool
        ):
            self._selected.add(len(result))
        elif name in _MULTIPLIES:
            self.is_weighted |= _has_weights(args) or _is_small(args[-1])
        elif name in ("stack", "cat", "softmax", "mean", *_DIVIDES):
            self.is_weighted = True
        return result

    def _reduction(
        self,
        function: Callable[..., Any],
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Reduction:
        if function in (F.cross_entropy, F.nll_loss, *OF_ELEMENTS):
            return _of_torch_loss(function, args, kwargs)
        if not args or not isinstance(args[0], Tensor):
            return _OTHER
        if args[0].ndim:
            return self._of_items(name, args[0])
        first = self.of(args[0]) or _OTHER
        if name in _KEEPS_SCALE or name in ("mean", "sum"):
            return first
        if name.startswith("clamp") and first.kind in _SUMS:
            return Reduction("total", partial(_count, args[0]))
        if len(args) < 2:
            return _OTHER
        if name in _DIVIDES and first.kind in _SUMS:
            return self._of_quotient(args[0], args[1])
        return self._of_two(name, first, args[1])

    def _of_items(self, name: str, items: Tensor) -> Reduction:
        has_samples = len(items) == self._samples
        if name == "sum" and (
            len(items) in self._selected or not len(items) % max(self._samples, 1)
        ):
            return Reduction("sum" if has_samples and not self.is_weighted else "weighted")
        if name == "mean" and (has_samples or len(items) in self._selected):
            count = items.numel()
            return Reduction("mean", lambda: count)
        return _OTHER

    def _of_quotient(self, total: Tensor, divisor: Any) -> Reduction:
        """A sum is a mean once it is divided by another sum, such as a mask's."""
        if isinstance(divisor, (int, float)):
            if divisor in self._totals:
                return Reduction("mean", partial(_count, divisor))
            # As in `max(mask.sum().item(), 1)`, which has waited for the device already.
            is_empty = 0 in self._totals and divisor <= 1 and not total
            return Reduction("mean", lambda: 0) if is_empty else _OTHER
        found = self.of(divisor) or _OTHER
        # A divisor that has a gradient, as in a Dice loss, ties the items' gradients together.
        if found.kind not in (*_SUMS, "total") or divisor.requires_grad:
            return _OTHER
        _guard_against_zero(total, divisor)
        return Reduction("mean", found.items or partial(_count, divisor))

    def _of_two(self, name: str, first: Reduction, other: Any) -> Reduction:
        """A scalar with another, or with a number."""
        second, is_number = self.of(other) or _OTHER, isinstance(other, (int, float))
        if name in _ADDS and first.kind in _SUMS:
            if second.kind in _SUMS:
                return first if first == second else Reduction("weighted")
            return Reduction("total") if is_number else _OTHER
        if name in _MULTIPLIES and is_number and first.kind in _SUMS:
            is_plain = first.kind == "sum" and self._samples > 2 and not _is_small(other)
            return first if is_plain else Reduction("weighted")
        if first.kind != "mean":
            return _OTHER
        if name in _ADDS and first.items and second.items and second.kind == "mean":
            items = partial(_if_equal, first.items, second.items)
            return Reduction("mean", items, first.terms + second.terms)
        may_be_of_samples = self._has_taken_rows or first.terms == self._samples
        if name in _DIVIDES and is_number and other == first.terms and may_be_of_samples:
            return _OTHER  # It may be the average of each sample's own mean.
        return first if is_number and name in _ADDS | _MULTIPLIES | _DIVIDES else _OTHER


def _of_torch_loss(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Reduction:
    # A library may have put its own function in torch's place, with other names for these two.
    names = ["input", "target", *_parameters_of(function)[2:]]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    scores, target, reduction = given["input"], given["target"], given.get("reduction", "mean")
    if reduction != "mean":
        return Reduction("sum") if reduction == "sum" else _OTHER
    if function in OF_ELEMENTS:
        return Reduction("mean", lambda: max(scores.numel(), target.numel()))
    if target.is_floating_point():  # Class probabilities.
        return Reduction("mean", lambda: scores.numel() // scores.shape[min(1, scores.ndim - 1)])
    class_weights = given.get("weight")
    count = partial(count_targets, target, given.get("ignore_index", IGNORED), class_weights)
    if class_weights is not None:  # Without them, torch's own gradient for no targets is 0.
        _guard_against_zero(scores, count())
    return Reduction("mean", count)


def _guard_against_zero(summed: Tensor, count: Number) -> None:
    """A mean over nothing sends NaN back. On a device the engine cannot tell, so stop it here."""
    if summed.requires_grad and isinstance(count, Tensor) and not count.is_cpu:
        summed.register_hook(lambda gradient: gradient.where(count != 0, 0))
        node = summed.grad_fn
        if node and not summed.ndim:  # After `/=`, this is the division's own node.
            node.register_hook(
                lambda sent, _: tuple(g if g is None else g.where(count != 0, 0) for g in sent)
            )


@cache
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _if_equal(first: Callable[[], Number], second: Callable[[], Number]) -> Number:
    """The count of two means that are added up. It is NaN if they have not one count."""
    one, other = first(), second()
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return torch.where(torch.as_tensor(one == other), one, math.nan)
    return one if one == other else math.nan


def _is_small(factor: object) -> bool:
    """Whether this may be one over the number of samples."""
    return isinstance(factor, float) and abs(factor) < 0.5


def _has_weights(args: Sequence[Any]) -> bool:
    """Whether two tensors meet, of which neither is a mask."""
    return sum(isinstance(value, Tensor) and value.dtype != torch.bool for value in args) > 1


def _count(divisor: Number) -> Number:
    """A divisor as a count of items. A negative one, such as a sum of advantages, gives NaN."""
    count = to_number(divisor) if isinstance(divisor, Tensor) else divisor
    if isinstance(count, Tensor):
        return count.where(count >= 0, math.nan)
    return count if count >= 0 else math.nan
