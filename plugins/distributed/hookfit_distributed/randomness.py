"""Reading, setting and seeding the random number generators of torch, Python and NumPy."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

import torch

from hookfit.toolkit import data_parts, find_generators

# The method that reads a generator's state, and the one that sets it.
_ACCESSORS = {"get_state": "set_state", "getstate": "setstate", "get_rng_state": "set_rng_state"}


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    found = {"torch": torch.default_generator, "python": random}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = numpy
    if device is not None and device.type != "cpu":
        found["device"] = torch.get_device_module(device)
    return found


def _getter(generator: object) -> str | None:
    """None for a NumPy `Generator`, whose state is an attribute of its `bit_generator`."""
    return next((name for name in _ACCESSORS if hasattr(generator, name)), None)


def read(generators: Mapping[str, Any]) -> dict[str, Any]:
    """The state of each generator."""
    return {
        name: getattr(each, getter)() if (getter := _getter(each)) else each.bit_generator.state
        for name, each in generators.items()
    }


def write(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Set each generator that has an entry in `states`."""
    for name in generators.keys() & states.keys():
        if getter := _getter(generators[name]):
            getattr(generators[name], _ACCESSORS[getter])(states[name])
        else:
            generators[name].bit_generator.state = states[name]


@contextmanager
def seeded(data: object) -> Iterator[None]:
    """Give a fixed seed to the generators that `data` may use, and put their states back after."""
    generators = global_generators() | find_generators(data)
    for number, value in enumerate(_used_by_code(data_parts(data))):
        generators |= {f"{number}:{path}": each for path, each in find_generators(value).items()}
    before = read(generators)
    try:
        for each in generators.values():
            if isinstance(each, torch.Generator):
                each.manual_seed(0)
            elif hasattr(each, "seed"):
                each.seed(0)
            else:
                each.bit_generator.state = type(each.bit_generator)(0).state
        yield
    finally:
        write(generators, before)


def _used_by_code(parts: Iterable[object]) -> Iterator[object]:
    """The class attributes of `parts`, and the outer variables that their functions name."""
    for part in parts:
        class_attributes = [each for kind in type(part).__mro__ for each in vars(kind).values()]
        yield from class_attributes
        for each in (*class_attributes, *getattr(part, "__dict__", {}).values()):
            if isinstance(each, FunctionType):
                yield from map(each.__globals__.get, each.__code__.co_names)
                for cell in each.__closure__ or ():
                    with suppress(ValueError):  # The variable has no value yet.
                        yield cell.cell_contents


def reseed(seed: int, rank: int) -> None:
    """Seed this process's global generators from `seed` and its rank."""
    mixed = int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:8], "big")
    torch.manual_seed(mixed)
    # All three use the Mersenne Twister, so the same seed would give them related numbers.
    random.seed(mixed + 1)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(mixed >> 32)


class SeedWorker:
    """A `worker_init_fn` that mixes the rank into a worker's seed, and then calls the user's own.

    Without it, the workers of all processes would get the same seeds from the loader.
    """

    def __init__(self, rank: int, then: Callable[[int], None] | None) -> None:
        self.rank, self.then = rank, then

    def __call__(self, worker: int) -> None:
        reseed(torch.initial_seed(), self.rank)
        if self.then is not None:
            self.then(worker)
