"""Reading and changing batches of any layout."""

import copy
import ctypes
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hookfit import Batch
from hookfit.toolkit import map_children

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def leaves(value: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """Everything inside `value` that is not a container, with a name such as `batch['x']`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def tensors(value: object) -> dict[str, Tensor]:
    """The dense tensors inside `value`, by name."""
    return {
        name: each
        for name, each in leaves(value)
        if isinstance(each, Tensor) and each.layout == torch.strided and not each.is_nested
    }


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` in new containers of the same types, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    changed = map_children(value, lambda item: map_tensors(item, change))
    # A batch object of its own kind is copied whole, because a pass may edit it.
    return copy.deepcopy(value) if changed is value and hasattr(value, "to") else changed


def copied(batch: Batch) -> Batch:
    return map_tensors(batch, lambda each: each.detach().clone().requires_grad_(each.requires_grad))


def count_rows(batch: Batch) -> int:
    """The first dimension that all of a batch's tensors have, or 0 if they differ in it."""
    sizes = Counter(len(each) for each in tensors(batch).values() if each.ndim)
    return next(iter(sizes)) if len(sizes) == 1 else 0


def take_rows(batch: Batch, rows: list[int]) -> Batch:
    return map_tensors(batch, lambda each: each[rows] if each.ndim else each)


def target_of(batch: Batch) -> Tensor | None:
    found = None
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    elif isinstance(batch, (list, tuple)) and len(batch) == 2:
        found = batch[1]
    return found if isinstance(found, Tensor) else None


def sample_hashes(batch: Batch) -> list[int]:
    """A hash of each sample. It leaves out single numbers, such as an index, and padding of 0."""
    rows = count_rows(batch)
    found = [each for each in tensors(batch).values() if each.ndim and each.numel()]
    has_others = any(isinstance(each, str) for _, each in leaves(batch))
    wide = [each for each in found if each.numel() > rows]
    if not rows or (has_others and not wide):
        return []
    columns = []
    for tensor in wide or found:
        dense = tensor.detach().cpu()
        if dense.dtype == torch.int64:
            dense = dense.masked_fill(dense == -100, 0)
        dense = dense.contiguous()
        raw, size = ctypes.string_at(dense.data_ptr(), dense.nbytes), dense.nbytes // rows
        columns.append([raw[n * size : (n + 1) * size].rstrip(b"\0") for n in range(rows)])
    return [hash(each) for each in zip(*columns, strict=True)]
