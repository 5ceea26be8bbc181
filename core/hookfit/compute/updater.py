"""The run's optimizers, as the loop uses them."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from hookfit.compute.optimizers import hyperparameters, load_optimizer
from hookfit.compute.stepping import gradient_clearer, needs_closure, stepper
from hookfit.values.types import StateDict


class Updater:
    """Clears the gradients of every optimizer, steps them, and saves and loads their state.

    Args:
        hooked: Whether a plugin wraps or replaces `run_optimizer`, and so may call the closure.

    Attributes:
        needs_closure: Whether a step must be able to compute its gradients again.
        first_hyperparameters: The optimizers' settings as the run began, before any resume.
    """

    def __init__(self, optimizers: Sequence[Optimizer], *, hooked: bool) -> None:
        self.optimizers = optimizers
        self.zero_grad = gradient_clearer(optimizers)
        self._steppers = [None if needs_closure(each) else stepper(each) for each in optimizers]
        self.needs_closure = hooked or None in self._steppers
        self.first_hyperparameters = hyperparameters(optimizers)

    def step(self, closure: Callable[..., Tensor] | None) -> None:
        for index, step in enumerate(self._steppers):
            if step is not None:
                step()
                continue
            assert closure is not None
            # LBFGS first asks for the loss that was just computed. Reuse it, unless an earlier
            # optimizer has changed the weights since.
            known = [] if index else [closure(recompute=False)]
            self.optimizers[index].step(partial(_next_loss, known, closure))  # type: ignore[arg-type]

    def state_dict(self) -> list[StateDict]:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, saved: list[StateDict]) -> None:
        for optimizer, values in zip(self.optimizers, saved, strict=True):
            load_optimizer(optimizer, values)


def _next_loss(known: list[Tensor], closure: Callable[[], Tensor]) -> Tensor:
    return known.pop() if known else closure()
