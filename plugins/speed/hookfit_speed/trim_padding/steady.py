"""Making two passes over the same rows comparable, whatever their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_RATES = ("dropout_p", "dropout")  # The arguments of fused attention and of cuDNN's RNNs.
_WITH_KINKS = {"relu", "leaky_relu", "prelu_kernel", "threshold", "hardtanh"}


class WithoutDropout(TorchDispatchMode):
    """Dropout keeps every value. Unlike eval mode, this leaves all else as it is in training.

    Attributes:
        has_halves: Whether a product was computed with 16 bits.
        has_kinks: Whether there was a ReLU. Rounding may switch one, which changes gradients more.
    """

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.has_halves = self.has_kinks = False

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        args, kwargs = list(args), dict(kwargs or {})
        name = operator.overloadpacket.__name__.strip("_")
        if operator is torch.ops.aten.bernoulli_.float:
            chance = args[1] if len(args) > 1 else 0.5  # torch leaves out a default.
            return args[0].fill_(chance)  # Dropout goes on to divide its mask by this.
        if name == "native_dropout":
            args[1:] = 0.0, False  # With only a rate of 0, CUDA still drops one value in 2**25.
        for index, argument in enumerate(operator._schema.arguments):
            if argument.name in _RATES and index < len(args):
                args[index] = 0.0
            elif argument.name in _RATES and argument.name in kwargs:
                kwargs[argument.name] = 0.0
        result = operator(*args, **kwargs)
        self.has_kinks |= name in _WITH_KINKS
        if isinstance(result, Tensor) and name.endswith("mm"):
            self.has_halves |= result.dtype in (torch.float16, torch.bfloat16)
        return result
