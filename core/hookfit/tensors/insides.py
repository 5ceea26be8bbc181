"""Finding the objects inside a loader, a model or a plugin."""

import random
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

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
    return dict(_search(root, kind, "", depth, {id(each): each for each in skip}))


def _search(
    value: object, kind: Any, path: str, depth: int, seen: dict[int, object]
) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, (torch.Tensor, type, ModuleType, FunctionType)):
        return
    seen[id(value)] = value
    if isinstance(value, kind):
        yield path, value
    elif depth:
        children: Iterable[tuple[object, object]] = getattr(value, "__dict__", {}).items()
        if isinstance(value, (list, tuple, dict)) and len(value) <= _LONGEST_LIST:
            children = value.items() if isinstance(value, dict) else enumerate(value)
        for name, child in list(children):
            if name != "_iterator":  # A DataLoader's iterator belongs to one epoch.
                yield from _search(child, kind, f"{path}.{name}", depth - 1, seen)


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
