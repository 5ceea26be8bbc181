"""A layer that runs out of memory, and data to train it on."""

import torch
from torch import nn

from reference import make_batches


class SmallMemory(nn.Module):
    """Passes its input on, and runs out of memory above `rows`, in forward or in backward.

    Attributes:
        fitted, failed: The numbers of rows that it has been given.
    """

    def __init__(self, rows, where="forward"):
        super().__init__()
        self.rows, self.where = rows, where
        self.fitted, self.failed = [], []

    def forward(self, x):
        rows = len(x)
        if self.where == "forward":
            self._check(rows)
        elif x.requires_grad and torch.is_grad_enabled():
            x = x.clone()
            x.register_hook(lambda _: self._check(rows))
        return x

    def _check(self, rows):
        if rows > self.rows:
            self.failed.append(rows)
            raise torch.OutOfMemoryError(f"No room for {rows} rows")
        self.fitted.append(rows)


def limited_model(rows=1000, where="forward", *middle):
    """An MLP 6-8-3 whose layer 1 is a `SmallMemory`."""
    torch.manual_seed(0)
    first, last = nn.Linear(6, 8), nn.Linear(8, 3)
    return nn.Sequential(first, SmallMemory(rows, where), *middle, nn.Tanh(), last)


def partly_ignored(*sizes):
    """Batches in which the first three targets, and every fifth, are ignored."""
    batches = make_batches(*sizes)
    for _, y in batches:
        y[:3] = y[::5] = -100
    return batches
