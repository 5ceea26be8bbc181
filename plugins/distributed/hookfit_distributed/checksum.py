"""Telling whether processes hold the same values, without sending them."""

import ctypes
import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DEPTH = 8


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors, arrays, numbers and text inside containers and objects, in a fixed order."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_meta or value.is_nested):
            yield value
        return
    if getattr(value, "dtype", None) == "O":  # The bytes of an object array are addresses.
        value = value.tolist()
    elif isinstance(value, (str, bytes, int, float, range)) or hasattr(value, "tobytes"):
        yield value
        return
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not isinstance(value, (list, tuple)):
        value = list(getattr(value, "__dict__", {}).values())
    for item in value if depth else ():
        yield from leaves(item, depth - 1)


def as_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor):
        dense = leaf.detach().cpu().contiguous()
        return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    if isinstance(leaf, (str, bytes, int, float, range)):
        return repr(leaf).encode()
    return leaf.tobytes()  # type: ignore[no-any-return]


def checksum(value: object) -> int:
    """A CRC of the leaves of `value`, whatever their device."""
    total = 0
    for leaf in leaves(value):
        total = zlib.crc32(as_bytes(leaf), total)
    return total


def spread(rows: Any, count: int) -> Any:
    """At least `count` of `rows`, evenly spaced. All of them if there are fewer."""
    return rows[:: max(len(rows) // count, 1)]
