"""Reading, setting and seeding the random number generators of torch, Python and NumPy."""

import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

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
