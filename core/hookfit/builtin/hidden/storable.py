"""Turning a program's value into tensors and plain values for a snapshot, and back."""

import builtins
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookfit import Record
from hookfit.toolkit import Change, as_tensor, is_a, leaves, secret_filter, write_contents

# In the place of a credential, or of an object in a list: the resumed run keeps what it has there.
KEEP = "<hidden>"
_TAG = "hookfit:"  # Begins a tuple that stands for a value of another type.
_DEEPEST = 24
_MOST_ITEMS = 100_000  # Of a collection that holds more than numbers.
_NUMBERS = {bool, int, float, complex, type(None)}
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (set, frozenset, deque, torch.Size, OrderedDict, Counter, Record)
}


class Unstorable(Exception):
    """A snapshot cannot hold this value."""


class Storer:
    """Makes stored values for one save."""

    @cached_property
    def _hide(self) -> Callable[[Any, str], Any]:
        return secret_filter()

    def name_for(self, keys: Iterable[object]) -> str:
        """The name that a value stands under: the outermost that marks a secret, or the last."""
        names = [key for key in keys if type(key) is str]
        secret = (name for name in names[:-1] if self._hide("text", name) == KEEP)
        return next(secret, names[-1] if names else "")

    def stored(self, value: Any, name: str = "", depth: int = 0) -> Any:
        """`value` in new containers. Its tensors are not copied."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is str or kind is int:
            return value if self._hide(value, name) == value else KEEP
        if kind is bytes:
            return KEEP if self.stored(value.decode("latin-1"), name) is KEEP else value
        if kind in _NUMBERS or kind in (torch.dtype, torch.device):
            return value
        if kind is Tensor and as_tensor(value) is not None:
            return value.detach()
        if is_a(value, Path):
            return f"{_TAG}Path", str(value), None
        if numpy and (kind is numpy.ndarray or is_a(value, numpy.generic)):
            if value.dtype.kind not in "biufc":
                raise Unstorable
            return f"{_TAG}numpy", torch.from_numpy(numpy.array(value)), kind is numpy.ndarray
        if depth > _DEEPEST or kind not in (dict, defaultdict, list, tuple, *_COLLECTIONS.values()):
            raise Unstorable
        if is_a(value, dict):
            return self._mapping(value, name, depth)
        if _NUMBERS.issuperset(map(type, value)):
            items = list(value)
        elif len(value) <= _MOST_ITEMS:
            is_pair = len(value) == 2 and kind in (list, tuple)  # Such as a header and its value.
            names = [name, self.name_for([name, *value[:1]])] if is_pair else [name] * len(value)
            items = [self.stored(item, n, depth + 1) for item, n in zip(value, names, strict=True)]
        else:
            raise Unstorable
        if kind in (list, tuple):
            return kind(items)
        return f"{_TAG}{kind.__name__}", items, value.maxlen if kind is deque else None

    def _mapping(self, value: Any, name: str, depth: int) -> Any:
        factory = value.default_factory if type(value) is defaultdict else None
        if len(value) > _MOST_ITEMS or factory not in (None, int, float, list, dict, set):
            raise Unstorable
        items = {
            self.key(key): self.stored(item, self.name_for([name, key]), depth + 1)
            for key, item in value.items()
        }
        if type(value) is dict:
            return items
        return f"{_TAG}{type(value).__name__}", items, factory and factory.__name__

    def key(self, key: Any) -> Any:
        """A key is stored only if it is plain, and no credential."""
        if type(key) in (tuple, torch.Size):
            return type(key)(map(self.key, key))
        is_plain = type(key) in (str, torch.dtype, torch.device, *_NUMBERS)
        if not is_plain or self.stored(key) is KEEP:
            raise Unstorable
        return key


def from_stored(stored: Any, live: Any) -> Any:
    """The value again. Where it has `KEEP`, it gets what `live` has at that place, if anything."""
    kind = type(stored)
    if kind is tuple and len(stored) == 3 and type(stored[0]) is str and stored[0].startswith(_TAG):
        tag, inner, option = stored
        name = tag.removeprefix(_TAG)
        if name == "Path":
            return Path(inner)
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
