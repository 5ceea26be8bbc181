"""Running means, exact however the batches were sized."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hookfit.parts.batches import Number, Size, to_number
from hookfit.parts.metrics import Metrics, scalar
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.world import World

# A name, its sum over a batch, and how many items went into that sum. The loss comes first.
Term = tuple[str, Number, Number]


def measure(output: Output, size: Size, metrics: Metrics) -> list[Term]:
    """What one batch adds to the means."""
    _, weight, count = size
    summed = output.reduction == "sum"
    terms = [term("loss", to_number(output.loss), weight, summed)]  # type: ignore[arg-type]
    for name, value in output.logs.items():
        if name == "loss" or name in metrics.functions or name in metrics.objects:
            raise UsageError(f"Output.logs has {name!r}, as the loss or a metric does. Rename it.")
        terms.append(term(name, scalar(value, f"Output.logs[{name!r}]"), weight, summed))
    if metrics.functions:
        terms += [term(name, value, count) for name, value in metrics.of_batch(output).items()]
    return terms


def term(name: str, value: Number, weight: Number, summed: bool = False) -> Term:
    # A mean over no items is often NaN, and must add nothing.
    total = value if summed else value * weight
    if isinstance(weight, Tensor):
        return name, torch.where(weight > 0, total, 0.0), weight
    return name, total if weight else 0.0, weight


class Means:
    """Sums and their weights by name, since a given count of samples and seconds."""

    def __init__(self, samples: int = 0, seconds: float = 0.0) -> None:
        self.sums: dict[str, tuple[Number, Number]] = {"loss": (0.0, 0.0)}
        self.samples, self.seconds = samples, seconds

    def add(self, terms: Iterable[Term]) -> None:
        sums = self.sums
        for name, total, weight in terms:
            old_total, old_weight = sums.get(name, (0.0, 0.0))
            sums[name] = old_total + total, old_weight + weight

    def terms(self) -> list[Term]:
        return [(name, float(total), float(weight)) for name, (total, weight) in self.sums.items()]

    def read(self, world: World) -> dict[str, float]:
        """The means over all processes. One over no items is NaN."""
        joined = Means()
        for terms in world.gather(self.terms()):
            joined.add(terms)
        nan = float("nan")
        return {name: float(total / n) if n else nan for name, total, n in joined.terms()}

    def loss_if_ready(self) -> float | None:
        """This process's mean loss, unless reading it would wait for the device."""
        total, weight = self.sums["loss"]
        if isinstance(total, Tensor) or isinstance(weight, Tensor) or not weight:
            return None
        return total / weight

    def state_dict(self) -> dict[str, Any]:
        return {"terms": self.terms(), "samples": self.samples, "seconds": self.seconds}

    def load_state_dicts(self, saved: dict[str, Any], others: list[dict[str, Any]]) -> None:
        """Continue from `saved`'s start, with the sums of `others` added."""
        self.samples, self.seconds = saved["samples"], saved["seconds"]
        for other in others:
            self.add(other["terms"])
