"""Choosing the records that Table and Log print, and completing their values."""

from typing import Any

from hookfit import Record, State

Row = dict[str, Any]  # A record with `time`, and with training values if it had none.


class Rows:
    """Makes a row for each epoch and validation. A run with neither gets one per step record."""

    def __init__(self, state: State) -> None:
        last = state.history[-1] if state.history else {}
        self._elapsed_s: float = last.get("elapsed_s", 0.0)
        self._samples = state.samples
        self._sums: dict[str, tuple[float, int]] = {}
        self._latest_rates: dict[str, float] = {}

    def add(self, state: State, record: Record) -> Row | None:
        """Return the record's row, or None. The row's `time` is the seconds since the last row."""
        if record["kind"] == "step":
            self._add_step_record(record)
            if not _has_only_steps(state):
                return None
        row = dict(record)
        if record["kind"] == "val":  # Take its training values from the recent step records.
            means = {key: total / count for key, (total, count) in self._sums.items()}
            row = {**self._latest_rates, **means, **record}
        row.setdefault("time", record["elapsed_s"] - self._elapsed_s)
        self._elapsed_s, self._sums, self._latest_rates = record["elapsed_s"], {}, {}
        return row

    def _add_step_record(self, record: Record) -> None:
        samples, self._samples = record["samples"] - self._samples, record["samples"]
        self._latest_rates = {
            key: record[key]
            for key in ("lr", "samples_per_s", "tokens", "tokens_per_s")
            if key in record
        }
        for key, value in record.items():
            if samples and key.startswith("train/") and isinstance(value, float):
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + value * samples, count + samples


def counts_steps(state: State) -> bool:
    """Whether rows must show the step, because several can have the same epoch."""
    by_step = state.settings["steps"] or state.settings["val_every_steps"]
    return bool(by_step) or not state.epoch


def _has_only_steps(state: State) -> bool:
    """Whether the run may end without any epoch or validation record."""
    if state.settings["val_every_steps"] or state.epoch > 1:
        return False
    steps, per_epoch = state.settings["steps"], state.steps_per_epoch
    return not state.epoch or (steps is not None and (per_epoch is None or steps < per_epoch))
