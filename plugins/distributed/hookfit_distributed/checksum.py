"""Telling whether processes hold the same values, without sending them."""

import ctypes
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_DEPTH = 8


def checksum(value: Any, total: int = 0, depth: int = _DEPTH) -> int:
    """A CRC of the tensors, arrays, numbers and text in `value`, whatever their device."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_nested or not value.numel():
            return total
        dense = value.detach().cpu().contiguous()
        return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()), total)
    if isinstance(value, (str, bytes, int, float, range)):
        return zlib.crc32(repr(value).encode(), total)
    if getattr(value, "dtype", None) == "O":  # The bytes of an object array are addresses.
        value = value.tolist()
    elif hasattr(value, "tobytes"):
        return zlib.crc32(value.tobytes(), total)
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not isinstance(value, (list, tuple)):
        value = list(getattr(value, "__dict__", {}).values())
    for item in value if depth else ():
        total = checksum(item, total, depth - 1)
    return total
