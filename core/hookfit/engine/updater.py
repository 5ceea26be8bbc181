"""The run's optimizers, as the loop uses them."""

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor
from torch.optim import Optimizer

from hookfit.engine.optimizer_state import hyperparameters, load_optimizer, parameters_of
from hookfit.engine.stepping import gradient_clearer, needs_closure, stepper
from hookfit.tensors.modes import HasModes
from hookfit.tensors.weights import sample_weights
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
        self._is_hooked = hooked
        self._untried = {
            index
            for index, optimizer in enumerate(optimizers)
            if self._steppers[index] and not type(optimizer).__module__.startswith("torch.optim")
        }
        self.needs_closure = hooked or None in self._steppers or bool(self._untried)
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
            if step is None:
                self._step_with_closure(index, closure)
            elif index in self._untried:
                self._find_out_about_closure(index, step, closure)
            else:
                step()

    def _step_with_closure(self, index: int, closure: Callable[..., Tensor] | None) -> None:
        """LBFGS first asks for the loss that was just computed, and SAM first moves the weights."""
        assert closure is not None
        optimizer = self.optimizers[index]
        # An earlier optimizer has changed the weights since.
        unchanged = [] if index else [_marks(optimizer)]

        def next_loss() -> Tensor:
            is_known = bool(unchanged) and unchanged.pop() == _marks(optimizer)
            return closure(recompute=not is_known)

        optimizer.step(next_loss)  # type: ignore[arg-type]

    def _find_out_about_closure(
        self, index: int, step: Callable[[], object], closure: Callable[..., Tensor] | None
    ) -> None:
        """Many an optimizer that needs a closure has `closure=None`, and raises if it gets none."""
        before = _marks(self.optimizers[index])
        try:
            step()
        except Exception as error:
            if "closure" not in repr(error).lower() or _marks(self.optimizers[index]) != before:
                raise
            self._steppers[index] = None
        if self._steppers[index] is None:
            self._step_with_closure(index, closure)
        self._untried.remove(index)
        self.needs_closure = self._is_hooked or None in self._steppers or bool(self._untried)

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


def _marks(optimizer: Optimizer) -> object:
    """Differs once a weight has moved, even through `.data`, or a gradient has been cleared."""
    parameters = parameters_of([optimizer])
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    edits = [tensor._version for tensor in (*parameters, *gradients)]
    return edits, sample_weights([parameter.detach() for parameter in parameters])
