"""Turning the `data` and `val` arguments into re-iterables of batches."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
)

from hookfit.data.iterables import empty_error, length
from hookfit.tensors.trees import leaves
from hookfit.values.errors import UsageError
from hookfit.values.types import Batch, Batches, NamedSets, Tree

CollateFunction = Callable[[list[Any]], Batch]

_HOLD_OUT_SEED = 0


class Batcher:
    """Wraps datasets and tensors in a DataLoader, and leaves data that is in batches as it is.

    Args:
        parameters: The model's. NumPy arrays of float64 are given their dtype.
        collate_fn: As for a DataLoader. With one, a list holds samples and not batches.
    """

    def __init__(
        self,
        batch_size: int | None,
        parameters: Iterable[Tensor],
        collate_fn: CollateFunction | None = None,
    ) -> None:
        self.batch_size, self._collate_fn = batch_size, collate_fn
        self.held_out: tuple[int, ...] | None = None  # The indices that `hold_out` chose.
        self._used = False
        floats = (p.dtype for p in parameters if p.is_floating_point())
        self._dtype = next(floats, torch.get_default_dtype())

    def batches(self, data: object, name: str, *, shuffle: bool = False) -> Batches:
        dataset = self._dataset(data, name)
        if dataset is None and shuffle and self.batch_size is not None and isinstance(data, list):
            raise UsageError(
                f"batch_size={self.batch_size} would be ignored: a list is taken to hold batches. "
                "If it holds samples, pass collate_fn= or wrap it in a DataLoader. Otherwise leave "
                "batch_size out."
            )
        if dataset is not None:
            self._used = True
            if length(dataset) == 0:
                raise empty_error(name)
            shuffle = shuffle and not isinstance(dataset, IterableDataset)
            return DataLoader(
                dataset, self.batch_size, shuffle=shuffle, collate_fn=self._collate_fn
            )
        if shuffle and _holds_loaders(data):
            raise UsageError(
                f"{name}= holds several loaders. Make one of them, with Cycled(loaders) or "
                "Sampled(loaders) from hookfit-recipes."
            )
        if isinstance(data, (str, bytes, Mapping)) or not isinstance(data, Iterable):
            raise UsageError(
                f"{name}= is a {type(data).__name__}. Pass a DataLoader or another iterable of "
                "batches, or a Dataset or a tuple of tensors together with batch_size=."
            )
        return data

    def named_sets(self, val: object, name: str) -> NamedSets:
        """Data by set name. A single set has the name None."""
        if not isinstance(val, Mapping):
            return {None: self.batches(val, name)}
        if not val or not all(isinstance(key, str) and key for key in val):
            raise UsageError(f"{name}= needs a name for each set, as in {{'clean': loader}}.")
        return {key: self.batches(data, f"{name}[{key!r}]") for key, data in val.items()}

    def hold_out(self, data: object, fraction: numbers.Real) -> tuple[Dataset[Tree], Dataset[Tree]]:
        """Split a dataset the same way in every process, without touching the global generator."""
        dataset = self._dataset(data, "data")
        total = None if dataset is None or isinstance(dataset, IterableDataset) else length(dataset)
        if dataset is None or total is None:
            raise UsageError(
                f"val={fraction} holds out part of a dataset, but data= is a "
                f"{type(data).__name__}. Pass a Dataset or tensors with batch_size=, or val=loader."
            )
        held = round(total * float(fraction)) if 0 < float(fraction) < 1 else 0
        if not 0 < held < total:
            raise UsageError(
                f"val={fraction} of {total} samples leaves one side empty. "
                "Pass a fraction between 0 and 1 that holds out at least one sample."
            )
        generator = torch.Generator().manual_seed(_HOLD_OUT_SEED)
        order = torch.randperm(total, generator=generator, device="cpu").tolist()
        self.held_out = tuple(sorted(order[:held]))
        return Subset(dataset, sorted(order[held:])), Subset(dataset, list(self.held_out))

    def check_used(self) -> None:
        if self.batch_size is not None and not self._used:
            raise UsageError(
                f"batch_size={self.batch_size} would be ignored: the data is already in batches. "
                "Leave it out, or pass a Dataset or a tuple of tensors. A list counts as batches."
            )

    def _dataset(self, data: Any, name: str) -> Dataset[Tree] | None:
        """`data` as a dataset of samples, or None if it holds batches."""
        if self._collate_fn is not None and isinstance(data, list):
            return cast(Dataset[Tree], data)
        sized = self.batch_size is not None
        columns = (data,) if _is_array(data) else data
        if sized and _is_nested(columns, may_be_batches=name != "data"):
            self._check_lengths(list(leaves(columns)), name)
            return cast(Dataset[Tree], self._stacked(columns))
        if isinstance(columns, (tuple, list) if sized else tuple) and columns:
            if not all(map(_is_array, columns)):
                return None
        elif isinstance(data, IterableDataset):
            return data if sized else None
        elif (
            isinstance(data, (list, tuple, str, bytes, Mapping))
            or not hasattr(data, "__getitem__")
            or (not sized and isinstance(data, Iterable) and not isinstance(data, Dataset))
        ):
            return None
        if not sized:
            raise UsageError(
                f"{name}= is a {type(data).__name__} of samples, not of batches. "
                "Pass batch_size=, or wrap it in a DataLoader."
            )
        if not isinstance(columns, (tuple, list)):
            return data  # type: ignore[no-any-return]
        self._check_lengths(columns, name)
        return TensorDataset(*map(self._tensor, columns))

    @staticmethod
    def _check_lengths(columns: Iterable[Sized], name: str) -> None:
        lengths = list(map(len, columns))
        if len(set(lengths)) > 1:
            raise UsageError(
                f"{name}= has tensors of lengths {lengths}. Give each one row for each sample."
            )

    def _stacked(self, columns: Tree) -> Tree:
        """A dataset whose samples are nested as the arrays are."""
        if isinstance(columns, Mapping):
            return StackDataset(**{key: self._stacked(column) for key, column in columns.items()})
        if isinstance(columns, (tuple, list)):
            return StackDataset(*map(self._stacked, columns))
        return self._tensor(columns)

    def _tensor(self, column: Any) -> Tensor:
        if isinstance(column, Tensor):
            return column
        array = column.__array__()
        usable = array.flags.writeable and min(array.strides) >= 0
        tensor = torch.from_numpy(array if usable else array.copy())
        # Layers do not take NumPy's default float64, and losses do not take int32 labels.
        wanted = {torch.float64: self._dtype, torch.int32: torch.int64}
        return tensor.to(wanted.get(tensor.dtype, tensor.dtype))


def _holds_loaders(data: object) -> bool:
    items = data.values() if isinstance(data, Mapping) else data if type(data) is list else ()
    return isinstance(next(iter(items), None), DataLoader)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and bool(getattr(value, "shape", None))


def _is_nested(data: object, may_be_batches: bool) -> bool:
    """Whether this is a tuple such as `((x1, x2), y)` or `({"ids": ids}, y)`."""
    if not isinstance(data, tuple) or not all(map(_is_array, leaves(data))):
        return False
    arrays = sum(map(_is_array, data))
    return arrays < len(data) and (arrays > 0 or not may_be_batches)
