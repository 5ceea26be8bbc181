"""Correcting the weights of a step's batches, as each forward pass shows what its loss counts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hookfit.tensors.weights import local
from hookfit.values.types import Number


class Tally:
    """Divides the guessed weight of the batches so far among them by their true counts.

    Two batches of 4 samples are guessed to weigh 4 each. If their masks turn out to hold 30 and 10
    tokens, they should weigh 6 and 2. The first has had its backward pass by then, so its gradients
    are multiplied by 1.5. Where the counts follow the guess, nothing changes, not even by rounding.

    Attributes:
        earlier: What the latest batch has multiplied the weights of those before it by.
        scale: The product of all those factors.
        counted: The total of the counts. It is NaN once a batch had none, and then guesses serve.
    """

    def __init__(self) -> None:
        self.earlier: Number = 1
        self.scale: Number = 1
        self.counted: Number = 0
        self._guessed: Number = 0

    def add(self, guess: Number, count: Number, totals: Sequence[Number]) -> Number:
        """Add a batch. Return its weight over `scale`, which later batches do not change.

        Args:
            totals: `guess` and `count`, summed over the batches that all processes are at.
        """
        guessed_before, counted_before = self._guessed, self.counted
        self._guessed, self.counted = guessed_before + totals[0], counted_before + totals[1]
        self.earlier = _ratio(counted_before * self._guessed, self.counted * guessed_before, 1)
        self.scale = self.scale * self.earlier
        return _ratio(count * self._guessed, self.counted, guess * (count != 0)) / self.scale

    @torch.no_grad()
    def correct_gradients(self, parameters: Callable[[], list[Tensor]]) -> None:
        """Multiply the gradients of the earlier batches by `earlier`."""
        factor = self.earlier
        if not isinstance(factor, Tensor) and factor == 1:
            return
        for parameter in parameters():
            if (gradient := local(parameter.grad)) is not None:
                gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)


def _ratio(top: Number, bottom: Number, otherwise: Number) -> Number:
    """`top / bottom` unless one is 0 or NaN. A device chooses, so the host does not wait."""
    is_defined = top * bottom > 0
    if isinstance(is_defined, Tensor):
        return torch.where(is_defined, top / bottom, otherwise)
    return top / bottom if is_defined else otherwise
