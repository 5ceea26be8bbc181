"""How long a run is, and when it logs and validates."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from hookfit.data.cursor import Cursor
from hookfit.values.restore import Restore
from hookfit.values.state import State


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The checked arguments of `fit` that steer the loop."""

    epochs: int | None
    steps: int | None
    accumulate: int
    val_every_steps: int | None
    val_every_epochs: int
    val_first: bool
    log_every_steps: int | None
    check_finite: bool | Literal["gradients"]
    restore: Restore

    @cached_property
    def is_open_ended(self) -> bool:
        """With no limit given, a run is one epoch, and each further `train_epoch` adds one."""
        return self.epochs is None and self.steps is None

    @cached_property
    def last_step(self) -> float:
        return math.inf if self.steps is None else self.steps

    def logs_at(self, step: int) -> bool:
        return self.log_every_steps is not None and step % self.log_every_steps == 0

    def validates_at(self, step: int) -> bool:
        every = self.val_every_steps
        return step == self.steps or (every is not None and step % every == 0)

    def validates_after_epoch(self, state: State) -> bool:
        """Whether the epoch that has just ended validates. A run's last one always does."""
        is_last = state.epoch == self.epochs or self.is_open_ended
        return is_last or state.epoch % self.val_every_epochs == 0 or self.validates_at(state.step)

    def totals(self, cursor: Cursor, default_epochs: int) -> dict[str, int | None]:
        """The State's totals. `default_epochs` is the limit of an open-ended run."""
        epochs = default_epochs if self.is_open_ended else self.epochs
        if not cursor.batches_per_epoch:
            return {"steps_per_epoch": None, "total_epochs": epochs, "total_steps": self.steps}
        per_epoch = math.ceil(cursor.batches_per_epoch / self.accumulate)
        epochs_of_steps = None if self.steps is None else math.ceil(self.steps / per_epoch)
        return {
            "steps_per_epoch": per_epoch,
            "total_epochs": _least(epochs, epochs_of_steps),
            "total_steps": _least(self.steps, None if epochs is None else epochs * per_epoch),
        }

    def totals_from(self, state: State, cursor: Cursor) -> dict[str, int | None]:
        """The totals if this epoch and all later ones have the length that the data has now."""
        if not cursor.batches_per_epoch:
            return self.totals(cursor, state.total_epochs or 1)
        epochs_done, steps_done = state.epoch, state.step
        if state.in_epoch:  # Count from the start of this epoch.
            epochs_done -= 1
            steps_done -= math.ceil(cursor.position / self.accumulate)
        epochs = state.total_epochs if self.is_open_ended else self.epochs
        rest = replace(
            self,
            epochs=None if epochs is None else epochs - epochs_done,
            steps=None if self.steps is None else self.steps - steps_done,
        )
        totals = rest.totals(cursor, default_epochs=1)
        return totals | {
            "total_epochs": epochs_done + (totals["total_epochs"] or 0),
            "total_steps": steps_done + (totals["total_steps"] or 0),
        }

    def limit_reached(self, state: State, cursor: Cursor) -> str | None:
        """The limit that ends the run here, "epochs" or "steps", if one does."""
        epochs = state.total_epochs if self.is_open_ended else self.epochs
        if epochs is not None and state.epoch - state.in_epoch >= epochs:
            return "epochs"
        if state.step >= self.last_step:
            # If this step also used the epoch's last batch, let the epoch end first.
            return None if state.in_epoch and cursor.at_end else "steps"
        return None


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
