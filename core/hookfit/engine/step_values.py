"""A step's losses and metrics, and the check for NaN and infinity before its update."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hookfit.report.terms import Term, scalar
from hookfit.tensors.trees import read_numbers
from hookfit.tensors.weights import local
from hookfit.values.types import Number


class StepValues:
    """The numbers of the current step. They stay on the device until something must read them.

    Attributes:
        measured: The losses and metrics of its batches. They join the means unless it is skipped.
        weight: How many items its loss is a mean over, once the gradients are complete.
    """

    def __init__(self) -> None:
        self.weight: Number = 0
        self.start_step()

    def start_step(self) -> None:
        self.measured: list[Term] = []
        self._also_checked: list[tuple[str, Number]] = []

    def reweigh(self, names: Collection[str], factor: Number) -> None:
        """Multiply the weights of the means with these names that the step has measured so far."""
        self.measured = [
            (name, value, weight * factor if name in names and not is_sum else weight, is_sum)
            for name, value, weight, is_sum in self.measured
        ]

    def also_check(self, name: str, value: Number) -> None:
        what = f"The value of state.check_finite({name!r})"
        self._also_checked.append((name, scalar(value, what)))

    def also_check_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Check the largest magnitude among this process's gradients. It is NaN if any is."""
        gradients = [local(p.grad) for p in parameters if p.grad is not None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
        if filled := [grad for grad in dense if grad.numel()]:
            self.also_check("largest gradient", torch.nn.utils.get_total_norm(filled, math.inf))

    def read(self, others: Sequence[Tensor] = ()) -> list[float]:
        """Bring the step's numbers to the host together with `others`, in one wait for a device."""
        everything = read_numbers((self.measured, self._also_checked, others))
        self.measured, self._also_checked, numbers = everything
        return list(map(float, numbers))

    def first_problem(self) -> str | None:
        """The start of a sentence about a number that is not finite, or None if all are."""
        if self._also_checked:
            self.read()
        for name, value, weight, _ in self.measured:
            if isinstance(value, Tensor) or isinstance(weight, Tensor):
                self.read()
                return self.first_problem()
            if name == "loss" and not math.isfinite(value) and weight:
                return f"The loss is {float(value)}"
        for name, value in self._also_checked:
            if not math.isfinite(value):
                return f"The loss is finite, but the {name} is {value}"
        return None
