"""The parts of a run, and who may change each.

Hooks and callers get a `State`: frozen counters, and the live model and optimizers. The engine's
functions also get the `Run`, which hooks never see. Neither is ever assigned to. The Lifecycle
makes each next State, when the engine asks it to. Each other part of the Run changes only through
its own methods, and saves and loads its own share of a snapshot.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TextIO, cast

from torch import Tensor, nn

from hookfit.compute.objective import Objective
from hookfit.compute.peers import Peers
from hookfit.compute.split_check import SplitCheck
from hookfit.compute.updater import Updater
from hookfit.data.batching import Batcher
from hookfit.data.cursor import Cursor
from hookfit.engine.audit import Audit
from hookfit.engine.description import Description
from hookfit.engine.plan import Plan
from hookfit.hooks.calls import Calls
from hookfit.hooks.dispatch import Dispatch
from hookfit.report.keys import RecordKeys
from hookfit.report.meter import Meter
from hookfit.report.metrics import Metrics, Term, scalar
from hookfit.report.progress import Progress
from hookfit.report.scoring import Scoring
from hookfit.tensors.attributes import Attributes
from hookfit.tensors.switches import Switches
from hookfit.tensors.traces import Traces
from hookfit.tensors.trees import read_numbers
from hookfit.values.errors import UsageError
from hookfit.values.snapshot import Snapshot
from hookfit.values.state import State, evolve
from hookfit.values.types import Batches, NamedSets, Number, Split, StateDict


@dataclass(frozen=True, eq=False, kw_only=True)
class Session:
    """The parts that `fit`, `evaluate` and `predict` all need."""

    life: "Lifecycle"
    dispatch: Dispatch  # The plugins, and which hooks they implement.
    call: Calls  # The hooks as functions. The engine's own work is inside the run_ hooks.
    model: nn.Module  # As plugins have wrapped or compiled it. `state.model` is the caller's own.
    objective: Objective  # The forward pass, and how much a batch counts.
    metrics: Metrics
    scoring: Scoring  # What only validation measures.
    peers: Peers  # One process, or several in lockstep.
    meter: Meter  # Running means and the clock.
    progress: Progress  # The bar.


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Session):
    """The parts that training adds."""

    plan: Plan  # The limits, and when to log and to validate.
    updater: Updater  # The optimizers.
    cursor: Cursor  # The place in the training data.
    batcher: Batcher  # For data that is given to train_epoch.
    switches: Switches  # The requires_grad flags and modes that hooks have changed.
    attributes: Attributes  # What has changed in the model and is not in its state_dict.
    traces: Traces  # Undoes what validation and records do to random generators and buffers.
    split_check: SplitCheck  # Warns if batches are weighed wrongly.
    audit: Audit  # Warns if nothing is trained, or if the weights end as NaN.
    keys: RecordKeys  # The keys that records can have.
    keeps_predictions: bool  # Whether a metric or an on_batch_end hook needs them.
    val: NamedSets  # After transform_data.
    val_given: tuple[Batches, ...]  # Before transform_data.


Phase = Literal[
    "setup",  # Until every on_fit_setup has returned. evaluate and predict stay in this phase.
    "between_steps",  # A snapshot can be taken, and a step or an epoch can start.
    "gradients",  # In a step that has not reached the optimizers, so train_step may try it again.
    "working",  # Anywhere else: reading data, updating, validating, making a record.
    "interrupted",  # Validating or reading data has failed. finish() can still take a snapshot.
    "ended",  # Set by finish().
]


class Lifecycle:
    """A run's phase, its latest State and its cleanups. Every State points to this.

    Attributes:
        run: None before the run is built and after it has ended.
        latest: The newest State. `finish` finds it here if an error kept it from being returned.
        validation_work: While validating, the work that `run_validation` hooks wrap.
        owes_validation: Whether the latest step's validation failed, so a resume must repeat it.
        measured: The losses and metrics of this step's batches.
        to_check: What hooks have given to `state.check_finite` in this step.
        plain_history: The history as plain dicts, kept so that a snapshot need not copy it.
        final: Gives the snapshot of a run that has ended.
        description: What the run was given. It outlasts the run, for `describe`.
        inexact: The reasons why a resumed run differs from an unbroken one.
    """

    latest: State

    def __init__(self, meter: Meter, progress: Progress) -> None:
        self.meter, self.progress = meter, progress  # For state.log and state.print.
        self.phase: Phase = "setup"
        self.run: Run | None = None
        self.cleanups: list[Callable[[], object]] = []
        self.validation_work: Callable[[State], None] | None = None
        self.owes_validation = False
        self.measured: list[Term] = []
        self.to_check: list[tuple[str, Number]] = []
        self.plain_history: list[StateDict] = []
        self.final: Callable[[], Snapshot] | None = None
        self.description: Description | None = None
        self.inexact: list[str] = []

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
        self.phase, self.measured, self.to_check = "gradients", [], []
        self.latest = state = evolve(state, changes)
        return state

    def commit_step(self) -> None:
        """The step is about to update the weights, or is skipped. It cannot be tried again."""
        self.phase = "working"

    def undo_step(self, before: State) -> None:
        """After an error, go back to the State before the step if it was not committed."""
        if self.phase == "gradients":
            self.latest, self.phase = before, "between_steps"
            self.meter.undo_step()

    def interrupt(self, last_good: State, *, owes_validation: bool = False) -> None:
        """After an error that has changed nothing: `last_good` is the State to save and resume."""
        self.latest, self.phase, self.owes_validation = last_good, "interrupted", owes_validation

    def allowing_snapshot(self, hook: Callable[[State], object], state: State) -> None:
        """From inside `working`, call a hook from which plugins may call `snapshot`."""
        self.phase = "between_steps"
        hook(state)
        self.phase = "working"

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        self.cleanups.append(cleanup)

    def log(self, split: Split, name: str, value: Number, weight: Number) -> None:
        self.meter.log(split, name, value, weight)

    def print(self, text: str, file: TextIO | None, summary: bool) -> None:
        self.progress.print(text, file, summary)

    def check_finite(self, name: str, value: Number) -> None:
        self.to_check.append((name, scalar(value, f"The value of state.check_finite({name!r})")))

    def read_scalars(self, values: Sequence[Tensor]) -> list[float]:
        everything = read_numbers((self.measured, self.to_check, values))
        self.measured[:], self.to_check, numbers = everything
        return list(map(float, numbers))

    def known_keys_if_absent(self, key: str) -> list[str]:
        """The keys that records will have, if it is certain that `key` is not one of them."""
        return [] if self.run is None or self.run.keys.may_have(key) else self.run.keys.known

    def release(self) -> None:
        """Break the reference cycles, so that dropping the last State frees the model at once."""
        self.run = None
        vars(self).pop("latest", None)


def lifecycle(state: State) -> Lifecycle:
    return cast(Lifecycle, state._life)


def between_steps(state: State, caller: str) -> tuple[Run, State]:
    """The run and its latest State. It is an error if `state` is stale or a step is under way."""
    if not isinstance(state, State):
        raise UsageError(f"{caller}() got a {type(state).__name__}. Pass the State from init().")
    life = lifecycle(state)
    if life.phase == "ended":
        raise UsageError(f"{caller}() got a finished run. Go on with init(..., resume=state).")
    if life.run is None or life.phase != "between_steps":
        raise UsageError(
            f"{caller}() works only between steps, and this run is inside one or failed in one. "
            "From a plugin, call snapshot() in on_save_point. After an error, call finish()."
        )
    if state is not life.latest and _counters(state) != _counters(life.latest):
        raise UsageError(
            f"{caller}() got the State of step {state.step}, but the run has moved on. "
            "Keep what each call returns: state = train_step(state, batch)."
        )
    return life.run, life.latest


def _counters(state: State) -> tuple[int, int, bool]:
    return state.step, state.epoch, state.in_epoch
