"""Which records deserve a line, and what that line knows."""

from typing import Any

from hookfit import Record, State


class Rows:
    """A row for each epoch and validation, or for each step record in a run that has neither."""

    def __init__(self, state: State) -> None:
        last = state.history[-1] if state.history else {}
        self._elapsed_s: float = last.get("elapsed_s", 0.0)
        self._samples = state.samples
        self._sums: dict[str, tuple[float, int]] = {}
        self._latest: dict[str, Any] = {}

    def add(self, state: State, record: Record) -> dict[str, Any] | None:
        """The record's row, if it has one. `time` is the seconds since the row before."""
        if record["kind"] == "step":
            self._gather(record)
            if not _has_only_steps(state):
                return None
        row = dict(record)
        if record["kind"] == "val":  # It has no training values of its own.
            means = {key: total / count for key, (total, count) in self._sums.items()}
            row = {**self._latest, **means, **record}
        row.setdefault("time", record["elapsed_s"] - self._elapsed_s)
        self._elapsed_s, self._sums, self._latest = record["elapsed_s"], {}, {}
        return row

    def _gather(self, record: Record) -> None:
        samples, self._samples = record["samples"] - self._samples, record["samples"]
        self._latest = {key: record[key] for key in ("lr", "samples_per_s") if key in record}
        for key, value in record.items():
            if samples and key.startswith("train/") and isinstance(value, float):
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + value * samples, count + samples


def counts_steps(state: State) -> bool:
    """Whether the epoch alone would not tell rows apart."""
    by_step = state.settings["steps"] or state.settings["val_every_steps"]
    return bool(by_step) or not state.epoch


def _has_only_steps(state: State) -> bool:
    if state.settings["val_every_steps"] or state.epoch > 1:
        return False
    steps, per_epoch = state.settings["steps"], state.steps_per_epoch
    return not state.epoch or (steps is not None and (per_epoch is None or steps < per_epoch))
