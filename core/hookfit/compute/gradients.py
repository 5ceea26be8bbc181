"""A backward pass that adds exactly nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def zeroed_backward(loss: Tensor) -> Iterator[None]:
    """Make every gradient that flows from `loss` zero.

    A batch of weight 0 still needs its backward pass: other processes wait for it, and optimizers
    treat a zero gradient and a missing one differently. Scaling the loss by 0 is not enough, since
    a mean over no items sends NaN back.
    """

    def zeros(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else torch.zeros_like(each) for each in gradients)

    nodes, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    handles = [node.register_hook(zeros) for node in nodes]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
