"""Zeroing a batch's gradients, and looking at a step's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hookfit.tensors.weights import local
from hookfit.values.errors import UsageError
from hookfit.values.types import Number

Gradients = tuple[Tensor | None, ...]


@contextmanager
def zeroed_backward(loss: Tensor, weight: Number, is_safe: bool) -> Iterator[None]:
    """Make every gradient that flows from `loss` zero, if `weight` is 0.

    A batch of weight 0 still needs its backward pass: other processes wait for it, and optimizers
    treat a zero gradient and a missing one differently. Scaling the loss by 0 is not enough, since
    a mean over no items sends NaN back.

    Args:
        weight: 0, or a tensor on the device. That is not read, so the device does the choosing.
        is_safe: Whether this loss is known to give zeros by itself when no target counts.
    """
    counts = weight > 0 if isinstance(weight, Tensor) else None

    def zero(gradient: Tensor) -> Tensor:
        if counts is None:
            return torch.zeros_like(gradient)
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            gradient.values().copy_(zero(gradient.values()))
            return gradient
        return gradient.where(counts.to(gradient.device), 0)

    def hook(gradients: Gradients, _: object) -> Gradients:
        return tuple(None if each is None else zero(each) for each in gradients)

    seen, hooked = set(), []
    pending = [] if is_safe and counts is not None else [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            sources = [source for source, _ in node.next_functions if source is not None]
            pending += sources
            # On the device each hook costs kernels, so hook only where gradients leave the graph:
            # to a parameter, or to a custom function, which may run a backward pass of its own.
            leaves = any(not s.next_functions or isinstance(s, BackwardCFunction) for s in sources)
            if counts is None or leaves:
                hooked.append(node.register_hook(hook))
    try:
        yield
    finally:
        for handle in hooked:
            handle.remove()


def largest_gradients(parameters: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    """The largest magnitude among this process's gradients, which is NaN if any of them is."""
    pieces = [local(each.grad) for each in parameters if each.grad is not None]
    pieces = [each.coalesce().values() if each.is_sparse else each for each in pieces]
    pieces = [each for each in pieces if each.numel()]
    return [("largest gradient", torch.nn.utils.get_total_norm(pieces, math.inf))] if pieces else []


def refuse_per_sample_gradients(parameters: Sequence[Tensor], batches: int) -> None:
    """An optimizer that clips each sample's gradient must see it unscaled."""
    if batches > 1 and any(getattr(each, "grad_sample", None) is not None for each in parameters):
        raise UsageError(
            "The model keeps a gradient for each sample, as under Opacus, and accumulation would "
            "scale those before they are clipped. Leave accumulate= out. For large batches, use "
            "Opacus's BatchMemoryManager."
        )
