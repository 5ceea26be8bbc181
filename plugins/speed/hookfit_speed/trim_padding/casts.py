"""Casting a frozen weight once for all groups. Autocast remembers only trained weights' casts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = (F.linear, torch.addmm)


class SharedCasts(TorchFunctionMode):
    """Without this, each group of a LoRA model would keep its own copy of all the weights."""

    def __init__(self) -> None:
        super().__init__()
        # Only the autograd graph keeps them alive, so none is kept that was not before.
        self._casts: WeakValueDictionary[object, Tensor] = WeakValueDictionary()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _PRODUCTS and not torch.compiler.is_compiling():
            args = list(map(self._cast, args))
        return function(*args, **(kwargs or {}))

    def _cast(self, value: Any) -> Any:
        is_frozen = type(value) is nn.Parameter and not value.requires_grad
        if not is_frozen or value.dtype != torch.float32:
            return value
        if not torch.is_autocast_enabled(value.device.type):  # A layer may turn it off.
            return value
        dtype = torch.get_autocast_dtype(value.device.type)
        key = id(value), value._version, dtype
        if (cast := self._casts.get(key)) is None:
            cast = self._casts[key] = value.to(dtype)
        return cast
