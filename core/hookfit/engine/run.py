"""The parts of a run, and who may change each.

Hooks and callers get a `State`: frozen counters, and the live model and optimizers. The engine's
functions also get the `Run`, which hooks never see. Neither is ever assigned to. Each part of the
Run owns its data, and saves and loads its own share of a snapshot.

`run.life.advance` makes the run's next State, and keeps it as `run.life.latest`. So a function that
calls hooks or other steps of the loop takes the State from there afterwards. A State that only
hooks get to see, such as one with `split="val"`, is a copy that the Lifecycle does not know.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO, cast

from torch import Tensor, nn

from hookfit.data.cursor import Cursor
from hookfit.engine.contracts import Objective, Scorer
from hookfit.engine.differences import Differences
from hookfit.engine.lifecycle import Lifecycle
from hookfit.engine.peers import Peers
from hookfit.engine.plan import Plan
from hookfit.engine.step_values import StepValues
from hookfit.engine.updater import Updater
from hookfit.hooks.dispatch import Dispatch
from hookfit.report.keys import RecordKeys
from hookfit.report.meter import Meter
from hookfit.report.progress import Progress
from hookfit.values.errors import UsageError
from hookfit.values.snapshot_layout import Snapshot
from hookfit.values.state import State
from hookfit.values.types import Batches, NamedSets, Number, Split, StateDict


@dataclass(frozen=True, eq=False, kw_only=True)
class Session:
    """The parts that `fit`, `evaluate` and `predict` all need."""

    life: Lifecycle  # The phase and the latest State.
    dispatch: Dispatch  # The plugins, and which hooks they implement.
    call: Any  # `dispatch.call`: each hook of `hooks/hookspecs.py` as a function.
    model: nn.Module  # As plugins have wrapped or compiled it. `state.model` is the caller's own.
    objective: Objective  # How much a batch counts, and what its loss is.
    scorer: Scorer  # The metrics.
    val_batches: int | None  # The most batches of a validation set, over all processes.
    peers: Peers  # One process, or several in lockstep.
    meter: Meter  # Running means and the clock.
    progress: Progress  # The bar.


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Session):
    """The parts that training adds."""

    plan: Plan  # The limits, and when to log and to validate.
    updater: Updater  # The optimizers.
    cursor: Cursor  # The place in the training data.
    step_values: StepValues  # The current step's losses and metrics, until it is known to count.
    val: NamedSets  # The validation sets, after transform_data.
    keys: RecordKeys  # The keys that records can have.
    keeps_predictions: bool  # Whether a metric or an on_batch_end hook needs them.
    as_batches: Callable[[object], Batches]  # For data that is given to train_epoch.
    # The history as plain dicts, kept so that each snapshot need not copy every record again.
    plain_history: list[StateDict] = field(default_factory=list)


class Link:
    """The way from a State to the parts of its run. Every State of a run has the same one.

    Attributes:
        run: None before the run is built and after it has ended.
        final: Gives the snapshot of a run that has ended.
        inexact: The reasons why a resumed run differs from an unbroken one.
        differences: How a resumed run's experiment differs from the saved run's.
        said_to_lack: What a warning has said that the run's snapshots lack.
        failed: Whether an error has ended the run.
    """

    def __init__(self, meter: Meter, progress: Progress, arguments: Mapping[str, Any]) -> None:
        self.life, self.step_values = Lifecycle(), StepValues()
        self.meter, self.progress, self.arguments = meter, progress, arguments
        self.run: Run | None = None
        self.final: Callable[[], Snapshot] | None = None
        self.inexact: list[str] = []
        self.differences = Differences(self.inexact)
        self.said_to_lack: set[str] = set()
        self.failed = False

    def release(self) -> None:
        """Break the reference cycles, so that dropping the last State frees the model at once."""
        self.run, self.arguments = None, {}
        self.life.release()

    # The rest is the work of the State's methods, which have the same names.

    @property
    def step_weight(self) -> Number:
        return self.step_values.weight

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        self.life.cleanups.append(cleanup)

    def log(self, split: Split, name: str, value: Number, weight: Number) -> None:
        self.meter.log(split, name, value, weight)

    def print(self, text: str, file: TextIO | None, summary: bool) -> None:
        self.progress.print(text, file, summary)

    @contextmanager
    def progress_bar(self, title: str, total: int | None) -> Iterator[Callable[[int], None]]:
        def show(done: int) -> None:
            if self.progress.is_due():
                self.progress.show(done, loss=None)

        with self.progress.aside(title, total):
            yield show

    def check_finite(self, name: str, value: Number) -> None:
        self.step_values.also_check(name, value)

    def read_scalars(self, values: Sequence[Tensor]) -> list[float]:
        return self.step_values.read(values)

    def note_difference(self, part: str, cause: str, warns: bool) -> None:
        self.differences.note(part, cause, warns)

    def outdated_records(self, key: str) -> int:
        return self.differences.outdated_records(key)

    def known_keys_if_absent(self, key: str) -> list[str]:
        """The keys that records will have, if it is certain that `key` is not one of them."""
        return [] if self.run is None or self.run.keys.may_have(key) else self.run.keys.known


def link_of(state: State) -> Link:
    return cast(Link, state._engine)


def between_steps(state: State, caller: str) -> tuple[Run, State]:
    """The run and its latest State. It is an error if `state` is stale or a step is under way."""
    if not isinstance(state, State):
        raise UsageError(f"{caller}() got a {type(state).__name__}. Pass the State from init().")
    link = link_of(state)
    life = link.life
    if life.phase == "ended":
        raise UsageError(f"{caller}() got a finished run. Go on with init(..., resume=state).")
    if link.run is None or life.phase != "between_steps":
        raise UsageError(
            f"{caller}() works only between steps, and this run is inside one or failed in one. "
            "From a plugin, call snapshot() in on_save_point. After an error, call finish()."
        )
    if state is not life.latest and _counters(state) != _counters(life.latest):
        raise UsageError(
            f"{caller}() got the State of step {state.step}, but the run has moved on. "
            "Keep what each call returns: state = train_step(state, batch)."
        )
    return link.run, life.latest


def _counters(state: State) -> tuple[int, int, bool]:
    return state.step, state.epoch, state.in_epoch
