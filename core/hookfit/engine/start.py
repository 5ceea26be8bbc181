"""Starting a built run: from `on_fit_setup`, through any resume, to the first step."""

import warnings
from collections.abc import Sequence

from torch.optim import Optimizer

from hookfit.engine.loop import ask_to_stop, boundary
from hookfit.engine.partial_resume import apply_choice
from hookfit.engine.resume import find_snapshot, load, refuse_other_experiment, restore_generators
from hookfit.engine.run import Run, link_of
from hookfit.engine.validation import validate
from hookfit.values.errors import ResumeWarning, UsageError
from hookfit.values.snapshot_layout import Snapshot
from hookfit.values.state import State


def start(run: Run, state: State, saved: Snapshot | None) -> State:
    """`saved` is the snapshot of `resume=`. Without one, a `get_snapshot` hook may give one."""
    run.call.on_fit_setup(state)
    with run.life.working():
        run.updater.start_training()  # Before loading, which overwrites the weights and the mode.
        saved = apply_choice(run, state, saved or find_snapshot(run, state))
        if saved is None:
            run.meter.start_clock()
        else:
            state = load(run, state, saved)
    run.call.on_fit_start(state)
    if saved is not None:
        restore_generators(state, saved)  # Again, since on_fit_start may have drawn from them.

    if run.life.owes_validation:
        return _repeat_failed_validation(run, state)
    reason = run.plan.limit_reached(state, run.cursor)
    if saved is not None:
        reason = _reason_after_resume(run, state, saved, limit=reason)
    may_have_schedule = run.dispatch.count("on_step_end", "on_epoch_start", "on_epoch_end") > 0
    if not reason and not may_have_schedule:
        _refuse_rate_left_at_zero(state.optimizers)
    return run.life.advance(state, stop_reason=reason)


def _repeat_failed_validation(run: Run, state: State) -> State:
    """The saved run ended with an error in this step's validation. Finish the step."""
    _warn_of_differences(state)
    with run.life.working():
        run.life.owes_validation = False
        if run.val:
            state = validate(run, state, "val", {})
        return boundary(run, state)


def _reason_after_resume(run: Run, state: State, saved: Snapshot, limit: str | None) -> str | None:
    """Why the resumed run trains no further, if it does not. A warning says so."""
    reason = limit
    was_stopped_by_plugin = saved["progress"]["stop_reason"] not in (None, "epochs", "steps")
    if limit is None or was_stopped_by_plugin:  # Then a plugin's reason comes first again.
        reason = ask_to_stop(run, state) or limit
    if reason:
        run.cursor.compare_with_saved(state)
        refuse_other_experiment(state)
        is_limit = reason in ("epochs", "steps")
        ending = f". Pass larger {reason}= to go on." if is_limit else f": {reason}"
        warnings.warn(
            f"The run was resumed at step {state.step} (epoch {state.epoch}) and trains no "
            f"further{ending}",
            ResumeWarning,
            stacklevel=5,
        )
    else:
        _warn_of_differences(state)
    return reason


def _warn_of_differences(state: State) -> None:
    differences = link_of(state).differences
    differences.share(state.world)
    differences.warn()


def _refuse_rate_left_at_zero(optimizers: Sequence[Optimizer]) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if "initial_lr" in groups[0] and not any(group.get("lr") for group in groups):
        raise UsageError(
            "optimizer= would train nothing: a scheduler left its learning rate at 0, and no "
            "plugin of this run steps one. Build a new optimizer, or add the schedule as a plugin."
        )
