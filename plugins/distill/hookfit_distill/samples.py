"""Splitting a batch into samples for the cache: their digests, their bytes, and subsets."""

import copy
import ctypes
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hookfit import Batch, UsageError

DIGEST_BYTES = 32
_PLAIN = (str, bytes, int, float, type(None))


def digests(batch: Batch) -> tuple[str, list[bytes]]:
    """A digest of what the samples share (shapes, dtypes, options), and one of each sample."""
    found: list[tuple[str, Any]] = []
    _map_leaves(batch, lambda path, leaf: found.append((path, leaf)))
    sizes = [len(leaf) for _, leaf in found if isinstance(leaf, Tensor) and leaf.ndim]
    if not sizes:
        raise uncacheable("a batch holds no tensor to count its samples by")
    count, shared = sizes[0], hashlib.sha256()
    samples = [hashlib.sha256() for _ in range(count)]
    for path, leaf in found:
        per_sample = _is_per_sample(leaf, count)
        if isinstance(leaf, Tensor):
            shared.update(repr((path, per_sample, leaf.dtype, leaf.shape[per_sample:])).encode())
            parts = rows_as_bytes(leaf if per_sample else leaf.unsqueeze(0))
        else:
            shared.update(repr((path, per_sample)).encode())
            parts = [repr([each]).encode() for each in (leaf if per_sample else [leaf])]
        for digest, part in zip(samples if per_sample else [shared], parts, strict=True):
            digest.update(part)
    return shared.hexdigest(), [digest.digest() for digest in samples]


def select(batch: Batch, indices: list[int], count: int) -> Any:
    """The samples at `indices` of a batch that has `count`, in containers of the same types."""

    def pick(path: str, leaf: Any) -> Any:
        if not _is_per_sample(leaf, count):
            return leaf
        return leaf[indices] if isinstance(leaf, Tensor) else type(leaf)(leaf[i] for i in indices)

    return _map_leaves(batch, pick)


def as_bytes(tensor: Tensor) -> Tensor:
    """A uint8 view or copy, with one row for each index of the first dimension."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A lone element counts as contiguous at any stride, but a view as bytes needs stride 1.
    flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8).view(len(tensor), flat.nbytes // max(len(tensor), 1))


def rows_as_bytes(tensor: Tensor) -> list[bytes]:
    rows = as_bytes(tensor).cpu()
    start, size = rows.data_ptr(), rows.shape[1]
    # Torch has no fast way to bytes of its own, and NumPy may not be installed.
    return [ctypes.string_at(start + index * size, size) for index in range(len(rows))]


def from_bytes(rows: Sequence[bytes]) -> Tensor:
    """Rows of equal length as one uint8 tensor."""
    return torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).view(len(rows), -1)


def uncacheable(cause: str) -> UsageError:
    return UsageError(f"Distill cannot cache the teacher's answers: {cause}. Pass cache=False.")


def _is_per_sample(leaf: Any, count: int) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.shape[:1] == (count,)
    return isinstance(leaf, (list, tuple)) and len(leaf) == count


def _map_leaves(value: Any, change: Callable[[str, Any], Any], path: str = "batch") -> Any:
    """Apply `change(path, leaf)` to each tensor, plain value, and list of plain values."""

    def visit(key: Any, item: Any) -> Any:
        return _map_leaves(item, change, f"{path}[{key!r}]")

    if isinstance(value, _PLAIN) or (isinstance(value, Tensor) and _is_dense(value)):
        return change(path, value)
    if isinstance(value, (list, tuple)) and not isinstance(value, PackedSequence):
        if hasattr(value, "_fields"):
            return type(value)(*(visit(*pair) for pair in enumerate(value)))
        if all(isinstance(item, _PLAIN) for item in value):
            return change(path, value)
        return type(value)(visit(*pair) for pair in enumerate(value))
    if isinstance(value, Mapping):
        items = {key: visit(key, item) for key, item in value.items()}
        if not isinstance(value, dict):
            return type(value)(items)  # type: ignore[call-arg]
        new = copy.copy(value)
        new.update(items)
        return new
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, visit(field.name, getattr(value, field.name)))
        return instance
    raise uncacheable(f"{path}, a {type(value).__name__}, cannot be split into samples")


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
