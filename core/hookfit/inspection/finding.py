"""Finding objects of some kind inside a loader or a model, such as its generators."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from hookfit.inspection.walk import DEEPEST, Walk
from hookfit.tensors.rng import Generators
from hookfit.values.attributes import is_a

T = TypeVar("T")


def find_inside(
    root: object,
    kind: type[T] | tuple[type[T], ...],
    *,
    skip: Iterable[object] = (),
    depth: int = DEEPEST,
) -> dict[str, T]:
    """Every instance of `kind` that `root` is or holds, by attribute path such as `.sampler.rng`.

    It follows attributes and containers, `depth` levels deep. It runs no property, and leaves out
    what is inside another instance or inside the objects in `skip`.

    Example:
        loaders = find_inside(data, DataLoader).values()
    """
    return {
        place.path: place.value
        for place in Walk({"": root}, data=[root], skip=skip, code=False).places
        if is_a(place.value, kind) and place.depth <= depth
        if not any(is_a(outer.value, kind) for outer in place.lineage()[1:])
    }


def find_generators(
    root: object, *, skip: Iterable[object] = (), depth: int = DEEPEST
) -> dict[str, Any]:
    """The generators of torch, Python and NumPy that `root` holds or its code names, by path.

    The global generators are left out.

    Example:
        generators = find_generators(loader.sampler, skip=[loader.dataset])
    """
    found = Walk({"": root}, data=[root], skip=skip).generators()
    return {path: generator for path, generator in found.items() if path.count(".") <= depth}


def preserve_rng(
    device: torch.device | str = "cpu", data: object = None
) -> AbstractContextManager[None]:
    """A context in which random draws leave no trace on what follows.

    It covers torch, `device`, Python, NumPy, and the generators that `data` holds.

    Example:
        with preserve_rng(state.device):
            sample = state.model.generate(prompt, do_sample=True)
    """
    return Generators(find_generators(data), devices=[torch.device(device)]).kept()


def remember_rng(device: torch.device | str = "cpu", data: object = None) -> Callable[[], None]:
    """A function that sets the generators of `preserve_rng` to the states that they have now.

    Example:
        rewind = remember_rng(state.device)
        first = model(x)
        rewind()
        second = model(x)  # With the same dropout masks.
    """
    generators = Generators(find_generators(data), devices=[torch.device(device)])
    return functools.partial(generators.restore, generators.capture())
