"""Telling whether an attribute's value has changed, and whether a snapshot can hold it."""

import sys
import zlib
from collections import deque
from itertools import islice
from typing import Any

from torch import Tensor

from hookfit.builtin.fingerprint import fingerprint
from hookfit.toolkit import count_edits, is_a, is_dense

MOST_ITEMS = 256
_SCALARS = {bool, int, float, str, type(None)}
_DEEPEST = 4
_LARGEST_CHECKSUMMED = 2**20  # In bytes. A larger tensor is watched by its version counter.


def is_scalar(value: Any) -> bool:
    """Whether this is a number, a flag, text or None. NumPy's count too."""
    if type(value) in _SCALARS:
        return True
    return _is_numpy(value, "generic") and type(value.item()) in _SCALARS


def signature(value: Any, depth: int = 2) -> object:
    """A small value that differs once `value` has been changed or replaced."""
    if is_scalar(value):
        return value if value == value else "nan"
    if type(value) is Tensor and is_dense(value) and value.nbytes <= _LARGEST_CHECKSUMMED:
        return tuple(value.shape), fingerprint(value)[0][0]
    if type(value) is Tensor:
        return id(value), count_edits(value)
    if _is_numpy(value, "ndarray") and value.nbytes <= _LARGEST_CHECKSUMMED:
        return [zlib.crc32(value.tobytes())]
    kinds: tuple[Any, ...] = (list, tuple, deque, dict) if depth else ()
    for kind in kinds:
        if issubclass(type(value), kind):  # The methods of a subclass may load data or raise.
            items = islice(kind.values(value) if kind is dict else kind.__iter__(value), MOST_ITEMS)
            return kind.__len__(value), [signature(item, depth - 1) for item in list(items)]
    return "object", id(value)


def can_be_saved(value: Any, depth: int = _DEEPEST) -> bool:
    if type(value) not in (list, tuple, dict):
        return is_scalar(value) or (type(value) is Tensor and is_dense(value))
    if not depth or len(value) > MOST_ITEMS:
        return False
    if type(value) is dict:
        if not all(type(key) in _SCALARS for key in value):
            return False
        value = value.values()
    return all(can_be_saved(item, depth - 1) for item in value)


def as_saved(value: Any) -> Any:
    """A value that `can_be_saved`, in new containers and without graphs or NumPy's types."""
    if type(value) in (list, tuple):
        return type(value)(map(as_saved, value))
    if type(value) is dict:
        return {key: as_saved(item) for key, item in value.items()}
    if type(value) is Tensor:
        return value.detach()
    return value if type(value) in _SCALARS else value.item()


def _is_numpy(value: object, kind: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, getattr(numpy, kind))
