"""The processes that share a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class World:
    """This process's place among those that train together. `World()` is a single process.

    Every process must call `sum` and `gather` equally often and in the same order.

    Attributes:
        rank: This process's number, from 0. Only rank 0 should print and write.
        size: How many processes there are.
        sum: Returns the element-wise sum of a tensor over all processes, on the tensor's device.
        gather: Returns a list of every process's value, by rank.
        device: The accelerator that belongs to this process, if there is one.
        close: Called once, after every other cleanup of the run.

    Example:
        total = state.world.sum(torch.tensor(float(count))).item()
    """

    rank: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = field(default=lambda tensor: tensor, repr=False)
    gather: Callable[[Any], list[Any]] = field(default=lambda value: [value], repr=False)
    device: torch.device | None = None
    close: Callable[[], None] = field(default=lambda: None, repr=False)
