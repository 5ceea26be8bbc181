"""Measuring a step's loss and gradients, and telling a spike from noise."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from hookfit import Output, State
from hookfit_recipes.live import local

FIRST_STEPS = 5
_ENOUGH_LOSSES = 50  # The highest of fewer says little about the noise, so the limit is wider.
_SHARE_OF_THE_FALL = 1 / 8


@dataclass
class Losses:
    """The losses of the latest updates, oldest first.

    Attributes:
        start: The lowest loss of the run's first steps.
    """

    values: list[float] = field(default_factory=list)
    start: float = math.inf

    def add(self, loss: float, window: int) -> None:
        if len(self.values) < FIRST_STEPS:
            self.start = min(self.start, loss)
        self.values.append(loss)
        del self.values[: -2 * window]

    def limit(self, factor: float, window: int) -> float:
        """The highest loss that is not a spike."""
        # Leave out the newer half, or a loss that grows a little in each step would never count.
        earlier = self.values[: (len(self.values) + 1) // 2]
        if not earlier:
            return math.inf
        high, low = max(earlier), min(earlier)
        # A loss near 0 varies by large factors, and a loss may be negative.
        size = max(abs(high), high - low, (self.start - high) * _SHARE_OF_THE_FALL)
        widened = factor * max(1, min(_ENOUGH_LOSSES, window) / len(earlier))
        return high + (widened - 1) * size if size else math.inf


class StepReading:
    """Sums a step's loss on the device, and reads it together with the state of the gradients."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._total = self._weight = self._scalar(0)
        self.has_batches = False

    def add(self, output: Output) -> None:
        assert output.loss is not None
        assert output.weight is not None
        loss, weight = self._scalar(output.loss), self._scalar(output.weight)
        total = loss if output.reduction == "sum" else loss * weight
        self._total = self._total + total.where(weight > 0, 0)  # A mean over no items is NaN.
        self._weight = self._weight + weight
        self.has_batches = True

    def read(self, state: State) -> tuple[float | None, bool]:
        """The loss for each item over all processes, and whether every gradient is finite.

        The loss is None for a step without items. The host waits for the device once.
        """
        pieces = [local(each.grad) for each in state.parameters() if each.grad is not None]
        pieces = [each.coalesce().values() if each.is_sparse else each for each in pieces]
        pieces = [each for each in pieces if each.numel()]
        zero_if_finite = self._scalar(get_total_norm(pieces, math.inf) * 0 if pieces else 0)
        sums = state.world.sum(torch.stack([self._total, self._weight, zero_if_finite]))
        total, weight, zero = state.read_scalars(*sums)
        return total / weight if weight else None, zero == 0

    def _scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self._device, torch.float32)
        return torch.full((), value, dtype=torch.float32, device=self._device)
