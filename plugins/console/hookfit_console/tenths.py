"""Summing losses over the first and last tenth of an epoch, even if its length is unknown."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

# A weighted sum and its weight. Values on an accelerator stay tensors, to avoid waiting for it.
Sum = tuple[Tensor | float, Tensor | float]
Sums = dict[str, Sum]  # By the name of the loss.

_MOST_SPANS = 256


def add(sums: Sums, more: Mapping[str, Sum]) -> None:
    for name, (total, weight) in more.items():
        old_total, old_weight = sums.get(name, (0.0, 0.0))
        sums[name] = old_total + total, old_weight + weight


def joined(parts: Iterable[Sums]) -> Sums:
    sums: Sums = {}
    for part in parts:
        add(sums, part)
    return sums


def tenth(steps: int) -> int:
    return -(-steps // 10)


class Tenths:
    """Keeps one sum for each span of consecutive steps, and merges spans to bound its memory.

    Args:
        expected: The number of steps in the epoch, if known. Then no span crosses the end of the
            first tenth or the start of the last, and both sums are exact.
    """

    def __init__(self, expected: int | None) -> None:
        self._edges = (tenth(expected), expected - tenth(expected)) if expected else ()
        self._stride = 1
        self._spans: dict[int, Sums] = {}  # The key is the number of steps before the span.
        self.steps = 0

    def add(self, step: int, sums: Sums) -> None:
        """Add the sums of one step. The epoch's first step is 1."""
        self.steps = step
        add(self._spans.setdefault(self._span_start(step - 1), {}), sums)
        if len(self._spans) > _MOST_SPANS:
            self._stride *= 2
            spans, self._spans = self._spans, {}
            for start, span in spans.items():
                add(self._spans.setdefault(self._span_start(start), {}), span)

    def _span_start(self, before: int) -> int:
        """The key of the span for the step that has `before` steps before it."""
        return max([before - before % self._stride, *(e for e in self._edges if e <= before)])

    @property
    def names(self) -> list[str]:
        return list({name: None for span in self._spans.values() for name in span})

    def ends(self) -> tuple[Sums, Sums]:
        """The sums over the first and the last tenth, each rounded to whole spans."""
        starts = [*range(0, self.steps, self._stride), *self._edges, self.steps]
        first, last = (
            min(starts, key=lambda start: abs(start - edge))
            for edge in (tenth(self.steps), self.steps - tenth(self.steps))
        )
        return (
            _as_floats(joined(span for start, span in self._spans.items() if start < first)),
            _as_floats(joined(span for start, span in self._spans.items() if start >= last)),
        )

    def state_dict(self) -> dict[str, Any]:
        spans = [[start, _as_floats(span)] for start, span in self._spans.items()]
        return {"steps": self.steps, "stride": self._stride, "spans": spans}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.steps, self._stride = saved["steps"], saved["stride"]
        self._spans = {start: dict(span) for start, span in saved["spans"]}


def _as_floats(sums: Sums) -> Sums:
    return {name: (float(total), float(weight)) for name, (total, weight) in sums.items()}
