"""One optimizer step, and the boundary that follows it."""

from collections.abc import Callable
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from hookfit.engine.records import emit, training_values
from hookfit.engine.run import Run, current_run
from hookfit.engine.totals import allow_more, reached
from hookfit.engine.validation import validate
from hookfit.parts.batches import checked_output, detached
from hookfit.parts.gradients import zeroed_backward
from hookfit.parts.means import measure
from hookfit.parts.metrics import Term
from hookfit.parts.sizes import Number
from hookfit.parts.trees import to_device
from hookfit.parts.windows import AgreedSkip, Window
from hookfit.values.errors import NonFiniteLossError, SkipEpoch, SkipStep, UsageError
from hookfit.values.output import Output
from hookfit.values.state import State, evolve

_SETTLE_EVERY = 64


def train_step(state: State, *micro_batches: Any) -> State:
    """Make one update from the given batches, as if they were joined into one.

    Records, validation and stop reasons follow as in `fit`. If the step fails before the
    optimizers are reached, as when memory runs out, `state` can be used again.

    Example:
        state = init(model, optimizer=optimizer)
        for batch in loader:
            state = train_step(state, batch)
        state = finish(state)
    """
    run = current_run(state, "train_step")
    state = allow_more(run.state, "train_step")
    window = Window(list(micro_batches), run.objective)
    if run.world.size > 1:
        run.lockstep.share(window, [])
    if not window.batches:
        raise UsageError("train_step() got no batch. Call it as train_step(state, batch).")
    if run.accumulate > 1 and run.feed is None and not state.step and len(micro_batches) == 1:
        raise UsageError(
            f"accumulate={run.accumulate} would be ignored: train_step() makes a step of the "
            "batches that it is given. Pass them together: train_step(state, first, second)."
        )
    try:
        return take_step(state, window, in_pass=False)
    except BaseException:
        if run.updated <= state.step:
            run.state, run.busy = state, False
        raise


def take_step(state: State, window: Window, in_pass: bool) -> State:
    run: Run = state._run
    call = run.call
    run.busy = True
    step = state.step + 1
    run.state = state = evolve(
        state,
        step=step,
        samples=state.samples + window.samples,
        batch_index=run.position if in_pass else 0,
        accumulating=len(window.batches) > 1,
    )
    if in_pass:
        run.position += len(window.batches)
    lr = state.optimizers[0].param_groups[0].get("lr")
    run.lr = lr if type(lr) is float else torch.as_tensor(0.0 if lr is None else lr).clone()

    if run.recomputes:  # The closure gets the transformed batches, and the feed keeps its own.
        window.batches = window.batches.copy()
    skipped = False
    try:
        measured = _compute_gradients(state, window, first_time=True)
        if run.world.size > 1 or run.check_finite:
            _check_finite(run, measured)
        run.updated = step
        call.run_optimizer(run.state, _closure(state, window) if run.recomputes else None)
    except SkipStep as skip:
        if run.world.size > 1 and not isinstance(skip, AgreedSkip):
            raise UsageError(
                "With several processes, a skip cannot come from forward= or from a replaced "
                "stage: the others would wait for this one. Raise it from on_batch_end."
            ) from skip
        skipped, run.updated = True, step
        run.cut |= in_pass and isinstance(skip, SkipEpoch)
    else:
        run.unsettled += measured
    if step % _SETTLE_EVERY == 0:
        run.settle()
    state = run.state
    if state.accumulating:
        run.state = state = evolve(state, accumulating=False)

    if call.on_step_end:
        call.on_step_end(state, skipped)
    if run.log_every_steps and step % run.log_every_steps == 0:
        values = training_values(state, run.recent)
        run.restart_means(state, of_epoch=False)
        state = emit(state, "step", values)
    due = step == run.steps or (run.val_every_steps and step % run.val_every_steps == 0)
    if due and run.val and not (in_pass and run.pass_is_over):  # Else the epoch's end does it.
        state = validate(state, "val", {})
    return boundary(state)


