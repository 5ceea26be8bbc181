"""The training loop: an epoch, a step, and the boundary that follows each.

It is this loop, with hooks between the lines:

    for window in data:            # A window is the `accumulate` batches of one step.
        optimizer.zero_grad()
        for batch in window:
            (loss(batch) * share_of_the_window(batch)).backward()
        optimizer.step()

`run.call.<hook>` calls a hook. Every plugin gets an `on_` or `get_` hook, `transform_` hooks are
chained, and `run_` hooks wrap the engine's own work: the forward pass, `loss.backward()` or
`optimizer.step()`. Hooks may change the model and the optimizers, but not the counters.
"""

from typing import Literal

from hookfit.compute.objective import checked_output, detached
from hookfit.compute.window import Window
from hookfit.engine import display, pieces
from hookfit.engine.backward import Closure, backward, check_finite
from hookfit.engine.forward import forward
from hookfit.engine.records import emit_record
from hookfit.engine.run import Run
from hookfit.engine.validation import validate
from hookfit.report.means import measure, without_prediction
from hookfit.tensors.trees import to_device
from hookfit.values.errors import SkipEpoch, SkipStep
from hookfit.values.state import State

Outcome = Literal["updated", "step_skipped", "epoch_skipped"]


def run_epoch(run: Run, state: State) -> State:
    """Train to the end of an epoch, or until there is a stop reason, which leaves it open."""
    # After a resume, this brings the data to the saved position.
    run.cursor.catch_up(state.epoch, state.in_epoch, run.progress)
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
        run.life.undo_step(state)
        raise
    return _end_step(run, stepped, outcome, from_cursor=False)


def _start_epoch(run: Run, state: State) -> State:
    state = run.life.advance(state, epoch=state.epoch + 1, in_epoch=True, batch_index=0)
    run.meter.start_epoch(state.samples)
    run.cursor.rewind(state.epoch)
    state = _with_current_totals(run, state)
    if "on_epoch_start" in run.dispatch.implemented:
        with run.attributes.watching_epoch_start():  # A resume restores what the hook sets.
            run.call.on_epoch_start(state)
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
        if run.cursor.undo_failed_take():  # False for an epoch's first window.
            run.life.interrupt(state)
        raise
    window = run.peers.share(Window(batches, run.objective.counter), for_padding)
    # The limit is checked after the fetch, because a loader may draw random numbers as it runs out.
    return window if window.batches and state.step < run.plan.last_step else None


def _update(
    run: Run, state: State, window: Window, first_batch_index: int
) -> tuple[State, Outcome]:
    """Compute the window's gradients and step the optimizers, unless a hook raises a skip.

    A skipped step still counts as a step, with its samples. No optimizer is stepped, its loss and
    metrics are left out of the means, and the next step clears its gradients. A skip from a hook
    outside this function is turned into an error.
    """
    run.meter.start_step(state.optimizers[0])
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
            state = pieces.Step(run, state, window, closure).run()
        else:
            state = _compute_gradients(run, state, window, closure)
        run.call.on_gradients(state)
        check_finite(run, state)
        if run.audit.is_watching:
            run.audit.see_step(state, window)
            run.attributes.see_step()
        run.life.commit_step()
        run.call.run_optimizer(state, closure)
    except SkipStep as skip:  # SkipEpoch is a kind of SkipStep.
        run.peers.require_all_to_skip(skip)
        skip.__traceback__ = None  # It can form a reference cycle, which would leak the run.
        run.life.commit_step()
        latest = run.life.latest  # The error kept `state` from being updated.
        state = run.life.advance(latest, accumulating=False)
        return state, "epoch_skipped" if isinstance(skip, SkipEpoch) else "step_skipped"
    run.meter.add(run.life.measured)
    return state, "updated"


def _compute_gradients(run: Run, state: State, window: Window, closure: Closure | None) -> State:
    """Accumulate the gradients of each batch. Its loss and metrics go to `life.measured`."""
    run.updater.zero_grad()
    for index, batch in enumerate(window.batches):
        if index:
            more = index + 1 < len(window.batches)
            state = run.life.advance(state, batch_index=state.batch_index + 1, accumulating=more)
        batch = run.call.transform_batch(state, to_device(batch, state.device))
        output = checked_output(forward(run, state, batch, window), batch)
        if not run.keeps_predictions:
            output = without_prediction(output, run.metrics)
        size = window.sizes[index]
        loss = backward(run, state, output, window, index)
        if closure:
            closure.remember(state, batch, loss)
        if index < window.real:  # The rest is padding, which keeps this process in lockstep.
            run.life.measured.extend(measure(output, size, run.metrics))
            if "on_batch_end" in run.dispatch.implemented:
                run.call.on_batch_end(state, batch, detached(output, size.weight))
        del output, loss  # Free this batch's graph before the next one is built.
    return state


def _end_step(run: Run, state: State, outcome: Outcome, from_cursor: bool) -> State:
    skipped = outcome != "updated"
    run.call.on_step_end(state, skipped)
    if run.plan.logs_at(state.step):
        state = emit_record(run, state, "step", run.meter.take_recent(state.samples))
    # After an epoch's last batch, _end_epoch validates. Do not validate twice.
    if run.val and run.plan.validates_at(state.step) and not (from_cursor and run.cursor.at_end):
        state = validate(run, state, kind="val", values={})
    return boundary(run, state)


def _end_epoch(run: Run, state: State) -> State:
    run.cursor.end_epoch()
    run.audit.see_epoch_end()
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
    run.life.allowing_snapshot(run.call.on_save_point, state)
    return state


def ask_to_stop(run: Run, state: State) -> str | None:
    """The first reason that a plugin gives, in any process."""
    reason = None
    for answer in run.call.get_stop_reason(state):
        if answer and not reason:
            reason = str(answer)
    return run.peers.first_reason(reason)
