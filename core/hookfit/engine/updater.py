"""The run's optimizers, as the loop uses them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from torch import Tensor
from torch.optim import Optimizer

from hookfit.engine.optimizer_state import hyperparameters, load_optimizer
from hookfit.engine.stepping import gradient_clearer, needs_closure, stepper
from hookfit.tensors.modes import HasModes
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
        self._steppers = [
            None if needs_closure(optimizer) else stepper(optimizer) for optimizer in optimizers
        ]
        self.needs_closure = hooked or None in self._steppers
        self.first_hyperparameters = hyperparameters(optimizers)
        self.with_modes = [
            cast(HasModes, optimizer) for optimizer in optimizers if _has_modes(optimizer)
        ]
        self._switched: list[HasModes] = []

    def start_training(self) -> None:
        """Put the optimizers that have modes in train mode, and note those that were not."""
        for optimizer in self.with_modes:
            before = _flags(optimizer)
            optimizer.train()
            if _flags(optimizer) != before:
                self._switched.append(optimizer)

    @property
    def changes_weights_at_the_end(self) -> bool:
        return bool(self._switched)

    def end_training(self) -> None:
        """Put those optimizers back in eval mode, which gives the model the weights to use."""
        while self._switched:
            self._switched.pop().eval()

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


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _flags(optimizer: object) -> list[bool]:
    tables = [vars(optimizer), *getattr(optimizer, "param_groups", ())]
    return [value for table in tables for value in table.values() if isinstance(value, bool)]


def _next_loss(known: list[Tensor], closure: Callable[[], Tensor]) -> Tensor:
    return known.pop() if known else closure()
