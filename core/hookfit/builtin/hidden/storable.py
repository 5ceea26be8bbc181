"""Turning a program's value into tensors and plain values for a snapshot, and back."""

import builtins
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from hookfit.toolkit import Change, as_tensor, hide_secrets, is_a, leaves, write_contents

# In the place of a credential, or of an object in a list: the resumed run keeps what it has there.
KEEP = "<hidden>"
_TAG = "hookfit:"  # Begins a tuple that stands for a value of another type.
_DEEPEST = 24
_MOST_ITEMS = 100_000  # Of a collection that holds more than numbers.
_NUMBERS = {bool, int, float, complex, type(None)}
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (set, frozenset, deque, torch.Size, OrderedDict, Counter)
}


class Unstorable(Exception):
    """A snapshot cannot hold this value."""


def to_stored(value: Any, name: str = "", depth: int = 0) -> Any:
    """`value` in new containers. Its tensors are not copied. `name` is what it stands under."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind is str or kind is int:
        return value if hide_secrets(value, name) == value else KEEP
    if kind is bytes:
        return KEEP if to_stored(value.decode("latin-1"), name) is KEEP else value
    if kind in _NUMBERS or kind in (torch.dtype, torch.device):
        return value
    if kind is Tensor and as_tensor(value) is not None:
        return value.detach()
    if numpy and (kind is numpy.ndarray or is_a(value, numpy.generic)):
        if value.dtype.kind not in "biufc":
            raise Unstorable
        return f"{_TAG}numpy", torch.from_numpy(numpy.array(value)), kind is numpy.ndarray
    is_mapping = kind in (dict, OrderedDict, Counter, defaultdict)
    if depth > _DEEPEST or not (is_mapping or kind in (list, tuple, *_COLLECTIONS.values())):
        raise Unstorable
    if is_mapping:
        return _mapping_to_stored(value, name, depth)
    if _NUMBERS.issuperset(map(type, value)):
        items = list(value)
    elif len(value) <= _MOST_ITEMS:
        items = [to_stored(item, name, depth + 1) for item in value]
    else:
        raise Unstorable
    if kind in (list, tuple):
        return kind(items)
    return f"{_TAG}{kind.__name__}", items, value.maxlen if kind is deque else None


def _mapping_to_stored(value: Any, name: str, depth: int) -> Any:
    factory = value.default_factory if type(value) is defaultdict else None
    if len(value) > _MOST_ITEMS or factory not in (None, int, float, list, dict, set):
        raise Unstorable
    inside_secret = hide_secrets("text", name) == KEEP
    items = {
        stored_key(key): to_stored(item, name if inside_secret else str(key), depth + 1)
        for key, item in value.items()
    }
    if type(value) is dict:
        return items
    return f"{_TAG}{type(value).__name__}", items, factory and factory.__name__


def stored_key(key: Any) -> Any:
    """A key is stored only if it is plain, and no credential."""
    is_plain = type(key) in (str, int, float, bool, type(None))
    if type(key) is tuple:
        return tuple(map(stored_key, key))
    if not is_plain or to_stored(key) is KEEP:
        raise Unstorable
    return key


def from_stored(stored: Any, live: Any) -> Any:
    """The value again. Where it has `KEEP`, it gets what `live` has at that place, if anything."""
    kind = type(stored)
    if kind is tuple and len(stored) == 3 and type(stored[0]) is str and stored[0].startswith(_TAG):
        tag, inner, option = stored
        name = tag.removeprefix(_TAG)
        if name == "numpy":
            array = inner.cpu().numpy().copy()
            return array if option else array[()]
        items = from_stored(inner, live)
        if name == "defaultdict":
            return defaultdict(option and getattr(builtins, option), items)
        return deque(items, option) if name == "deque" else _COLLECTIONS[name](items)
    if kind is dict:
        had = live if is_a(live, dict) else {}
        found = {
            key: from_stored(item, had.get(key, Change.MISSING)) for key, item in stored.items()
        }
        return {key: item for key, item in found.items() if item is not Change.MISSING}
    if kind in (list, tuple) and not _NUMBERS.issuperset(map(type, stored)):
        had = dict(enumerate(live)) if is_a(live, (list, tuple, deque)) else {}
        return kind(from_stored(item, had.get(index)) for index, item in enumerate(stored))
    if kind is Tensor and is_a(live, Tensor):
        return stored.to(live.device)
    return live if kind is str and stored == KEEP else stored


def write_into(live: Any, value: Any) -> None:
    """Change `live` itself, which a hook or an optimizer may hold too."""
    if is_a(live, dict):
        inner = {key: _kept_or_new(live.get(key), item) for key, item in value.items()}
        live.clear()
        live.update(inner)
    elif type(live) is list and len(live) == len(value):
        live[:] = map(_kept_or_new, live, value)
    else:
        write_contents(live, value)


def _kept_or_new(live: Any, value: Any) -> Any:
    """Inner tensors may have been replaced or may be one another, so only trained ones stay."""
    can_stay = type(live) in (list, dict) or (type(live) is Tensor and live.requires_grad)
    if live is value or not can_stay or type(live) is not type(value):
        return value
    write_into(live, value)
    return live


def size_of(stored: Any) -> int:
    """Roughly, in bytes."""
    return sum(leaf.nbytes if type(leaf) is Tensor else 8 for leaf in leaves(stored))
