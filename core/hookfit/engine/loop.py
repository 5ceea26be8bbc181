"""The training loop: an epoch, a step, and the boundary that follows each.

It is this loop, with hooks between the lines:

    for window in data:            # A window is the `accumulate` batches of one step.
        optimizer.zero_grad()
        for batch in window:
            (loss(batch) * share_of_the_window(batch)).backward()
        optimizer.step()

`run.call.<hook>` calls a hook. Every plugin gets an `on_` or `get_` hook, `transform_` hooks are
chained, and `run_` hooks wrap the engine's own work: the forward pass, `loss.backward()` or
`optimizer.step()`. `api/session.py` and `api/setup.py` hand those in, with `set_own_work`.
Hooks may change the model and the optimizers, but not the counters.

`batch.py` has the path of one batch, and `run.py` lists the parts that `run.<part>` names.
"""

from typing import Literal

from hookfit.engine import display
from hookfit.engine.batch import prepare, train_on_batch
from hookfit.engine.closure import Closure
from hookfit.engine.pieces import StepInPieces
from hookfit.engine.records import emit_record
from hookfit.engine.run import Run
from hookfit.engine.validation import validate
from hookfit.engine.window import Window, make_window
from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import NonFiniteLossError, SkipEpoch, SkipStep
from hookfit.values.state import State

Outcome = Literal["updated", "step_skipped", "epoch_skipped"]


def run_epoch(run: Run, state: State) -> State:
    """Train to the end of an epoch, or until there is a stop reason, which leaves it open."""
    run.cursor.catch_up(state)  # After a resume, this brings the data to the saved position.
    if not state.in_epoch:
        state = _start_epoch(run, state)

    display.begin_steps(run, state)
    while state.stop_reason is None and (window := _next_window(run, state)):
        state, outcome = _update(run, state, window, first_batch_index=run.cursor.position)
        run.cursor.move(window.fetched, cut_short=outcome == "epoch_skipped")
        state = _end_step(run, state, outcome, from_cursor=True)
        display.show_step(run)
    run.progress.end()

    if state.stop_reason is None:
        state = _end_epoch(run, state)
    display.say_why_stopped(run, state)
    return state


def run_step(run: Run, state: State, window: Window) -> State:
    """One step on batches that the caller gave to `train_step`. The cursor is not involved."""
    try:
        stepped, outcome = _update(run, state, window, first_batch_index=0)
    except BaseException:
        if run.life.phase == "gradients":  # No weight has changed, so the caller may try again.
            run.life.undo_step(state)
            run.meter.undo_step()
        raise
    return _end_step(run, stepped, outcome, from_cursor=False)


def _start_epoch(run: Run, state: State) -> State:
    state = run.life.advance(state, epoch=state.epoch + 1, in_epoch=True, batch_index=0)
    run.meter.start_epoch(state.samples)
    run.cursor.rewind(state.epoch)
    state = _with_current_totals(run, state)
    run.call.on_epoch_start(state)
    if "on_epoch_start" in run.dispatch.implemented:
        state = _with_current_totals(run, state)  # The hook may have resized the data too.
    run.cursor.open()
    return state


def _with_current_totals(run: Run, state: State) -> State:
    if run.cursor.length_has_changed():
        state = run.life.advance(state, **run.plan.totals_from(state, run.cursor))
    return state


def _next_window(run: Run, state: State) -> Window | None:
    """The batches of the next step, or None if the epoch is over."""
    if run.cursor.cut_short:
        return None
    try:
        batches, for_padding = run.cursor.take(run.plan.accumulate)
    except BaseException:
        if run.cursor.undo_failed_take():
            run.life.fall_back_to(state)
        raise
    window = run.peers.total_and_pad(make_window(batches, run.objective.size_of), for_padding)
    # If `steps=` ran out on the epoch's last batch, the fetch above has still exhausted the loader,
    # as a plain loop would. A loader may draw random numbers as it runs out.
    return window if window.batches and state.step < run.plan.last_step else None


