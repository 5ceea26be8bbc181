"""Computing a step's gradients again, for LBFGS and for plugins with `run_optimizer`."""

import torch
from torch import Tensor

from hookfit.engine.batch import train_on_batch
from hookfit.engine.run import Run
from hookfit.engine.window import Window
from hookfit.values.state import State
from hookfit.values.types import Batch


class Closure:
    """What `run_optimizer` is given: it computes the step's gradients again and returns the loss.

    It reuses the batches as `transform_batch` left them, and measures nothing.
    """

    def __init__(self, run: Run, window: Window) -> None:
        self._run = run
        self.start_again(window)

    def start_again(self, window: Window) -> None:
        """Forget the step's batches: they have been cut into the pieces of `window`."""
        self._window = window
        self._batches: list[tuple[State, Batch]] = []
        self._losses: list[Tensor] = []

    def remember(self, state: State, batch: Batch, loss: Tensor) -> None:
        self._batches.append((state, batch))
        self._keep(loss)

    def __call__(self, recompute: bool = True) -> Tensor:
        if recompute:
            with torch.enable_grad():
                self._compute_gradients()
            self._run.peers.agree_to_skip()
        return self._run.peers.mean(sum(self._losses[1:], self._losses[0]))

    def _compute_gradients(self) -> None:
        run = self._run
        run.updater.zero_grad()
        self._losses = []
        for index, (state, batch) in enumerate(self._batches):
            self._keep(train_on_batch(run, state, batch, self._window, index, is_measured=False))
        run.call.on_gradients(state)

    def _keep(self, loss: Tensor) -> None:
        """A batch of weight 0 adds nothing, even if its loss is NaN."""
        loss, weight = loss.detach(), self._window.sizes[len(self._losses)].weight
        if isinstance(weight, Tensor):
            self._losses.append(loss.where(weight > 0, 0))
        else:
            self._losses.append(loss if weight else torch.zeros_like(loss))
