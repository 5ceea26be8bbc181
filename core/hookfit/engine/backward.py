"""A batch's backward pass, the check before an update, and the closure that repeats a step."""

from math import isfinite

import torch
from torch import Tensor

from hookfit.compute.gradients import (
    largest_gradients,
    refuse_per_sample_gradients,
    zeroed_backward,
)
from hookfit.compute.objective import checked_output
from hookfit.compute.window import Window
from hookfit.engine.run import Run
from hookfit.tensors.trees import read_numbers
from hookfit.values.errors import NonFiniteLossError, UsageError
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch, Number


def backward(run: Run, state: State, output: Output, window: Window, index: int) -> Tensor:
    """Scale the loss of the window's batch `index` to its share, backpropagate it and return it."""
    loss, weight = output.loss, window.sizes[index].weight
    assert loss is not None
    if not loss.requires_grad:
        raise UsageError(
            f"The loss of step {state.step} has no gradient, so nothing would be trained. In loss= "
            "or forward=, look for .detach(), .item() or argmax; around fit, for torch.no_grad()."
        )
    is_split = window.processes > 1 or len(window.batches) > 1
    if is_split:
        _check_split(run, state, output, window, index)
        loss = _scaled(output, weight, window)
    if type(weight) is Tensor or not weight:
        is_safe = run.objective.ignores_safely and "run_forward" not in run.dispatch.implemented
        with zeroed_backward(loss, weight, is_safe):
            run.call.run_backward(state, loss)
    else:
        run.call.run_backward(state, loss)
    if is_split and run.audit.is_watching and not index:  # In the first step since any resume.
        refuse_per_sample_gradients(state.parameters(), len(window.batches))
    return loss


def _scaled(output: Output, weight: Number, window: Window) -> Tensor:
    loss = output.loss
    assert loss is not None
    if not isinstance(weight, Tensor) and not weight:
        return loss
    # Processes average their gradients, so each multiplies its share by their number.
    share: Number = window.processes
    if output.reduction == "mean":
        share = weight * window.processes / window.weight
    if isinstance(share, Tensor):
        return loss * share.nan_to_num().to(loss.dtype)
    return loss if share == 1 else loss * share


def _check_split(run: Run, state: State, output: Output, window: Window, index: int) -> None:
    check, cursor = run.split_check, run.cursor
    ends_epoch = state.in_epoch and cursor.position + window.fetched == cursor.batches_per_epoch
    if check.is_due(state.step, ends_epoch):
        # A plugin that brings a loss of its own, as for distillation, answers for its scale.
        is_callers = "run_forward" not in run.dispatch.implemented
        must_be_visible = is_callers and run.objective.counter.counts_samples
        check.read(index, output, window.sizes[index], must_be_visible)
        if not state.accumulating:
            check.judge_if_free()


def check_finite(run: Run, state: State) -> None:
    """Raise in every process if a loss of this step is NaN or infinite in any of them.

    The same goes for what hooks gave to `state.check_finite`. It waits for the device once.
    """
    if not run.plan.check_finite:
        return run.peers.agree_to_skip()
    measured, others = run.life.measured, run.life.to_check
    if run.plan.check_gradients:
        others = [*others, *largest_gradients(state.parameters())]
    if others or run.traces.uses_accelerator:
        measured[:], others = read_numbers((measured, others))
    problem = None
    for name, value, weight, _ in measured:
        if name == "loss" and not isfinite(value) and weight:
            problem = f"The loss is {float(value)}"
    for name, value in others:
        if problem is None and not isfinite(value):
            problem = f"The loss is finite, but the {name} is {value}"
    if run.peers.any_failed(problem is not None):
        raise NonFiniteLossError(
            f"{problem or 'The loss is not finite in another process'} at step {state.step} "
            f"(epoch {state.epoch}), and that update was not made. Check the batch and lower the "
            "learning rate; or raise SkipStep from a hook, or pass check_finite=False, to carry on."
        )


class Closure:
    """What `run_optimizer` is given: it computes the step's gradients again and returns the loss.

    It reuses the batches as `transform_batch` left them, and measures nothing.
    """

    def __init__(self, run: Run, window: Window) -> None:
        self._run, self._window = run, window
        self._passes: list[tuple[State, Batch]] = []
        self._losses: list[Tensor] = []

    def start_again(self, window: Window) -> None:
        """Forget the step's batches: they have been cut into the pieces of `window`."""
        self._window, self._passes, self._losses = window, [], []

    def remember(self, state: State, batch: Batch, loss: Tensor) -> None:
        self._passes.append((state, batch))
        self._keep(loss)

    def __call__(self, recompute: bool = True) -> Tensor:
        if recompute:
            with torch.enable_grad():
                self._compute_gradients()
            self._run.peers.agree_to_skip()
        return self._run.peers.mean(sum(self._losses[1:], self._losses[0]))

    def _compute_gradients(self) -> None:
        run, window = self._run, self._window
        run.updater.zero_grad()
        self._losses = []
        for index, (state, batch) in enumerate(self._passes):
            output = checked_output(run.call.run_forward(state, run.model, batch), batch)
            self._keep(backward(run, state, output, window, index))
            del output  # Free this batch's graph before the next one is built.
        run.call.on_gradients(state)

    def _keep(self, loss: Tensor) -> None:
        """A batch of weight 0 adds nothing, even if its loss is NaN."""
        loss, weight = loss.detach(), self._window.sizes[len(self._losses)].weight
        if isinstance(weight, Tensor):
            self._losses.append(loss.where(weight > 0, 0))
        else:
            self._losses.append(loss if weight else torch.zeros_like(loss))
