"""Warning where a model does not treat the rows of a batch as separate samples."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hookfit import HookfitWarning


def warn_of_batch_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.training:
            return _warn(
                f"MicroBatch splits the batches, so the {type(module).__name__} {name!r} takes its "
                "statistics from each piece, and the update differs from the whole batch's. To "
                "keep batches whole, save memory with Recompute; or use GroupNorm or LayerNorm."
            )


@contextmanager
def watching_for_time_first(model: nn.Module, cut_lengths: Collection[int]) -> Iterator[None]:
    """Warn if the dimension that is cut meanwhile reaches a layer as the time dimension.

    Args:
        cut_lengths: The lengths of the pieces. The caller fills it inside the `with` block.
    """
    seen: list[tuple[str, int, int]] = []

    def note(name: str, module: nn.Module, args: tuple[object, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            seen.append((name, args[0].shape[0], args[0].shape[1]))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if getattr(module, "batch_first", None) is False:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        yield
    for name in dict.fromkeys(name for name, _, _ in seen):
        steps = {steps for each, steps, _ in seen if each == name}
        samples = {samples for each, _, samples in seen if each == name}
        if not steps.isdisjoint(cut_lengths) and samples.isdisjoint(cut_lengths):
            return _warn(
                f"MicroBatch cuts batches along dimension 0, which the layer {name!r} reads as "
                "time (batch_first=False), so sequences are cut apart. Pass count= and cut= for "
                "the dimension that holds the samples."
            )


def _warn(message: str) -> None:
    warnings.warn(message, HookfitWarning, stacklevel=2)
