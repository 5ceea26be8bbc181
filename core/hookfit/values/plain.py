"""Turning any setting into a value that JSON can hold, that two runs can compare, and that is safe
to store."""

import dataclasses
import enum
import functools
import inspect
import math
import numbers
import os
import sys
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from hookfit.values.constructors import constructor_arguments, constructor_defaults
from hookfit.values.credentials import hide_secrets
from hookfit.values.types import Tree

_LONGEST_LIST = 64
_DEEPEST = 16  # A container that holds itself ends here.


def plain(value: object, name: str = "") -> Tree:
    """`value` as dicts, lists, strings, numbers and None, without credentials.

    Any other object becomes a short text that is the same in every process, such as
    `"CrossEntropyLoss(label_smoothing=0.1)"`.
    """
    return hide_secrets(_plain(value, 0), name)


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The values in nested dicts by their dotted paths. A list of plain values stays one value.

    Example:
        flatten({"groups": [{"lr": 0.1, "betas": [0.9, 0.99]}]})
        # {"groups.0.lr": 0.1, "groups.0.betas": [0.9, 0.99]}
    """
    if isinstance(tree, list) and any(isinstance(each, Mapping) for each in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping) or (prefix and not tree):
        return {prefix: tree}
    flat: dict[str, Any] = {}
    for key, child in tree.items():
        for path, value in flatten(child, f"{prefix}.{key}" if prefix else str(key)).items():
            while path in flat:  # As for {"a.b": 1, "a": {"b": 2}}, where neither may be lost.
                path += "'"
            flat[path] = value
    return flat


def _plain(value: Any, depth: int) -> Tree:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, os.PathLike)):
        return str(os.fspath(value))
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth >= _DEEPEST:
        return type(value).__name__
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__name__", type(value).__name__)
    if hasattr(type(value), "tolist") and hasattr(type(value), "shape"):
        return _array(value, depth)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(_plain(key, depth + 1)): _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, (Sequence, Set)) and not isinstance(value, (bytes, bytearray, range)):
        return _list(value, depth)
    return _text(value, depth)


def _array(value: Any, depth: int) -> Tree:
    """A tensor's or an array's values if they are few. Those of a parameter are no setting."""
    if torch.nn.parameter.is_lazy(value):
        return "Parameter"
    is_readable = not isinstance(value, torch.Tensor) or (
        type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    )
    if is_readable and math.prod(value.shape) <= _LONGEST_LIST:
        listed = value.tolist()
        return str(listed) if type(listed) is type(value) else _plain(listed, depth + 1)
    return f"{type(value).__name__} of shape {tuple(value.shape)}"


def _list(value: Sequence[object] | Set[object], depth: int) -> Tree:
    is_long = len(value) > _LONGEST_LIST
    if is_long and not all(isinstance(each, (str, int, float)) for each in value):
        return f"{len(value)} items"
    items = [_plain(each, depth + 1) for each in value]
    if isinstance(value, Set):
        items.sort(key=repr)
    return f"{len(items)} items, CRC {zlib.crc32(repr(items).encode()):08x}" if is_long else items


def _text(value: object, depth: int) -> str:
    """A call that would build the object, with the arguments that are not at their defaults."""
    kind = type(value)
    if isinstance(value, functools.partial):
        name, arguments = _plain(value.func, depth + 1), dict(value.keywords)
        shown = [repr(_plain(each, depth + 1)) for each in value.args]
    elif isinstance(value, (torch.dtype, torch.device, torch.memory_format)):
        return str(value).removeprefix("torch.")
    elif kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        # Dates, ranges and patterns print their value. What prints as <...> may hold an address.
        return kind.__name__ if "<" in str(value) else str(value)[:200]
    else:
        name, shown, defaults = kind.__name__, [], constructor_defaults(value)
        arguments = {
            key: each
            for key, each in constructor_arguments(value).items()
            # Only simple values: an object may hold a whole dataset, or a graph of other objects.
            if isinstance(each, (str, numbers.Real, tuple, torch.Tensor))
            and not isinstance(each, torch.nn.Parameter)
            and _plain(each, depth + 1) != _plain(defaults[key], depth + 1)
        }
    for key, each in arguments.items():
        shown.append(f"{key}={hide_secrets(_plain(each, depth + 1), key)!r}")
    return f"{name}({', '.join(shown)})" if shown else str(name)