def _compute_gradients(state: State, window: Window, first_time: bool) -> list[Term]:
    run: Run = state._run
    call = run.call
    run.clear_gradients()
    run.losses = []
    measured: list[Term] = []
    for index, batch in enumerate(window.batches):
        if index:
            more = index + 1 < len(window.batches)
            state = evolve(state, batch_index=state.batch_index + 1, accumulating=more)
        run.state = state
        size = window.sizes[index]
        if first_time:
            batch = to_device(batch, state.device)
            if call.transform_batch:
                batch = call.transform_batch(state, batch)
            if run.recomputes:
                window.batches[index] = batch
        output = checked_output(call.run_forward(state, run.model, batch), batch)
        _backward(state, output, size[1], window)
        if first_time and index < window.real:
            measured += measure(output, size, run.metrics)
            if call.on_batch_end:
                call.on_batch_end(state, batch, detached(output, size[1]))
        del output  # Its graph goes before the next one is built.
    if call.on_gradients:
        call.on_gradients(state)
    return measured


def _backward(state: State, output: Output, weight: Number, window: Window) -> None:
    run: Run = state._run
    loss = output.loss
    assert loss is not None
    if not loss.requires_grad:
        raise UsageError(
            f"The loss of step {state.step} has no gradient, so nothing would be trained. In loss= "
            "or forward=, look for .detach(), .item() or argmax; around fit, for torch.no_grad()."
        )
    if type(weight) is not Tensor and not weight:
        with zeroed_backward(loss):
            run.call.run_backward(state, loss)
        if run.recomputes:
            run.losses.append(torch.zeros_like(loss))
        return
    # Processes average their gradients, so each multiplies its share by their number.
    size = run.world.size
    if size > 1 or len(window.batches) > 1:
        share = size if output.reduction == "sum" else weight * size / window.weight
        if isinstance(share, Tensor):
            loss = loss * share.nan_to_num().to(loss.dtype)
        elif share != 1:
            loss = loss * share
    run.call.run_backward(state, loss)
    if run.recomputes:
        kept = loss.detach()
        run.losses.append(kept.where(weight > 0, 0) if isinstance(weight, Tensor) else kept)


def _check_finite(run: Run, measured: list[Term]) -> None:
    bad_loss = None
    if run.check_finite:
        for name, value, weight, _ in measured:
            if name == "loss" and not isfinite(value) and weight:
                bad_loss = float(value)
    failed = bad_loss is not None
    if run.world.size > 1 and (run.check_finite or run.lockstep.may_skip):
        failed = run.lockstep.agree(failed)
    if failed:
        found = "not finite in another process" if bad_loss is None else bad_loss
        raise NonFiniteLossError(
            f"The loss is {found} at step {run.state.step} (epoch {run.state.epoch}), and that "
            "update was not made. Check the batch and lower the learning rate; or raise SkipStep "
            "from a hook, or pass check_finite=False, to carry on."
        )


def _closure(state: State, window: Window) -> Callable[[], Tensor]:
    def closure() -> Tensor:
        run: Run = state._run
        with torch.enable_grad():
            _compute_gradients(state, window, first_time=False)
        if run.lockstep.may_skip:
            run.lockstep.agree()
        return _window_loss(state)

    return closure


def _window_loss(state: State) -> Tensor:
    world, losses = state.world, state._run.losses
    total = sum(losses[1:], losses[0])
    return total if world.size == 1 else world.sum(total.double()).to(total.dtype) / world.size


def step_optimizers(state: State, closure: Callable[[], Tensor]) -> None:
    """The engine's own `run_optimizer`."""
    for index, step in enumerate(state._run.steppers):
        if step is not None:
            step()
        else:
            # Its first question has just been answered, unless another optimizer has moved since.
            known = [] if index else [_window_loss(state)]
            state.optimizers[index].step(_answering(known, closure))


def _answering(known: list[Tensor], closure: Callable[[], Tensor]) -> Callable[[], Any]:
    return lambda: known.pop() if known else closure()


def boundary(state: State) -> State:
    """Decide whether to stop, and offer the chance to save."""
    run: Run = state._run
    if reason := ask_to_stop(state) or reached(state):
        run.state = state = evolve(state, stop_reason=reason)
    run.busy = False
    if run.call.on_save_point:
        run.call.on_save_point(state)
    return state


def ask_to_stop(state: State) -> str | None:
    run: Run = state._run
    reason = None
    if run.call.get_stop_reason:
        for answer in run.call.get_stop_reason(state):
            if answer and not reason:
                reason = str(answer)
    return reason if run.world.size == 1 else run.lockstep.first_reason(reason)
