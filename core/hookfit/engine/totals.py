"""How long a run is, and whether it has got there."""

from hookfit.engine.run import Run
from hookfit.parts.data import length
from hookfit.values.errors import UsageError
from hookfit.values.state import State, evolve


def with_totals(state: State) -> State:
    """Work out the totals from the run's limits and the length of its data."""
    run: Run = state._run
    lengths = run.world.gather(None if run.feed is None else length(run.feed.data))
    run.batches_per_epoch = None if None in lengths else max(lengths)
    per_epoch = None
    epochs, steps = [run.epochs], [run.steps]
    if run.batches_per_epoch:
        per_epoch = -(-run.batches_per_epoch // run.accumulate)
        epochs.append(None if run.steps is None else -(-run.steps // per_epoch))
        steps.append(None if run.epochs is None else run.epochs * per_epoch)
    run.state = evolve(
        state,
        steps_per_epoch=per_epoch,
        total_epochs=min((each for each in epochs if each is not None), default=None),
        total_steps=min((each for each in steps if each is not None), default=None),
    )
    return run.state


def reached(state: State) -> str | None:
    """The limit that ends the run here. An epoch whose batches are all done is closed first."""
    run: Run = state._run
    if run.epochs is not None and state.epoch - state.in_epoch >= run.epochs:
        return "epochs"
    if run.steps is not None and state.step >= run.steps:
        return None if state.in_epoch and run.pass_is_over else "steps"
    return None


def allow_more(state: State, caller: str) -> State:
    """Refuse to train a stopped run, unless all that stopped it is the default of one epoch."""
    if state.stop_reason is None:
        return state
    if state.stop_reason != "epochs" or state.settings["epochs"] is not None:
        raise UsageError(
            f"{caller}() got a run that has stopped: {state.stop_reason}. Loop while "
            "state.stop_reason is None, or go on with init(..., resume=state) and larger totals."
        )
    state._run.epochs = state.epoch + 1
    return with_totals(evolve(state, stop_reason=None))
