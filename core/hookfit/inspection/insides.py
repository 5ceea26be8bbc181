"""Finding the objects inside a loader, a model or a plugin."""

from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from hookfit.hooks.dispatch import Hooks
from hookfit.inspection.loaders import kept_iterator_name
from hookfit.values.state import State

T = TypeVar("T")

OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # The attributes that torch itself sets.
# These hold nothing of the program. Behind a State and its Hooks lies the whole run.
_NOT_ENTERED = (torch.Tensor, type, ModuleType, FunctionType, State, Hooks)
_LONGEST_LIST = 64  # A longer list holds data, and not transforms or loaders.


def find_inside(
    root: object,
    kind: type[T] | tuple[type[T], ...],
    *,
    skip: Iterable[object] = (),
    depth: int = 6,
) -> dict[str, T]:
    """Every instance of `kind` that `root` is or holds, by attribute path such as `.sampler.rng`.

    It follows any attribute, and lists, tuples and dicts of up to 64 items, `depth` levels deep.
    It runs no property, and does not look inside what it finds or inside the objects in `skip`.

    Example:
        loaders = find_inside(data, DataLoader).values()
    """
    found = _search(root, kind, (), depth, {id(skipped): skipped for skipped in skip})
    return {"".join(f".{name}" for name in path): value for path, value in found}


def is_a(value: object, kind: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """`isinstance` that runs none of the object's code. A proxy's `__class__` may load or raise.

    Example:
        modules = [value for value in vars(plugin).values() if is_a(value, nn.Module)]
    """
    return issubclass(type(value), kind)


def own_attributes(value: object) -> dict[str, Any] | None:
    """The object's `__dict__`, if it has one. Its `__getattr__` is not asked.

    Example:
        names = list(own_attributes(dataset) or ())
    """
    if not type(value).__dictoffset__:
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if is_a(found, dict) else None


def _search(
    value: object, kind: Any, path: tuple[object, ...], depth: int, seen: dict[int, object]
) -> Iterator[tuple[tuple[object, ...], Any]]:
    if id(value) in seen or is_a(value, _NOT_ENTERED):
        return
    seen[id(value)] = value
    if is_a(value, kind):
        yield path, value
    elif depth:
        children: Iterable[tuple[object, object]] = (own_attributes(value) or {}).items()
        if is_a(value, dict) and dict.__len__(value) <= _LONGEST_LIST:
            children = dict.items(value)
        elif is_a(value, list) and list.__len__(value) <= _LONGEST_LIST:
            children = enumerate(list.copy(value))
        elif is_a(value, tuple) and tuple.__len__(value) <= _LONGEST_LIST:
            children = enumerate(tuple.__iter__(value))
        # A DataLoader's iterator belongs to one epoch.
        iterator = kept_iterator_name(value) if is_a(value, DataLoader) else "_iterator"
        for name, child in list(children):
            if not (type(name) is str and name == iterator):
                yield from _search(child, kind, (*path, name), depth - 1, seen)
