"""One pass over the training data."""

from time import perf_counter
from typing import Any

from hookfit.engine.records import emit, epoch_title, say_why_stopped, training_values
from hookfit.engine.run import Run, current_run
from hookfit.engine.step import boundary, take_step
from hookfit.engine.totals import allow_more, with_totals
from hookfit.engine.validation import validate
from hookfit.parts.data import empty
from hookfit.parts.feed import Feed
from hookfit.parts.windows import Window
from hookfit.values.errors import UsageError
from hookfit.values.state import State, evolve


def train_epoch(state: State, data: Any = None) -> State:
    """Train to the end of an epoch, or until the run stops. An epoch left open is continued.

    Args:
        state: From `init`, or from the call before.
        data: Data for this epoch, in place of that given to `init`.

    Example:
        state = init(model, loader, epochs=10)
        while state.stop_reason is None:
            state = train_epoch(state)
        state = finish(state)
    """
    run = current_run(state, "train_epoch")
    state = _choose_feed(allow_more(run.state, "train_epoch"), data)
    feed, progress = run.feed, run.progress
    assert feed is not None
    run.busy = True
    if run.unreplayed is not None:
        feed.replay(run.unreplayed, state.epoch, state.in_epoch and not run.cut, progress)
        run.unreplayed = None
    if not state.in_epoch:
        state = _start_epoch(state, feed)

    done = -(-run.position // run.accumulate)
    progress.begin(epoch_title(state), _steps_to_show(state, done), "step", done)
    while not run.cut:
        run.busy = True
        window = Window(feed.take(run.accumulate), run.objective)
        if run.world.size > 1:
            run.lockstep.share(window, feed.window)
        if not window.batches or (run.steps is not None and state.step >= run.steps):
            break
        state = take_step(state, window, in_pass=True)
        if state.stop_reason is not None:
            break
        done += 1
        if perf_counter() > progress.due:
            progress.show(done, run.this_epoch)
    progress.end()
    if state.stop_reason is None:
        state = _end_epoch(state, feed)
    say_why_stopped(state)
    return state


def new_feed(state: State, batches: Any) -> Feed:
    transform = state._run.call.transform_data
    return Feed(batches, transform(state, batches) if transform else batches, state.device)


def _choose_feed(state: State, data: Any) -> State:
    run: Run = state._run
    if data is None:
        feed = run.own_feed
    elif run.feed is not None and data is run.feed.given:
        feed = run.feed
    else:
        feed = new_feed(state, run.batcher.batches(data, "data", shuffle=True))
        feed.borrowed = True
    if feed is None:
        raise UsageError("train_epoch() has no data. Pass it here, or to init(model, data).")
    if feed is run.feed:
        return state
    run.feed = feed
    return with_totals(state)


def _start_epoch(state: State, feed: Feed) -> State:
    run: Run = state._run
    run.state = state = evolve(state, epoch=state.epoch + 1, in_epoch=True, batch_index=0)
    run.position, run.cut = 0, False
    run.restart_means(state, of_epoch=True)
    feed.set_epoch(state.epoch)
    if run.call.on_epoch_start:
        run.call.on_epoch_start(state)
    feed.open()
    return state


def _end_epoch(state: State, feed: Feed) -> State:
    run: Run = state._run
    run.busy = True
    feed.close()
    if not run.position:
        raise empty("data", again=feed.passes > 1)
    run.state = state = evolve(state, in_epoch=False)
    values = training_values(state, run.this_epoch)
    run.closing_epoch = True
    state = validate(state, "epoch", values) if run.val else emit(state, "epoch", values)
    if run.call.on_epoch_end:
        run.call.on_epoch_end(state, run.cut)
    run.closing_epoch = False
    return boundary(state)


def _steps_to_show(state: State, done: int) -> int | None:
    run: Run = state._run
    limits = (state.steps_per_epoch, run.steps and run.steps - state.step + done)
    return min((limit for limit in limits if limit), default=None)
