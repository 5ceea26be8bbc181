"""Finding the objects inside a loader, a model or a plugin."""

import random
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeGuard, TypeVar

import torch

T = TypeVar("T")

_DATA_ATTRIBUTES = ("sampler", "batch_sampler", "dataset")
_LONGEST_LIST = 64  # A longer list holds data, and not transforms or loaders.


def data_parts(*data: object, also: Iterable[str] = ()) -> list[Any]:
    """The given data, followed by the samplers and datasets that it is built of, each once.

    It follows the attributes `sampler`, `batch_sampler`, `dataset` and `datasets`, and those
    named in `also`. These are the objects on which the engine calls `set_epoch`.

    Example:
        shuffles = any(isinstance(part, RandomSampler) for part in data_parts(loader))
    """
    attributes = (*_DATA_ATTRIBUTES, *also)
    found: dict[int, object] = {}
    pending = list(data)
    for part in pending:
        if part is not None and id(part) not in found:
            found[id(part)] = part
            pending += [getattr(part, name, None) for name in attributes]
            if isinstance(datasets := getattr(part, "datasets", None), (list, tuple)):
                pending += datasets
    return list(found.values())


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
    found = _search(root, kind, (), depth, {id(each): each for each in skip})
    return {"".join(f".{name}" for name in path): each for path, each in found}


def is_a(value: object, kind: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """`isinstance` that runs none of the object's code. A proxy's `__class__` may load or raise."""
    return issubclass(type(value), kind)


def own_attributes(value: object) -> dict[str, Any] | None:
    """The object's `__dict__`, if it has one. Its `__getattr__` is not asked."""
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
    if id(value) in seen or is_a(value, (torch.Tensor, type, ModuleType, FunctionType)):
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
        for name, child in list(children):
            # A DataLoader's iterator belongs to one epoch.
            if not (type(name) is str and name == "_iterator"):
                yield from _search(child, kind, (*path, name), depth - 1, seen)


def find_generators(root: object, *, skip: Iterable[object] = (), depth: int = 6) -> dict[str, Any]:
    """`find_inside` for the random number generators of torch, Python and NumPy.

    Example:
        generators = find_generators(loader.sampler, skip=[loader.dataset])
    """
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    found: dict[str, object] = find_inside(root, kinds, skip=skip, depth=depth)
    return {path: each for path, each in found.items() if not isinstance(each, random.SystemRandom)}
