"""Watching one value of the records, for plugins that act on the best so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hookfit.values.errors import UsageError, did_you_mean
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.types import Tree


@dataclass(frozen=True)
class Monitor:
    """A record key, and which way is better.

    Args:
        key: Such as "val/loss".
        mode: "min" or "max". It may be left out only for a key that ends in "loss".

    Example:
        monitor = Monitor("val/acc", "max")
        value = monitor.read(state, record)
        if value is not None and monitor.improves(value, best):
            best = value
    """

    key: str
    mode: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise UsageError(f"monitor={self.key!r} is not a record key. Pass one like 'val/loss'.")
        if self.mode is None and self.key.endswith("loss"):
            object.__setattr__(self, "mode", "min")
        if self.mode not in ("min", "max"):
            raise UsageError(
                f"monitor={self.key!r} has mode={self.mode!r}. Pass mode='max' if higher is "
                "better, or mode='min' if lower is."
            )

    def check(self, state: State) -> None:
        """Raise, from `on_fit_setup`, if it is already clear that no record will have the key."""
        if self.key.startswith("val/") and not state.settings["validates"]:
            raise UsageError(
                f"monitor={self.key!r} needs validation data. Pass val=, or watch 'train/loss'."
            )
        if known := state._engine.known_keys_if_absent(self.key):
            raise self._not_among(known)

    def read(self, state: State, record: Mapping[str, Tree]) -> float | None:
        """The value in a `val` or `epoch` record, once for each step. Otherwise None.

        Call it from `on_record`. A key that no record has had is an error that lists the others.
        """
        return self._read(state, record, state.history[:-1])

    def read_scheduled(self, state: State, record: Mapping[str, Tree]) -> float | None:
        """Like `read`, but None for a validation that happens only because the run ends.

        Use it to count validations, as for a patience. A run that reaches its limit and goes on
        later then counts the same ones as a run that never stopped.
        """
        steps, epochs = state.settings["val_every_steps"], state.settings["val_every_epochs"]

        def is_scheduled(other: Mapping[str, Tree]) -> bool:
            if other["kind"] == "epoch" and (
                self._is_of_training() or other["epoch"] % epochs == 0
            ):
                return True
            return bool(steps and other["step"] % steps == 0)

        if record["kind"] == "step" or not is_scheduled(record):
            return None
        return self._read(state, record, list(filter(is_scheduled, state.history[:-1])))

    def starts_afresh(self, state: State, record: Mapping[str, Tree]) -> bool:
        """Whether this record's value is the first since a resume changed what the key measures.

        Call it from `on_record`. If so, forget the best: it was that of other data or another loss.
        """
        outdated = state.outdated_records(self.key)
        if not outdated or record["kind"] == "step" or record.get(self.key) is None:
            return False
        return all(other.get(self.key) is None for other in state.history[outdated:-1])

    def _read(
        self, state: State, record: Mapping[str, Tree], earlier: Sequence[Record]
    ) -> float | None:
        if record["kind"] == "step" or (record["kind"] == "val" and self._is_of_training()):
            return None
        if record.get(self.key) is None:
            validated = any(key.startswith("val/") for key in record)
            may_come = state.settings["validates"] and not (validated or self._is_of_training())
            if may_come or any(self.key in other for other in earlier):
                return None
            raise self._not_among([key for key in record if key != "kind"])
        # Data without a length may be validated twice at one step: by val_every_steps, and again
        # when the epoch turns out to be over.
        if earlier and earlier[-1]["step"] == record["step"] and self.key in earlier[-1]:
            return None
        return float(record[self.key])

    def improves(self, value: float, best: float | None, min_delta: float = 0.0) -> bool:
        """Whether `value` beats `best` by more than `min_delta`. NaN and infinity never do."""
        if not math.isfinite(value):
            return False
        return best is None or (best - value if self.mode == "min" else value - best) > min_delta

    def _not_among(self, keys: list[str]) -> UsageError:
        return UsageError(
            f"monitor={self.key!r} is not in the records.{did_you_mean(self.key, keys)} "
            f"They have: {', '.join(keys)}."
        )

    def _is_of_training(self) -> bool:
        return self.key.startswith(("train/", "tokens")) or self.key in ("lr", "samples_per_s")
