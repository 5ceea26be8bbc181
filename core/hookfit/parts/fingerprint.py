"""Telling whether a replayed batch is the one that was trained on."""

import ctypes
import zlib
from typing import Any

import torch
from torch import Tensor

from hookfit.parts.trees import leaves


def fingerprint(batch: Any) -> list[list[int]]:
    """A checksum of each tensor, with its count of in-place edits, and one of all the rest."""
    marks, rest = [], 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            if leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_nested):
                dense = leaf.detach().cpu().contiguous()
                raw = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
                marks.append([zlib.crc32(raw), 0 if leaf.is_inference() else leaf._version])
        elif isinstance(leaf, (str, bytes, int, float)):
            rest = zlib.crc32(repr(leaf).encode(), rest)
        elif hasattr(leaf, "tobytes"):
            rest = zlib.crc32(leaf.tobytes(), rest)
    return [*marks, [rest, 0]]


def same_batch(batch: Any, saved: list[list[int]]) -> bool:
    """Compare with a saved fingerprint, apart from tensors that training edited in place."""
    marks = fingerprint(batch)
    return len(marks) == len(saved) and all(
        checksum == saved_checksum or edits != saved_edits
        for (checksum, edits), (saved_checksum, saved_edits) in zip(marks, saved, strict=True)
    )
