"""Telling whether a replayed batch is the one that was trained on."""

import ctypes
import zlib

import torch
from torch import Tensor

from hookfit.tensors.trees import leaves
from hookfit.values.types import Batch

Marks = list[list[int]]


def fingerprint(batch: Batch, depth: int = 2) -> Marks:
    """A checksum of each tensor, with its count of in-place edits, and one of all the rest.

    `depth` is how far to follow the attributes of objects that are not containers.
    """
    marks, rest = [], 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            if _has_plain_memory(leaf):
                dense = leaf.detach().cpu().contiguous()
                raw = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
                marks.append([zlib.crc32(raw), 0 if leaf.is_inference() else leaf._version])
        elif isinstance(leaf, (str, bytes, int, float)):
            rest = zlib.crc32(repr(leaf).encode(), rest)
        elif getattr(getattr(leaf, "dtype", None), "hasobject", False):  # An array of objects.
            marks += fingerprint(leaf.tolist(), depth)
        elif hasattr(type(leaf), "tobytes"):
            rest = zlib.crc32(leaf.tobytes(), rest)
        elif depth and not callable(leaf) and hasattr(leaf, "__dict__"):
            marks += fingerprint(vars(leaf), depth - 1)[:-1]
    return [*marks, [rest, 0]]


def _has_plain_memory(tensor: Tensor) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    special = wraps or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def same_batch(batch: Batch, saved: Marks, forgive_edits: bool = False) -> bool:
    """Compare with a saved fingerprint. `forgive_edits` ignores tensors edited in place since."""
    marks = fingerprint(batch)
    return len(marks) == len(saved) and all(
        checksum == saved_checksum or (forgive_edits and edits != saved_edits)
        for (checksum, edits), (saved_checksum, saved_edits) in zip(marks, saved, strict=True)
    )
