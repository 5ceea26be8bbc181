"""Random numbers: alike in all processes for the data's order, and different for all else."""

import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

_DEPTH = 5
_WIDTH = 64  # A longer list is data, not a pipeline.


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    found = {"torch": torch.default_generator, "python": random}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = numpy
    if device is not None and device.type != "cpu":
        found["device"] = torch.get_device_module(device)
    return found


def private_generators(root: Any, without: Any = None) -> dict[str, Any]:
    """The generators that `root` holds, by attribute path, apart from those inside `without`."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    found, seen = {}, {id(without)}
    pending = [("", root)]
    for path, value in pending:
        if id(value) in seen or isinstance(value, (Tensor, type, ModuleType, FunctionType)):
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            if not isinstance(value, random.SystemRandom):
                found[path] = getattr(value, "bit_generator", value)
        elif path.count(".") < _DEPTH:
            children: Any = getattr(value, "__dict__", {}).items()
            if isinstance(value, (list, tuple, dict)) and len(value) <= _WIDTH:
                children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{path}.{key}", child) for key, child in children if key != "_iterator"]
    return found


_ACCESSORS = {"get_state": "set_state", "getstate": "setstate", "get_rng_state": "set_rng_state"}


def _getter(generator: Any) -> str | None:
    return next((name for name in _ACCESSORS if hasattr(generator, name)), None)


def read(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: getattr(each, getter)() if (getter := _getter(each)) else each.state
        for name, each in generators.items()
    }


def write(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        if getter := _getter(generators[name]):
            getattr(generators[name], _ACCESSORS[getter])(states[name])
        else:
            generators[name].state = states[name]


def reseed(seed: int, rank: int) -> None:
    """Give this process's global generators a stream that follows from `seed` and its rank."""
    mixed = int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:8], "big")
    torch.manual_seed(mixed)
    # Python and NumPy share an algorithm with torch, so one seed would give them like draws.
    random.seed(mixed + 1)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(mixed >> 32)


class WorkerStart:
    """A `worker_init_fn`. Workers are seeded from the loader's generator, which ranks share."""

    def __init__(self, rank: int, then: Callable[[int], None] | None) -> None:
        self.rank, self.then = rank, then

    def __call__(self, worker: int) -> None:
        reseed(torch.initial_seed(), self.rank)
        if self.then is not None:
            self.then(worker)
