"""Turning any setting into a value that JSON can hold, that two runs can compare, and that is safe
to store."""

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

from hookfit.conventions.config import as_mapping
from hookfit.toolkit.constructors import constructor_arguments, constructor_defaults
from hookfit.values.credentials import hide_secrets, remember_secrets
from hookfit.values.types import Tree

_LONGEST_LIST, _LARGEST_MAPPING, _LARGEST_ARRAY = 64, 500, 2000
_SIMPLE = (str, numbers.Real, os.PathLike, enum.Enum)
_DEEPEST = 16  # A container that holds itself ends here.


def as_plain(value: object, name: str = "") -> Tree:
    """`value` as dicts, lists, strings, numbers and None, without credentials.

    Any other object becomes a short text that is the same in every process, such as
    `"CrossEntropyLoss(label_smoothing=0.1)"`.

    Args:
        name: The key that `value` was given under, which may mark it as a credential.

    Example:
        json.dumps(as_plain(state.config))
    """
    return _without_secrets(_plain(value, 0), name)


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The values in nested dicts by their dotted paths. A list of plain values stays one value.

    Example:
        flatten({"groups": [{"lr": 0.1, "betas": [0.9, 0.99]}]})
        # {"groups.0.lr": 0.1, "groups.0.betas": [0.9, 0.99]}
    """
    if isinstance(tree, list) and any(isinstance(item, Mapping) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping) or (prefix and not tree):
        return {prefix: tree}
    flat: dict[str, Any] = {}
    for key, child in tree.items():
        for path, value in flatten(child, f"{prefix}.{key}" if prefix else str(key)).items():
            _add(flat, path, value)
    return flat


def _without_secrets(plain: Tree, name: str) -> Tree:
    remember_secrets(plain, name)
    return hide_secrets(plain, name)


def _add(values: dict[str, Any], name: str, value: object) -> None:
    while name in values:  # As for the keys 1 and "1", or "a.b" and "b" in "a". None may be lost.
        name += "'"
    values[name] = value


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
    if isinstance(fields := as_mapping(value), Mapping):
        found: dict[str, Any] = {}
        for key, field in fields.items():
            _add(found, str(_plain(key, depth + 1)), _plain(field, depth + 1))
        is_table = depth > 0 and len(found) > _LARGEST_MAPPING  # Such as a vocabulary.
        return _with_checksum(f"{len(found)} items", found) if is_table else found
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
    size, text = math.prod(value.shape), f"{type(value).__name__} of shape {tuple(value.shape)}"
    if not is_readable or size > _LARGEST_ARRAY:
        return text
    listed = value.tolist()
    if size > _LONGEST_LIST:  # The text of an object in the array may hold its address.
        return text if "<" in repr(listed) else _with_checksum(text, listed)
    return str(listed) if type(listed) is type(value) else _plain(listed, depth + 1)


def _list(value: Sequence[object] | Set[object], depth: int) -> Tree:
    is_long = len(value) > _LONGEST_LIST
    if is_long and not all(isinstance(item, _SIMPLE) for item in value):
        return f"{len(value)} items"
    items = [_plain(item, depth + 1) for item in value]
    if isinstance(value, Set):
        items.sort(key=repr)
    return _with_checksum(f"{len(items)} items", items) if is_long else items


def _with_checksum(text: str, content: object) -> str:
    return f"{text}, CRC {zlib.crc32(repr(content).encode()):08x}"


def _text(value: object, depth: int) -> str:
    """A call that would build the object, with the arguments that are not at their defaults."""
    kind = type(value)
    if isinstance(value, functools.partial):
        name, arguments = _plain(value.func, depth + 1), dict(value.keywords)
        shown = [repr(_plain(argument, depth + 1)) for argument in value.args]
    elif isinstance(value, (torch.dtype, torch.device, torch.memory_format)):
        return str(value).removeprefix("torch.")
    elif kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        # Dates, ranges and patterns print their value. What prints as <...> may hold an address.
        return kind.__name__ if "<" in str(value) else hide_secrets(str(value))[:200]
    else:
        name, shown, defaults = kind.__name__, [], constructor_defaults(value)
        arguments = {
            key: argument
            for key, argument in constructor_arguments(value).items()
            if _is_simple(argument)
            and _plain(argument, depth + 1) != _plain(defaults[key], depth + 1)
        }
    for key, argument in arguments.items():
        shown.append(f"{key}={_without_secrets(_plain(argument, depth + 1), key)!r}")
    return f"{name}({', '.join(shown)})" if shown else str(name)


def _is_simple(value: object) -> bool:
    """Not a whole dataset or a graph of other objects, which an object's argument may be too."""
    if isinstance(value, list):
        return len(value) <= _LONGEST_LIST and all(isinstance(item, _SIMPLE) for item in value)
    is_parameter = isinstance(value, torch.nn.Parameter)
    return isinstance(value, (*_SIMPLE, tuple, torch.Tensor)) and not is_parameter
