"""Making an accelerator's kernels safe for a pass that hookfit or a plugin has made up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_TAKE_CLASSES = {"nll_loss_forward", "nll_loss2d_forward"}
_TAKE_ROWS = {"embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"}
_TAKE_DIM_AND_INDEX = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_reduce"),
}
_TAKE_SUBSCRIPTS = {"index", "index_put", "index_put_impl"}

Range = tuple[Tensor, float, float]  # Values, and the lowest and highest that a kernel accepts.


@contextmanager
def checked_indices(device: torch.device) -> Iterator[None]:
    """A context in which an index or a target out of range raises an `IndexError`.

    So does a probability outside 0 to 1. On CUDA each would be a device-side assert, which cannot
    be caught and ends the process. Use this around a pass over a batch that the caller's data never
    held. Each check waits for the device, and compiled code runs uncompiled.

    Example:
        with checked_indices(state.device):
            loss = state.forward(state.model, first_rows).loss
    """
    if device.type == "meta":  # Its tensors have no values.
        yield
        return
    with torch.compiler.set_stance("force_eager"), RangeChecks():
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """A context in which torch uses its own kernels in place of cuDNN's.

    cuDNN refuses an RNN's backward pass in eval mode, keeps an RNN's dropout state where it cannot
    be rewound, and rounds to TF32 by default. torch's kernels do none of that, and are slower.

    Example:
        with without_cudnn():
            saliency = torch.autograd.grad(model.eval()(x).sum(), x)
    """
    # Not cudnn.flags(): that also reads and sets the TF32 flags, and fails if they disagree.
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


class RangeChecks(TorchDispatchMode):
    """Checks the arguments of the operators whose CUDA kernels assert on values."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        full_name = operator.overloadpacket.__name__
        name = full_name.strip("_")  # `scatter_` is checked as `scatter`.
        if torch.is_inference_mode_enabled():  # Only then does `cross_entropy` arrive in one piece.
            with self:
                result = operator.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if operator.namespace == "aten":
            ranges = (*_index_ranges(name, args), *_other_ranges(full_name, args))
            for values, lowest, highest in ranges:
                if not ((values >= lowest) & (values <= highest)).all():
                    raise IndexError(f"{name} got a value outside the range {lowest} to {highest}")
        return operator(*args, **(kwargs or {}))


def _index_ranges(name: str, args: Sequence[Any]) -> Iterator[Range]:
    if name in _TAKE_CLASSES:
        scores, target, _, _, ignore_index = args
        classes = scores.shape[1 if scores.ndim > 1 else 0]
        yield target.long().where(target != ignore_index, 0), 0, classes - 1
    elif name == "multi_margin_loss":
        yield args[1], 0, args[0].shape[-1] - 1
    elif name == "multilabel_margin_loss_forward":
        yield args[1], -1, args[0].shape[-1] - 1
    elif name in ("max_unpool2d", "max_unpool3d"):
        yield args[1], 0, math.prod(args[2]) - 1
    elif name in _TAKE_ROWS:
        yield args[1], 0, len(args[0]) - 1
    elif name in _TAKE_DIM_AND_INDEX or name == "index_fill":
        source, dim, index = args[:3]
        size = source.shape[dim] if source.ndim else 1
        yield index, -size if name == "index_fill" else 0, size - 1
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel() - 1
    elif name in _TAKE_SUBSCRIPTS:
        yield from _subscript_ranges(args[0].shape, args[1])


def _other_ranges(name: str, args: Sequence[Any]) -> Iterator[Range]:
    """Probabilities, counts and conditions."""
    if name == "binary_cross_entropy":
        yield args[0], 0, 1
        yield args[1], 0, 1
    elif name == "bernoulli" and len(args) == 1:
        yield args[0], 0, 1
    elif name == "bernoulli_" and len(args) == 2 and isinstance(args[1], Tensor):
        yield args[1], 0, 1
    elif name == "multinomial":
        yield args[0], 0, torch.finfo(args[0].dtype).max
        yield args[0].ne(0).sum(-1), 1, math.inf
    elif name == "poisson" or (name == "repeat_interleave" and len(args) == 1):
        yield args[0], 0, math.inf
    elif name in ("masked_scatter", "masked_scatter_"):
        target, mask, source = args
        yield torch.broadcast_tensors(mask, target)[0].sum(), 0, source.numel()
    elif name == "_assert_async":
        yield args[0].ne(0), 1, 1


def _subscript_ranges(shape: Sequence[int], subscripts: Sequence[Tensor | None]) -> Iterator[Range]:
    dim = 0
    for subscript in subscripts:
        if subscript is None:  # It stands for `:`.
            dim += 1
        elif subscript.dtype in (torch.bool, torch.uint8):
            dim += subscript.ndim
        else:
            yield subscript.long(), -shape[dim], shape[dim] - 1
            dim += 1
