"""Taking several batches from a loader that refills one buffer with each of them."""

import copy
from collections.abc import Iterator

from torch import Tensor

from hookfit.tensors.trees import leaves, map_children
from hookfit.values.types import Batch, Tree


class Refills:
    """Copies each batch as it comes, until one window has shown that none overwrites another.

    Attributes:
        are_possible: Whether that is still in doubt, or has been seen.
    """

    def __init__(self) -> None:
        self.are_possible, self._are_seen = True, False
        self._originals: list[Batch] = []  # Held, so that no new batch gets the memory of one.

    def copying(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches if isinstance(batches, _Copying) else _Copying(self, batches)

    def keep(self, batch: Batch) -> Batch:
        if not self._are_seen:
            self._originals.append(batch)
        return _copied(batch)

    def end_window(self) -> None:
        originals, self._originals = self._originals, []
        if len(originals) > 1:
            addresses = list(map(_addresses, originals))
            self._are_seen = len(set().union(*addresses)) < sum(map(len, addresses))
            self.are_possible = self._are_seen


class _Copying(Iterator[Batch]):
    def __init__(self, refills: Refills, batches: Iterator[Batch]) -> None:
        self._refills, self._batches = refills, batches

    def __next__(self) -> Batch:
        batch = next(self._batches)
        return self._refills.keep(batch) if self._refills.are_possible else batch


def _copied(value: Tree) -> Tree:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if _is_array(value) else map_children(value, _copied)


def _addresses(batch: Batch) -> set[int]:
    """Where its tensors and arrays begin. A container that is refilled has the same ones twice."""
    found = set()
    for leaf in leaves(batch):
        if type(leaf) is Tensor and not (leaf.is_sparse or leaf.is_nested) and leaf.numel():
            found.add(leaf.data_ptr())
        elif _is_array(leaf):
            found.add(leaf.__array_interface__["data"][0])
    return found


def _is_array(value: Tree) -> bool:
    return hasattr(type(value), "__array_interface__") and bool(getattr(value, "ndim", 0))
