"""Sums over the two ends of an epoch whose length may be unknown, in bounded memory."""

from collections.abc import Iterable, Mapping
from typing import Any

# For each name, a sum and its weight. They are tensors where reading would wait for the device.
Sums = dict[str, tuple[Any, Any]]

_MOST_SPANS = 256


def add(sums: Sums, more: Mapping[str, tuple[Any, Any]]) -> None:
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
    """Sums over spans of steps. When there are too many, neighbours are joined.

    Where the epoch's length is known, spans never cross the edge of a tenth, so both are exact.
    """

    def __init__(self, expected: int | None) -> None:
        self._edges = (tenth(expected), expected - tenth(expected)) if expected else ()
        self._stride = 1
        self._spans: dict[int, Sums] = {}  # By how many steps come before each.
        self.steps = 0

    def add(self, step: int, sums: Sums) -> None:
        """`step` counts from 1 in the epoch."""
        self.steps = step
        add(self._spans.setdefault(self._start(step - 1), {}), sums)
        if len(self._spans) > _MOST_SPANS:
            self._stride *= 2
            spans, self._spans = self._spans, {}
            for start, span in spans.items():
                add(self._spans.setdefault(self._start(start), {}), span)

    def _start(self, before: int) -> int:
        return max([before - before % self._stride, *(e for e in self._edges if e <= before)])

    @property
    def names(self) -> list[str]:
        return list({name: None for span in self._spans.values() for name in span})

    def ends(self) -> tuple[Sums, Sums]:
        """The sums over the first tenth and over the last, each to the nearest span."""
        starts = [*range(0, self.steps, self._stride), *self._edges, self.steps]
        first, last = (
            min(starts, key=lambda start: abs(start - edge))
            for edge in (tenth(self.steps), self.steps - tenth(self.steps))
        )
        return (
            _plain(joined(span for start, span in self._spans.items() if start < first)),
            _plain(joined(span for start, span in self._spans.items() if start >= last)),
        )

    def state_dict(self) -> dict[str, Any]:
        spans = [[start, _plain(span)] for start, span in self._spans.items()]
        return {"steps": self.steps, "stride": self._stride, "spans": spans}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.steps, self._stride = saved["steps"], saved["stride"]
        self._spans = {start: dict(span) for start, span in saved["spans"]}


def _plain(sums: Sums) -> Sums:
    return {name: (float(total), float(weight)) for name, (total, weight) in sums.items()}
