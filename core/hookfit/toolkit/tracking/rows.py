"""Turning a run's records into rows for a tracker, and keeping those that a resume may need."""

import json
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

KEPT_RECORDS = 1000

_KINDS = ("step", "val", "epoch")
_LEFT_OUT = ("kind", "step", "samples", "elapsed_s")
_COUNTERS = ("epoch", "tokens")


class TrackerRow(NamedTuple):
    """The values of one record, of which no key was in an earlier row of the same step.

    Attributes:
        step: The optimizer step.
        order: Rises among the rows of one step, and is the same when a resume repeats the row.
        time: When the row was made, in seconds since 1970.
        values: Numbers and text by name.
    """

    step: int
    order: int
    time: float
    values: dict[str, float | str]


class Rows:
    """Makes the rows, and keeps the latest `step` records, which `state.history` lacks."""

    def __init__(self) -> None:
        self.step_records: deque[str] = deque()  # As JSON, which a snapshot need not walk through.
        self._step, self._order = -1, 0
        self._names: set[str] = set()

    def add(self, record: Mapping[str, Any]) -> TrackerRow:
        kind = record["kind"]
        if kind == "step":
            self.step_records.append(json.dumps(record))
        if record["step"] != self._step:
            self._step, self._order, self._names = record["step"], -1, set()
        self._order = max(self._order + 1, _KINDS.index(kind))
        values = {
            name: value
            for key, value in record.items()
            if key not in _LEFT_OUT
            and value is not None
            and (name := _name(key, kind)) not in self._names
        }
        self._names.update(values)
        return TrackerRow(self._step, self._order, time.time(), values)

    def replay(
        self, step_records: Iterable[str], history: Iterable[Mapping[str, Any]]
    ) -> list[TrackerRow]:
        """The rows of everything that a snapshot holds, in the order in which they were made."""
        records = [*map(json.loads, step_records), *history]
        return [self.add(record) for record in sorted(records, key=lambda record: record["step"])]

    def trim(self, unsent: int) -> None:
        """Keep the unsent records and some more: a client may lose what it has accepted."""
        while len(self.step_records) > unsent + KEPT_RECORDS:
            self.step_records.popleft()


def _name(key: str, kind: str) -> str:
    """An epoch's mean gets a curve of its own, apart from the means over the last few steps."""
    is_shared = kind != "epoch" or key in _COUNTERS or key.startswith("val/")
    return key if is_shared else f"{key}_epoch"
