"""Whether a lower precision is still enough, checked again as the run goes.

Rounding errors keep their size while a model's own errors shrink. So bf16 may serve a regression
at first, and later be all that is left of its loss.

Nothing here depends on the time or on the run's planned length, and every process gets the same
figures. So a resumed run, and each process, decides at the same step.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from hookfit import Batch, State
from hookfit_speed.tuning.choice import Choice, lower_precision
from hookfit_speed.tuning.rehearsal import Rehearsal, Result, differences
from hookfit_speed.tuning.skipping import Skipping
from hookfit_speed.tuning.team import Dropped, Team

_STEPS_BETWEEN_READINGS = 8  # Reading the loss makes the host wait for the device.
_FALL = 4  # A check is due whenever the loss has become so many times smaller.
_LONG_PAUSE = 100  # The most steps between two checks,
_LONG_PAUSE_SHARE = 0.1  # unless this share of the steps so far is more.
_MOST_DOUBT = 3  # One batch may be unusual, so one failed check does not decide.


class Errors(NamedTuple):
    """How far the lower precision is from float32, as shares of float32's values."""

    loss: float
    gradients: float


# A check fails only if both are exceeded, since each alone is exceeded in healthy runs. Rounding
# is a large share of a loss near 0, and of gradients that vanish at a noisy minimum.
_ALLOWED = Errors(loss=0.1, gradients=0.3)


@dataclass
class Progress:
    """All that the watch remembers between steps. It is saved with the run.

    Attributes:
        due_step: The step of the next check.
        low_loss: The size of the loss after its latest fall, or at the first reading.
        fall_began: The step at which the latest fall began.
        fall_ended: The step at which it ended.
        doubt: A check that fails adds 1, and one that passes takes 1 off. While there is any
            doubt, every step is checked.
    """

    due_step: int = _LONG_PAUSE
    low_loss: float | None = None
    fall_began: int = 0
    fall_ended: int = 0
    doubt: int = 0


class PrecisionWatch:
    """Compares the chosen precision with float32 on some of the run's batches.

    Args:
        model: The module that batches go through.
        choice: One that lowers the precision.
        progress: Where the watch has got to. It is changed in place.
    """

    def __init__(
        self, model: nn.Module, choice: Choice, skipping: Skipping, progress: Progress
    ) -> None:
        self._model, self._skipping, self._progress = model, skipping, progress
        self._lower = lower_precision(choice)
        # Autocast ends with each forward pass, but the precision of products must be overridden.
        self._float32: Choice = {}
        if "matmul-precision" in choice:
            self._float32["matmul-precision"] = {"precision": "highest"}
        self._loss: Tensor | None = None
        self._has_reported_a_failed_pass = False

    def note_loss(self, state: State, loss: Tensor | None) -> None:
        """Take the loss of a real training batch."""
        if state.step % _STEPS_BETWEEN_READINGS == 0 and isinstance(loss, Tensor):
            self._loss = loss.detach().float().mean()

    def end_step(self, state: State) -> None:
        """Bring the next check forward if the loss has fallen far."""
        if state.step % _STEPS_BETWEEN_READINGS:
            return
        own = 0.0 if self._loss is None else abs(state.read_scalars(self._loss)[0])
        self._loss = None
        loss, progress = sum(state.world.gather(own)) / state.world.size, self._progress
        if not 0 < loss < math.inf:  # The step was skipped, or had nothing to score.
            return
        if progress.low_loss is None:
            progress.low_loss = loss
        elif loss < progress.low_loss / _FALL:
            progress.low_loss, progress.due_step = loss, state.step + 1
            progress.fall_began, progress.fall_ended = progress.fall_ended, state.step

    def lasting_errors(self, state: State, batch: Batch) -> Errors | None:
        """Make a check if one is due. Return its errors if the precision is no longer enough."""
        progress = self._progress
        if state.step < progress.due_step:
            return None
        errors = self._check(state, batch)
        progress.doubt = max(progress.doubt + (-1 if errors is None else 1), 0)
        progress.due_step = state.step + self._pause(state.step)
        return errors if progress.doubt >= _MOST_DOUBT else None

    def _pause(self, step: int) -> int:
        """How many steps later the next check comes, unless the loss falls before that."""
        if self._progress.doubt:
            return 1
        # Rounding may be what ends a series of falls. So look when the next one is overdue, and
        # then after pauses that double.
        since_fall_began = step - self._progress.fall_began
        return min(since_fall_began, max(_LONG_PAUSE, int(_LONG_PAUSE_SHARE * step)))

    def _check(self, state: State, batch: Batch) -> Errors | None:
        """The largest errors in any process, if they are more than is allowed."""
        rehearsal = Rehearsal(state, self._model, batch, self._skipping, updates=False)
        team = Team(state.world, rehearsal.now)

        def compare(*, backward: bool, training: bool = True) -> tuple[Errors, bool]:
            """The errors, and whether the passes drew random numbers."""

            def measure() -> tuple[float, float, bool]:
                plain = rehearsal.aside(self._float32, backward=backward, training=training)
                lower = rehearsal.aside(self._lower, backward=backward, training=training)
                return *_errors(lower, plain), plain.is_random

            loss, gradients, is_random = team.largest(measure)
            return Errors(loss, gradients), bool(is_random)

        try:
            errors, _ = compare(backward=False)
            if errors.loss <= _ALLOWED.loss:  # Most checks end here, without a backward pass.
                return None
            errors, is_random = compare(backward=True)
            # Another precision may draw other dropout masks from the same seed.
            if is_random and _are_too_large(errors):
                errors, _ = compare(backward=True, training=False)
        except Dropped as failure:
            # The precision stays: if float32 ran out of memory, it would stop the real step too.
            if not self._has_reported_a_failed_pass:
                self._has_reported_a_failed_pass = True
                state.print(f"Autotune: step {state.step} has no check of precision, as {failure}")
            return None
        return errors if _are_too_large(errors) else None


def _errors(lower: Result, plain: Result) -> Errors:
    if not math.isfinite(plain.loss):  # The precision is not to blame for this batch.
        return Errors(0.0, 0.0)
    errors = Errors(*differences(lower, plain))
    # A negative loss, such as a log-likelihood, is no distance from a perfect fit. A share of it
    # may be small however much precision is lost, so the gradients decide alone.
    return errors._replace(loss=math.inf) if plain.loss < 0 else errors


def _are_too_large(errors: Errors) -> bool:
    return errors.loss > _ALLOWED.loss and errors.gradients > _ALLOWED.gradients
