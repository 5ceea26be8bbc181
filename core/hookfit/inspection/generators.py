"""Finding the random number generators inside data, models and functions."""

import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from hookfit.inspection.insides import OF_EVERY_MODULE, find_inside, is_a
from hookfit.inspection.variables import OuterVariables
from hookfit.tensors.rng import Generators
from hookfit.tensors.weights import plain_name

# Deeper than this in a model or a plugin lie generators that serve more than this run, such as a
# search's sampler.
_DEPTH = 3
_HOLD_NO_GENERATOR = {bool, int, float, str, type(None), torch.Tensor}


def generator_kinds() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def find_generators(root: object, *, skip: Iterable[object] = (), depth: int = 6) -> dict[str, Any]:
    """`find_inside` for the random number generators of torch, Python and NumPy.

    Example:
        generators = find_generators(loader.sampler, skip=[loader.dataset])
    """
    found: dict[str, object] = find_inside(root, generator_kinds(), skip=skip, depth=depth)
    # A SystemRandom has no state.
    return {path: rng for path, rng in found.items() if not isinstance(rng, random.SystemRandom)}


def data_generators(*data: object) -> dict[str, Any]:
    """The generators inside these loaders or datasets, each once, under names like `data0.rng`.

    Example:
        with Generators(data_generators(train_loader, val_loader)).kept():
            first_batch = next(iter(train_loader))
    """
    found: dict[str, object] = {}
    for index, root in enumerate(data):
        inside = find_generators(root, skip=[*data[:index], *found.values()])
        found |= {f"data{index}{path}": generator for path, generator in inside.items()}
    return found


def code_generators(owners: Mapping[str, object], skip: Iterable[object] = ()) -> dict[str, Any]:
    """The generators that models, plugins and functions hold or name, each once, by path.

    It leaves out the global generators, and does not look inside the objects in `skip`.

    Example:
        code_generators({"model": model})  # {"model.encoder.noise": <torch.Generator>}
    """
    skip = [*skip, *_global_generators()]
    found: dict[str, object] = {}
    seen = set(map(id, skip))
    for owner, root in owners.items():
        for path, value, depth in list(_places_to_search(root)):
            if id(value) in seen:
                continue
            for name, generator in find_generators(value, skip=skip, depth=depth).items():
                if id(generator) not in seen:
                    seen.add(id(generator))
                    found[plain_name(f"{owner}{path}{name}")] = generator
    return found


def _places_to_search(root: object) -> Iterator[tuple[str, object, int]]:
    """The path and value of each place in a module, function or object, and how deep to look."""
    if is_a(root, nn.Module):
        for name, module in root.named_modules():
            for key, value in vars(module).items():
                if key not in OF_EVERY_MODULE and type(value) not in _HOLD_NO_GENERATOR:
                    yield f".{name}.{key}" if name else f".{key}", value, _DEPTH - 1
    elif is_a(root, FunctionType):
        for name, value in OuterVariables(root).items():
            yield f".{name}", value, 0
    elif is_a(root, MethodType):
        yield from _places_to_search(root.__self__)
    elif is_a(root, functools.partial):
        yield "", [*root.args, *root.keywords.values()], 1
        yield from _places_to_search(root.func)
    else:
        yield "", root, _DEPTH


def _global_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    functions = [random.random, *([numpy.random] if numpy else [])]
    return [torch.default_generator, *(getattr(draw, "__self__", None) for draw in functions)]


def preserve_rng(
    device: torch.device | str = "cpu", data: object = None
) -> AbstractContextManager[None]:
    """A context in which random draws leave no trace on what follows.

    It covers torch, `device`, Python, NumPy, and the generators that `data` holds.

    Example:
        with preserve_rng(state.device):
            sample = state.model.generate(prompt, do_sample=True)
    """
    return Generators(data_generators(data), devices=[torch.device(device)]).kept()


def remember_rng(device: torch.device | str = "cpu", data: object = None) -> Callable[[], None]:
    """A function that sets the generators of `preserve_rng` to the states that they have now.

    Example:
        rewind = remember_rng(state.device)
        first = model(x)
        rewind()
        second = model(x)  # With the same dropout masks.
    """
    generators = Generators(data_generators(data), devices=[torch.device(device)])
    return functools.partial(generators.restore, generators.capture())
