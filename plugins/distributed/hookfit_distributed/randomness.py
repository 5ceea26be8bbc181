"""Reading, setting and seeding the random number generators of torch, Python and NumPy."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, get_worker_info

from hookfit import preserve_rng
from hookfit.toolkit import Generators, Journal, find_generators
from hookfit_distributed.checksum import checksum

_TRIED_SAMPLES = 16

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
    before = read(generators)
    try:
        for each in generators.values():
            _seed(each, 0)
        yield
    finally:
        write(generators, before)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def reseed(seed: int, rank: int, others: Mapping[str, Any]) -> None:
    """Seed this process's global generators, and some others, from `seed` and its rank."""
    mixed = _mixed(f"{seed}/{rank}")
    torch.manual_seed(mixed)
    # All three use the Mersenne Twister, so the same seed would give them related numbers.
    random.seed(mixed + 1)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(mixed >> 32)
    for index, generator in enumerate(others.values()):
        # Its own state goes in, so that the seed that the caller gave it still counts.
        _seed(generator, _mixed(f"{mixed}/{index}/{checksum(read({'': generator}))}") >> 32)


def _mixed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def augmenting_generators(loader: DataLoader[Any]) -> dict[str, Any]:
    """The generators that a map-style dataset draws from as it loads samples in this process.

    Its others may shuffle it, and must stay the same in all processes. So must the sampler's.
    """
    parts = [loader.dataset, loader.collate_fn]
    of_sampler = find_generators([loader.sampler, loader.batch_sampler], skip=parts).values()
    generators = Generators(find_generators(parts, skip=of_sampler))
    if loader.num_workers or not generators.named:
        return {}
    before = generators.capture()
    # A real fault in the dataset comes up again in training, with its own traceback.
    with Journal({"parts": parts}, data=parts), preserve_rng():
        with suppress(Exception):
            indices = range(min(len(loader.dataset), _TRIED_SAMPLES))  # type: ignore[arg-type]
            loader.collate_fn([loader.dataset[index] for index in indices])
        drawn = generators.drawn_since(before)
    return {f"data{name}": generators.named[name] for name in sorted(drawn)}


class SeedWorker:
    """A `worker_init_fn` that mixes the rank into a worker's seeds, and then calls the user's own.

    Without it, the workers of all processes would get the same seeds from the loader, and the same
    copies of the dataset's generators.
    """

    def __init__(self, rank: int, then: Callable[[int], None] | None) -> None:
        self.rank, self.then = rank, then

    def __call__(self, worker: int) -> None:
        found = find_generators(cast(Any, get_worker_info()).dataset).items()
        on_cpu = {path: rng for path, rng in found if str(getattr(rng, "device", "cpu")) == "cpu"}
        reseed(torch.initial_seed(), self.rank, on_cpu)
        if self.then is not None:
            self.then(worker)
