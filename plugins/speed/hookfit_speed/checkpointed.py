"""A module's forward method under `torch.utils.checkpoint`, with nothing done twice.

torch repeats a block with the generators of torch as they were. Here the repeat also finds Python's
and NumPy's generators, the block's own values and the arguments as they were, and leaves them all
unchanged.
"""

import copy
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from hookfit import UsageError, preserve_rng
from hookfit.toolkit import Journal, map_children, remember_rng, without_cudnn


class CheckpointedForward:
    """Stands in for `module.forward`. The module keeps its class, its names and its hooks."""

    stateless = True  # What it keeps is not the module's state.

    def __init__(self, name: str, module: nn.Module, device: torch.device) -> None:
        self._name, self._module = name, module
        self._device = device
        self._spare: list[Journal] = []  # Those that no graph needs any more.
        # cuDNN's dropout cannot be rewound, so the repeat would draw other masks.
        self._avoids_cudnn = any(isinstance(m, nn.RNNBase) and m.dropout for m in module.modules())
        self._was_own_attribute = "forward" in vars(module)
        self.__wrapped__: Callable[..., Any] = module.forward  # For inspect.signature.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": []}  # A copy of the model has no use for them.

    def install(self) -> None:
        vars(self._module)["forward"] = self

    def remove(self) -> None:
        self._spare = []
        if self._was_own_attribute:
            vars(self._module)["forward"] = self.__wrapped__
        else:
            del vars(self._module)["forward"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():  # The compiler takes the side effects out itself.
            return checkpoint(self.__wrapped__, *args, use_reentrant=False, **kwargs)
        if any(map(is_lazy, (*self._module.parameters(), *self._module.buffers()))):
            return self.__wrapped__(*args, **kwargs)  # Initializing cannot be repeated.
        return self._checkpointed(args, kwargs)

    def _note(self) -> Journal:
        """To renew a journal is quicker than to make one."""
        if not self._spare:
            return Journal({"block": self._module})
        journal = self._spare.pop()
        journal.renew(journal.changes(thorough=False))
        return journal

    def _checkpointed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [each if isinstance(each, Tensor) else None for each in args]
        others = [None if isinstance(each, Tensor) else each for each in args]
        # The first pass may change its arguments, as it does a cache of keys and values.
        first, before = [(others, kwargs)], _copy_around_tensors((others, kwargs), {})
        given = (*args, *kwargs.values())
        inputs = [each for each in given if isinstance(each, Tensor) and not each.is_inference()]
        versions = [each._version for each in inputs]
        device = next((each.device for each in inputs if not each.is_cpu), self._device)
        rewind_rng, journal = remember_rng(device), self._note()

        def call(tensors: tuple[Tensor | None, ...], others: list[Any], named: Any) -> Any:
            joined = (other if t is None else t for t, other in zip(tensors, others, strict=True))
            with without_cudnn() if self._avoids_cudnn else nullcontext():
                return self.__wrapped__(*joined, **named)

        def run(*tensors: Tensor | None) -> Any:
            if first:
                return call(tensors, *first.pop())
            with preserve_rng(device), journal.as_noted():
                rewind_rng()
                return call(tensors, *_copy_around_tensors(before, {}))

        weakref.finalize(run, self._spare.append, journal)
        result = checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
        if versions != [each._version for each in inputs]:
            raise UsageError(
                f"Recompute cannot repeat the block {self._name!r}: it changes its input in place. "
                "Turn inplace= off in its first layer, or name a block that starts earlier."
            )
        return result


def _copy_around_tensors(value: Any, copies: dict[int, Any]) -> Any:
    """Copy containers and plain objects. The tensors, modules and functions inside are shared."""
    if isinstance(value, (Tensor, Enum, ModuleType)) or callable(value):
        return value
    if id(value) in copies:
        return copies[id(value)]
    rebuilt = map_children(value, lambda child: _copy_around_tensors(child, copies))
    if rebuilt is not value or not getattr(value, "__dict__", None):
        return rebuilt
    copies[id(value)] = new = copy.copy(value)
    vars(new).update({key: _copy_around_tensors(each, copies) for key, each in vars(value).items()})
    return new
