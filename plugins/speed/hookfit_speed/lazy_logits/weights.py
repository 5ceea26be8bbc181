"""A head's weights as they were when it was called, though its logits are computed later."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from hookfit import UsageError
from hookfit.toolkit import count_edits

_SAMPLED_ROWS = 64


@dataclass
class Work:
    """What all the heads of a run share: the options, and a count of their multiply-adds.

    Attributes:
        notes_best: Whether a loss should note each row's best class, for `accuracy`.
        plain: How many the heads would have taken, forward and backward, if they were not lazy.
        done: How many they have taken.
    """

    chunk_rows: int
    may_wait: bool
    notes_best: bool = False
    plain: int = 0
    done: int = 0


class Weights:
    """The weight and bias of one or more calls of a head.

    A copy of the weight is large, so it is put off while autograd itself needs the weight to stay
    as it is: until the backward pass. By then, the logits are usually gone.

    Attributes:
        weight: The tensor that gets the gradient. Likewise `bias`.
        dtype: The dtype of the product, which autocast may have lowered.
        tensors: The lazy tensors that are still alive, by id.
        has_graph: Whether a backward pass has yet to come through here.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, work: Work) -> None:
        self.weight, self.bias, self.dtype, self.work = weight, bias, dtype, work
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.has_graph = True
        self.bias_values = None if bias is None else bias.detach().to(dtype, copy=True)
        self._identity = _identity(weight, bias, dtype)
        self._values = weight.detach().to(dtype)
        self._is_copy, self._is_released = weight.dtype != dtype, False
        self._edits, self._sample = count_edits(self._values), _sample(self._values).clone()

    def values(self) -> Tensor:
        """The weight, without a graph."""
        if self._is_released:
            return self.weight.detach().to(self.dtype)
        is_edited = count_edits(self._values) != self._edits
        # torch does not count a write through `.data`. A look at the values would wait on a GPU.
        if is_edited or (self._sample.is_cpu and not _same(self._sample, _sample(self._values))):
            raise UsageError(
                "The weight of the output head was changed in place between its call and the "
                "backward pass, so LazyLogits cannot compute that call's logits any more. Change "
                "it before the call or after the backward pass, or leave LazyLogits out."
            )
        return self._values

    def protect(self) -> None:
        """The weight may change from now on, so copy it if any logits may still need it."""
        self.has_graph = False
        if self.tensors:
            self.copy()

    def copy(self) -> None:
        if not self._is_copy:
            self._values, self._is_copy = self.values().clone(), True
            self._edits = count_edits(self._values)

    def release(self) -> None:
        """No lazy logits are left. A graph that the caller keeps must not hold on to the copy."""
        self._values = self._sample = self._values.new_empty(0)
        self._is_released = True

    def serves(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, trust: bool) -> bool:
        """Whether a further call may share these weights.

        Args:
            trust: Whether an unchanged count of edits is proof of unchanged values.
        """
        if _identity(weight, bias, dtype) != self._identity:
            return False
        if trust and self.has_graph:
            return True
        if not (weight.is_cpu and self._is_copy):
            return False
        pairs = [(weight, self._values), (bias, self.bias_values)]
        return all(
            torch.equal(now.detach().to(dtype), then)
            for now, then in pairs
            if now is not None and then is not None
        )

    def count(self, rows: int) -> None:
        """Note one product of so many rows with the weight."""
        self.work.done += rows * self.weight.numel()


def _identity(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> list[object]:
    tensors = [weight] if bias is None else [weight, bias]
    return [dtype, *((id(t), t.data_ptr(), count_edits(t), t.requires_grad) for t in tensors)]


def _sample(weight: Tensor) -> Tensor:
    return weight[:: max(len(weight) // _SAMPLED_ROWS, 1)]


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