def _update(
    run: Run, state: State, window: Window, first_batch_index: int
) -> tuple[State, Outcome]:
    """Compute the window's gradients and step the optimizers, unless a hook raises a skip.

    A skipped step still counts as a step, with its samples. No optimizer is stepped, nothing that
    it has measured or logged joins the means, and the next step clears its gradients. A skip from a
    hook outside this function is turned into an error.
    """
    run.meter.start_step(state.optimizers[0])
    run.step_values.start_step()
    state = run.life.start_step(
        state,
        step=state.step + 1,
        samples=state.samples + window.samples,
        batch_index=first_batch_index,
        accumulating=len(window.batches) > 1,  # Whether more batches follow the current one.
    )
    closure = Closure(run, window) if run.updater.needs_closure else None
    try:
        if "run_gradients" in run.dispatch.replaced:  # A plugin cuts the batches into pieces.
            state = StepInPieces(run, state, window, closure).compute_gradients()
        else:
            state = _compute_gradients(run, state, window, closure)
        run.step_values.weight = window.weight
        run.call.on_gradients(state)
        _check_before_update(run, state)
        run.life.commit_step()
        run.call.run_optimizer(state, closure)
    except SkipStep as skip:  # SkipEpoch is a kind of SkipStep.
        run.peers.require_all_to_skip(skip)
        run.meter.undo_step()
        skip.__traceback__ = None  # It can form a reference cycle, which would leak the run.
        run.life.commit_step()
        latest = run.life.latest  # `state` is stale if the skip came after the first batch.
        state = run.life.advance(latest, accumulating=False)
        return state, "epoch_skipped" if isinstance(skip, SkipEpoch) else "step_skipped"
    run.meter.add(run.step_values.measured)
    return state, "updated"


def _compute_gradients(run: Run, state: State, window: Window, closure: Closure | None) -> State:
    run.updater.zero_grad()
    for index, batch in enumerate(window.batches):
        if index:
            more = index + 1 < len(window.batches)
            state = run.life.advance(state, batch_index=state.batch_index + 1, accumulating=more)
        batch = prepare(run, state, batch)
        is_real = index < window.real  # The rest is padding, which keeps this process in lockstep.
        loss = train_on_batch(run, state, batch, window, index, is_measured=is_real)
        if closure:
            closure.remember(state, batch, loss)
        del loss  # Free this batch's graph before the next one is built.
    return state


def _check_before_update(run: Run, state: State) -> None:
    """Raise in every process if any has a hook's skip to raise, or a loss that is not finite."""
    if not run.plan.check_finite:
        return run.peers.agree_to_skip()
    if run.plan.check_finite == "gradients":
        run.step_values.also_check_gradients(state.parameters())
    problem = run.step_values.first_problem()
    if run.peers.any_failed(problem is not None):
        raise NonFiniteLossError(
            f"{problem or 'The loss is not finite in another process'} at step {state.step} "
            f"(epoch {state.epoch}), and that update was not made. Check the batch and lower the "
            "learning rate; or raise SkipStep from a hook, or pass check_finite=False, to carry on."
        )


def _end_step(run: Run, state: State, outcome: Outcome, from_cursor: bool) -> State:
    skipped = outcome != "updated"
    run.call.on_step_end(state, skipped)
    if run.plan.logs_at(state.step):
        state = emit_record(run, state, "step", run.meter.take_recent(state.samples))
    # After an epoch's last batch, leave it to _end_epoch. If a plugin stops the run here, that is
    # the first thing that a resume does.
    if run.val and run.plan.validates_at(state.step) and not (from_cursor and run.cursor.at_end):
        state = validate(run, state, kind="val", values={})
    return boundary(run, state)


def _end_epoch(run: Run, state: State) -> State:
    run.cursor.end_epoch()
    state = run.life.advance(state, in_epoch=False)
    with run.meter.closing_epoch(state.samples) as values:
        if run.val and run.plan.validates_after_epoch(state):
            state = validate(run, state, "epoch", values)  # One record holds both.
        else:
            state = emit_record(run, state, "epoch", values)
        run.call.on_epoch_end(state, run.cursor.cut_short)
    return boundary(run, state)


def boundary(run: Run, state: State) -> State:
    """After every step and every epoch: decide whether to stop, and let plugins save."""
    reason = ask_to_stop(run, state) or run.plan.limit_reached(state, run.cursor)
    if reason:
        state = run.life.advance(state, stop_reason=reason)
    run.life.call_at_save_point(run.call.on_save_point, state)
    return state


def ask_to_stop(run: Run, state: State) -> str | None:
    """The first reason that a plugin gives, in any process."""
    reason = None
    for answer in run.call.get_stop_reason(state):
        if answer and not reason:
            reason = hide_secrets(str(answer))
    return run.peers.first_reason(reason)
