"""The backward pass of a batch that counts for nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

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
        return tuple(None if gradient is None else zero(gradient) for gradient in gradients)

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
