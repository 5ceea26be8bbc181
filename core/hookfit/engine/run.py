"""The private, mutable side of a run: what a frozen State points to."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from torch import Tensor, nn

from hookfit.hooks.dispatch import Dispatch
from hookfit.parts.batches import Objective
from hookfit.parts.data import Batcher
from hookfit.parts.feed import Feed
from hookfit.parts.means import Means
from hookfit.parts.metrics import Metrics, Term, scalar
from hookfit.parts.modes import Switches
from hookfit.parts.progress import Progress
from hookfit.parts.weights import sample_weights
from hookfit.parts.windows import Lockstep
from hookfit.values.errors import UsageError, warn_inexact
from hookfit.values.state import State
from hookfit.values.world import World


class Run:
    """Set up by `open_run`, and for training by `init`."""

    state: State  # The latest. It goes when the run ends, so that the model is freed at once.
    world: World
    model: nn.Module  # After transform_model.
    objective: Objective
    metrics: Metrics
    batcher: Batcher
    progress: Progress
    lockstep: Lockstep
    moves_model: bool
    clear_gradients: Callable[[], None]
    inside_validation: Callable[[State], None]

    def __init__(self, dispatch: Dispatch) -> None:
        self.dispatch, self.call = dispatch, dispatch.call
        self.cleanups: list[Callable[[], object]] = []

        self.epochs: int | None = None
        self.steps: int | None = None
        self.accumulate = 1
        self.val_every_steps: int | None = None
        self.log_every_steps: int | None = None
        self.check_finite = True
        self.val: dict[str | None, Iterable[Any]] = {}
        self.val_given: list[Iterable[Any]] = []  # Before transform_data.
        self.steppers: list[Callable[[], object] | None] = []  # None where it needs the closure.
        self.recomputes = False  # Whether anything may call the closure.
        self.first_hyperparameters: dict[str, Any] = {}
        self.switches = Switches()

        self.own_feed: Feed | None = None
        self.feed: Feed | None = None  # train_epoch may be given other data.
        self.unreplayed: dict[str, Any] | None = None
        self.batches_per_epoch: int | None = None
        self.position = 0  # Batches of this epoch, counted on the process that has the most.
        self.cut = False  # Whether a hook raised SkipEpoch in this epoch.

        self.began = perf_counter()
        self.validating_s = 0.0
        self.lr: Tensor | float = 0.0
        self.losses: list[Tensor] = []
        self._recent, self._this_epoch = Means(), Means()
        # Between torch's calls the caches are cold, and adding terms in bulk is far cheaper.
        self.unsettled: list[Term] = []
        self.val_means: Means | None = None

        self.set_up = self.closing_epoch = False
        self.busy = True  # Inside a step, a record or a start: no snapshot would be whole.
        self.updated = 0  # The last step that got as far as the optimizers.
        self.ended = False
        self.final: dict[str, Any] | Exception | None = None
        self.final_sample = ""

    @property
    def elapsed_s(self) -> float:
        return perf_counter() - self.began

    @property
    def pass_is_over(self) -> bool:
        return self.cut or self.position == self.batches_per_epoch

    @property
    def recent(self) -> Means:
        """The training means since the last `step` record."""
        self.settle()
        return self._recent

    @property
    def this_epoch(self) -> Means:
        self.settle()
        return self._this_epoch

    def settle(self) -> None:
        self._recent.add(self.unsettled)
        self._this_epoch.add(self.unsettled)
        self.unsettled.clear()

    def restart_means(self, state: State, *, of_epoch: bool) -> None:
        self.settle()
        means = Means(state.samples, self.elapsed_s - self.validating_s)
        if of_epoch:
            self._this_epoch = means
        else:
            self._recent = means

    def warn_if_final_changed(self) -> None:
        if sample_weights(self.final) != self.final_sample:
            warn_inexact(
                "the weights changed after that run ended, as by more training or by restoring "
                "the best ones. Take snapshot(state) before they change."
            )

    def log(self, split: str, name: str, value: Any, weight: Any) -> None:
        self.metrics.check_unused(name, "state.log")
        what = f"state.log({name!r})"
        term = (
            name,
            scalar(value, f"The value of {what}"),
            scalar(weight, f"The weight of {what}"),
            False,
        )
        if self.val_means is not None:
            self.val_means.add([term])
        elif split == "train" and not self.closing_epoch:
            self.unsettled.append(term)
        elif split != "predict":
            raise UsageError(
                f"{what} comes outside the steps and batches that a record is made of. "
                "Add the value from transform_record: return {**record, name: value}."
            )


def current_run(state: State, caller: str) -> Run:
    """The run behind `state`, if `state` is where it stands and it stands between steps."""
    if not isinstance(state, State):
        raise UsageError(f"{caller}() got a {type(state).__name__}. Pass the State from init().")
    run: Run = state._run
    if run.ended:
        raise UsageError(f"{caller}() got a finished run. Go on with init(..., resume=state).")
    if run.busy:
        raise UsageError(
            f"{caller}() works only between steps, and this run is inside one or failed in one. "
            "From a plugin, call snapshot() in on_save_point. After an error, call finish()."
        )
    latest = run.state
    if state is not latest and _place(state) != _place(latest):
        raise UsageError(
            f"{caller}() got the State of step {state.step}, but the run has moved on. "
            "Keep what each call returns: state = train_step(state, batch)."
        )
    return run


def _place(state: State) -> tuple[int, int, bool]:
    return state.step, state.epoch, state.in_epoch
