"""Running means, exact however the batches were sized."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hookfit.parts.metrics import Metrics, Term, scalar
from hookfit.parts.sizes import Number, Size, to_number
from hookfit.values.output import Output
from hookfit.values.world import World


def measure(output: Output, size: Size, metrics: Metrics) -> list[Term]:
    """What one batch adds to the means."""
    _, weight, count = size
    summed = output.reduction == "sum"
    terms = [("loss", to_number(output.loss), weight, summed)]  # type: ignore[arg-type]
    if output.logs:
        for name, value in output.logs.items():
            metrics.check_unused(name, "Output.logs")
            terms.append((name, scalar(value, f"Output.logs[{name!r}]"), weight, summed))
    if metrics.functions:
        terms += metrics.of_batch(output, count)
    return terms


class Means:
    """Sums and their weights by name, since a given count of samples and seconds."""

    def __init__(self, samples: int = 0, seconds: float = 0.0) -> None:
        self.sums: dict[str, tuple[Number, Number]] = {"loss": (0.0, 0.0)}
        self.samples, self.seconds = samples, seconds

    def add(self, terms: Iterable[Term]) -> None:
        sums = self.sums
        for name, value, weight, summed in terms:
            total = value if summed else value * weight
            # A mean over no items is often NaN, and must add nothing.
            if type(weight) is Tensor:
                total = torch.where(weight > 0, total, 0.0)
            elif not weight:
                total = 0.0
            old_total, old_weight = sums.get(name, (0.0, 0.0))
            sums[name] = old_total + total, old_weight + weight

    def totals(self) -> list[tuple[str, float, float]]:
        return [(name, float(total), float(weight)) for name, (total, weight) in self.sums.items()]

    def add_totals(self, totals: Iterable[tuple[str, float, float]]) -> None:
        self.add((name, total, weight, True) for name, total, weight in totals)

    def read(self, world: World) -> dict[str, float]:
        """The means over all processes. One over no items is NaN."""
        joined = Means()
        for totals in world.gather(self.totals()):
            joined.add_totals(totals)
        return {name: total / n if n else float("nan") for name, total, n in joined.totals()}

    def loss_if_ready(self) -> float | None:
        """This process's mean loss, unless reading it would wait for the device."""
        total, weight = self.sums["loss"]
        if isinstance(total, Tensor) or isinstance(weight, Tensor) or not weight:
            return None
        return total / weight

    def state_dict(self) -> dict[str, Any]:
        return {"terms": self.totals(), "samples": self.samples, "seconds": self.seconds}

    def load_state_dicts(self, saved: dict[str, Any], others: list[dict[str, Any]]) -> None:
        """Continue from `saved`'s start, with the sums of `others` added."""
        self.samples, self.seconds = saved["samples"], saved["seconds"]
        for other in others:
            self.add_totals(other["terms"])
