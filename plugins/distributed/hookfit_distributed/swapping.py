"""Averaging a small model's gradients between two processes on one machine, without gloo.

gloo's threads compete with the training thread for the cores, and their all-reduce can take longer
than the rest of a small model's step. The result here is gloo's bit for bit, because the sum of two
numbers does not depend on their order. That would not hold for three processes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from hookfit_distributed.star import Swap

# Larger gradients go through gloo, which sends them while the backward pass goes on.
_MOST_BYTES = 4 * 2**20


def can_swap(parameters: Sequence[Tensor]) -> bool:
    first = parameters[0]
    is_uniform = all(p.is_cpu and p.dtype == first.dtype for p in parameters)
    return is_uniform and 0 < sum(p.nbytes for p in parameters) <= _MOST_BYTES


class Swapper:
    """A communication hook for torch's reducer. It sends all buckets together, with the last."""

    def __init__(self, swap: Swap, parameters: Sequence[Tensor]) -> None:
        size = sum(p.nbytes for p in parameters)
        dtype = parameters[0].dtype.to_real()  # A bucket holds a complex number as two real ones.
        self._swap, self._bytes = swap, (bytearray(size), bytearray(size))
        self._mine, self._theirs = (torch.frombuffer(each, dtype=dtype) for each in self._bytes)
        self._waiting: list[tuple[Tensor, Future[Tensor]]] = []

    def average(self, bucket: Any) -> Future[Tensor]:
        """`bucket` is a `torch.distributed.GradBucket`."""
        averaged: Future[Tensor] = Future()
        self._waiting.append((bucket.buffer().detach(), averaged))
        if bucket.is_last():
            waiting, self._waiting = self._waiting, []
            lengths = [len(gradients) for gradients, _ in waiting]
            mine, theirs = self._mine.split(lengths), self._theirs.split(lengths)
            for (gradients, _), half in zip(waiting, mine, strict=True):
                torch.mul(gradients, 0.5, out=half)  # Before the sum, as torch's reducer does.
            self._swap(*self._bytes)
            for (gradients, future), *halves in zip(waiting, mine, theirs, strict=True):
                future.set_result(torch.add(*halves, out=gradients))
        return averaged
