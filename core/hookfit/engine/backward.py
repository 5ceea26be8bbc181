"""A batch's backward pass, the check before an update, and the closure that repeats a step."""

from math import isfinite

import torch
from torch import Tensor

from hookfit.compute.gradients import zeroed_backward
from hookfit.compute.objective import checked_output
from hookfit.compute.window import Window
from hookfit.engine.run import Run
from hookfit.report.metrics import Term
from hookfit.values.errors import NonFiniteLossError, UsageError
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch, Number


def backward(run: Run, state: State, output: Output, weight: Number, window: Window) -> Tensor:
    """Scale a batch's loss to its share of the window, backpropagate it, and return it."""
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
        return loss
    if window.processes > 1 or len(window.batches) > 1:
        # Processes average their gradients, so each multiplies its share by their number.
        share: Number = window.processes
        if output.reduction == "mean":
            share = weight * window.processes / window.weight
        if isinstance(share, Tensor):
            loss = loss * share.nan_to_num().to(loss.dtype)
        elif share != 1:
            loss = loss * share
    run.call.run_backward(state, loss)
    return loss


def check_finite(run: Run, state: State, measured: list[Term]) -> None:
    """Raise in every process if a loss of this step is NaN or infinite in any of them."""
    if not run.plan.check_finite:
        return run.peers.agree_to_skip()
    bad_loss = None
    for name, value, weight, _ in measured:
        if name == "loss" and not isfinite(value) and weight:
            bad_loss = float(value)
    if run.peers.any_failed(bad_loss is not None):
        found = "not finite in another process" if bad_loss is None else bad_loss
        raise NonFiniteLossError(
            f"The loss is {found} at step {state.step} (epoch {state.epoch}), and that "
            "update was not made. Check the batch and lower the learning rate; or raise SkipStep "
            "from a hook, or pass check_finite=False, to carry on."
        )


class Closure:
    """What `run_optimizer` is given: it computes the step's gradients again and returns the loss.

    It reuses the batches as `transform_batch` left them, and measures nothing.
    """

    def __init__(self, run: Run, window: Window) -> None:
        self._run, self._window = run, window
        self._passes: list[tuple[State, Batch]] = []
        self._losses: list[Tensor] = []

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
        for (state, batch), size in zip(self._passes, window.sizes, strict=True):
            output = checked_output(run.call.run_forward(state, run.model, batch), batch)
            self._keep(backward(run, state, output, size.weight, window))
            del output  # Free this batch's graph before the next one is built.
        run.call.on_gradients(state)

    def _keep(self, loss: Tensor) -> None:
        """A batch of weight 0 adds nothing, even if its loss is NaN."""
        loss, weight = loss.detach(), self._window.sizes[len(self._losses)].weight
        if isinstance(weight, Tensor):
            self._losses.append(loss.where(weight > 0, 0))
        else:
            self._losses.append(loss if weight else torch.zeros_like(loss))
