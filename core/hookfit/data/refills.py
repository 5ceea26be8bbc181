"""Taking several batches from a loader that refills one buffer with each of them."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass

import torch
from torch import Tensor

from hookfit.tensors.trees import leaves, map_children
from hookfit.values.attributes import own_attributes
from hookfit.values.types import Batch, Tree


class Refills:
    """Copies each batch as it comes, until one window has shown that none overwrites another.

    Attributes:
        are_possible: Whether that is still in doubt, or has been seen.
    """

    def __init__(self) -> None:
        self.are_possible, self._are_seen = True, False
        self._originals: list[Batch] = []

    def copying(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches if isinstance(batches, _Copying) else _Copying(self, batches)

    def keep(self, batch: Batch) -> Batch:
        if not self._are_seen:
            self._originals.append(batch)
        return copy_batch(batch)

    def end_window(self, batches: list[Batch]) -> None:
        """If none of these copies has been needed, give the list the batches themselves."""
        originals, self._originals = self._originals, []
        if self._are_seen:
            return
        self._are_seen = not all(map(_is_same, originals, batches))
        if not self._are_seen:
            batches[:] = originals
            self.are_possible = len(originals) < 2


class _Copying(Iterator[Batch]):
    def __init__(self, refills: Refills, batches: Iterator[Batch]) -> None:
        self._refills, self._batches = refills, batches

    def __next__(self) -> Batch:
        batch = next(self._batches)
        return self._refills.keep(batch) if self._refills.are_possible else batch


def copy_batch(value: Tree) -> Tree:
    """A copy of a batch's tensors and arrays, to keep while its loader makes the next batch.

    Example:
        ahead = [copy_batch(batch) for batch in islice(batches, 4)]
    """
    if type(value) is Tensor and not value.requires_grad:
        return value.clone()
    if _is_array(value):
        return value.copy()
    if _is_batch_object(value):
        new = copy.copy(value)
        vars(new).update(map_children(vars(value), _copied_if_plain))
        return new
    return map_children(value, copy_batch)


def _copied_if_plain(value: Tree) -> Tree:
    """An object inside a batch object may be the dataset, or the batch again."""
    return value if _is_batch_object(value) else copy_batch(value)


def _is_same(original: Tree, kept: Tree) -> bool:
    if original is kept:
        return True
    if type(kept) is Tensor:
        is_dense = kept.layout == torch.strided and not (kept.is_nested or kept.is_meta)
        is_alike = type(original) is Tensor and (not is_dense or original.shape == kept.shape)
        return is_alike and (not is_dense or bool(((original == kept) | (kept != kept)).all()))
    if _is_array(kept):
        return bool(original.tobytes() == kept.tobytes())
    if _is_batch_object(kept):
        original, kept = vars(original), vars(kept)
    then, now = list(leaves(kept)), list(leaves(original))
    is_leaf = len(then) == 1 and then[0] is kept
    return not is_leaf and len(then) == len(now) and all(map(_is_same, now, then))


def _is_array(value: Tree) -> bool:
    return hasattr(type(value), "__array_interface__") and bool(getattr(value, "ndim", 0))


def _is_batch_object(value: Tree) -> bool:
    is_other = isinstance(value, (Tensor, Mapping)) or callable(value) or is_dataclass(value)
    return not is_other and any(type(part) is Tensor for part in own_attributes(value).values())
