"""Which phase a run is in, and which State is its latest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from hookfit.values.state import State, evolve

Phase = Literal[
    "setup",  # Until every on_fit_setup has returned. evaluate and predict stay in this phase.
    "between_steps",  # A snapshot can be taken, and a step or an epoch can start.
    "gradients",  # In a step that has not reached the optimizers, so train_step may try it again.
    "working",  # Anywhere else: reading data, updating, validating, making a record.
    "interrupted",  # Validating or reading data has failed. finish() can still take a snapshot.
    "ended",  # Set by finish().
]


class Lifecycle:
    """A run's phase and its latest State.

    Attributes:
        latest: The newest State. `finish` finds it here if an error kept it from being returned.
        owes_validation: Whether the latest step's validation failed, so a resume must repeat it.
        all_have_failed: Whether every process is known to have been interrupted at the same place.
        cleanups: What to call as the run ends, the last one first.
    """

    latest: State

    def __init__(self) -> None:
        self.phase: Phase = "setup"
        self.owes_validation = self.all_have_failed = False
        self.cleanups: list[Callable[[], object]] = []

    def advance(self, state: State, **changes: object) -> State:
        """Make the next State."""
        self.latest = state = evolve(state, changes)
        return state

    @contextmanager
    def working(self) -> Iterator[None]:
        """Leave the phase "between_steps" for a while. After an error, the phase is kept."""
        self.phase = "working"
        yield
        self.phase = "between_steps"

    def start_step(self, state: State, **changes: object) -> State:
        self.phase = "gradients"
        self.latest = state = evolve(state, changes)
        return state

    def commit_step(self) -> None:
        """The step is about to update the weights, or is skipped. It cannot be tried again."""
        self.phase = "working"

    def undo_step(self, before: State) -> None:
        """After an error in the phase "gradients", go back to the State before the step."""
        self.latest, self.phase = before, "between_steps"

    def fall_back_to(self, last_good: State, *, owes_validation: bool = False) -> None:
        """After an error that has changed nothing: `last_good` is the State to save and resume."""
        self.latest, self.phase, self.owes_validation = last_good, "interrupted", owes_validation

    def call_at_save_point(self, hook: Callable[[State], object], state: State) -> None:
        """From inside `working`, call a hook from which plugins may call `snapshot`."""
        self.phase = "between_steps"
        hook(state)
        self.phase = "working"

    def release(self) -> None:
        vars(self).pop("latest", None)  # An early error may have come before the first State.
