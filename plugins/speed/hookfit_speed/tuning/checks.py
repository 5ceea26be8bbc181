"""Whether a choice computes what the plain run does, as nearly as its precision allows."""

from typing import NamedTuple

import torch

from hookfit import State
from hookfit_speed.tuning.choice import Choice
from hookfit_speed.tuning.rehearsal import Rehearsal, Result, differences
from hookfit_speed.tuning.team import Dropped, Team


class Precision(NamedTuple):
    """Relative errors: of one rounding, and what any model's loss and gradients may have."""

    rounding: float
    loss: float
    gradients: float


_FLOAT32 = Precision(2**-20, 1e-4, 0.01)
_TF32 = Precision(2**-11, 2e-3, 0.03)
_HALF = Precision(2**-8, 0.02, 0.1)
# A deep model magnifies rounding errors. They may be so many times those that rounding only the
# weights causes, and never more than the limits for the loss and the gradients.
_TIMES_THE_NUDGE = 4
_LIMITS = (0.05, 0.5)


class Checks:
    """Compares results with those of the plain run."""

    def __init__(self, state: State, rehearsal: Rehearsal, team: Team) -> None:
        self._state, self._rehearsal, self._team = state, rehearsal, team
        self._plain: dict[bool, Result] = {}  # In train mode, and in eval mode.
        self._updates_before = 0  # How many updates had been made when those were computed.

    def plain(self, training: bool = True) -> Result:
        if training not in self._plain:
            self._plain[training] = self._rehearsal.result({}, training=training)
        return self._plain[training]

    def check(self, choice: Choice) -> float:
        """Raise `Dropped` if the choice fails or gives other results. Return a pass's time."""
        precision = self._precision(choice)
        allowed = [precision.loss, precision.gradients]
        *errors, seconds = self._compare(choice, training=True)
        # An optimizer that chooses its own rate may have changed the weights since the plain pass.
        if not _within(errors, allowed) and self._rehearsal.update_count > self._updates_before:
            self._plain, self._updates_before = {}, self._rehearsal.update_count
            *errors, _ = self._compare(choice, training=True)
        # A choice may draw other dropout masks from the same seed. Eval mode has no dropout.
        is_random = not _within(errors, allowed) and self._draws_random_numbers()
        if is_random and max(errors) < float("inf"):
            *errors, _ = self._compare(choice, training=False)
        if not _within(errors, allowed) and _within(errors, _LIMITS):
            *nudged, _ = self._compare({}, training=not is_random, nudge=precision.rounding)
            allowed = [max(a, _TIMES_THE_NUDGE * b) for a, b in zip(allowed, nudged, strict=True)]
        if not _within(errors, allowed) or not _within(errors, _LIMITS):
            loss, gradients = errors
            raise Dropped(f"it changes the loss by {loss:.2%} and the gradients by {gradients:.1%}")
        if self._state.settings["validates"]:
            self._check_validation(choice)
        return seconds

    def _compare(self, choice: Choice, *, training: bool, nudge: float = 0.0) -> list[float]:
        """The errors of the loss and of the gradients, and the seconds of the pass."""

        def measure() -> tuple[float, float, float]:
            result = self._rehearsal.result(choice, training=training, nudge=nudge)
            return *differences(result, self.plain(training)), result.seconds

        return self._team.largest(measure)

    def _draws_random_numbers(self) -> bool:
        return any(self._state.world.gather(self.plain().is_random))

    def _check_validation(self, choice: Choice) -> None:
        try:
            self._team.do(lambda: self._rehearsal.validate(choice))
        except Dropped as failure:
            try:
                self._team.do(lambda: self._rehearsal.validate({}))
            except Dropped:
                return  # The choice is not the cause: validation needs another kind of batch.
            raise failure

    def uses_autocast(self, choice: Choice) -> bool:
        return "amp" in choice or self._rehearsal.given_dtype is not None

    def _precision(self, choice: Choice) -> Precision:
        halves = (torch.float16, torch.bfloat16)
        has_halves = any(each.dtype in halves for each in self._state.model.parameters())
        if self.uses_autocast(choice) or has_halves:
            return _HALF
        if choice.get("matmul-precision") == {"precision": "medium"}:
            return _HALF
        # On an accelerator, convolutions use TF32 by default.
        return _FLOAT32 if self._state.device.type == "cpu" else _TF32


def _within(errors: list[float], limits: list[float] | tuple[float, ...]) -> bool:
    return all(error <= limit for error, limit in zip(errors, limits, strict=True))
