"""Keeping validation and records from leaving a trace in training."""

import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType

import torch
from torch import nn

from hookfit.tensors import rng
from hookfit.tensors.buffers import Versions, has_large_buffer, remember_buffers, with_buffers
from hookfit.tensors.holders import OF_EVERY_MODULE, outer_variables
from hookfit.tensors.insides import find_generators, is_a
from hookfit.tensors.statistics import Statistics
from hookfit.tensors.weights import plain_name
from hookfit.values.errors import warn_inexact
from hookfit.values.types import StateDict

# Deeper than this lie generators that serve more than this run, such as a search's sampler.
_DEPTH = 3
_PLAIN = {bool, int, float, str, type(None), torch.Tensor}


class Traces:
    """The generators and buffers, apart from the global ones and the data's, that shape training.

    Args:
        trained: The model, the plugins' modules and the loss or forward function, by name.
        plugins: The plugins by name.
        skip: Objects that plugins may hold, and whose generators are not the plugin's.
    """

    def __init__(
        self,
        device: torch.device,
        trained: Mapping[str, object],
        plugins: Mapping[str, object],
        skip: Sequence[object],
    ) -> None:
        self._trained, self._skip = trained, skip
        self._plugins = {k: v for k, v in plugins.items() if not getattr(v, "reports_only", False)}
        self._modules = [each for each in trained.values() if isinstance(each, nn.Module)]
        self.devices = rng.devices_of(device, self._modules)
        self.uses_accelerator = any(each.type != "cpu" for each in self.devices)
        self._generators: rng.Generators = {}
        self._protected: set[str] = set()
        self._states_left: StateDict = {}
        self._is_paused = False
        self._first_bookmarked: dict[int, Versions] = {}
        self.statistics = Statistics(self._modules)

    def start(self) -> None:
        """Note how things stand, to learn later what training changes."""
        self.find_generators()
        self._states_left = rng.capture_generators(self._generators)
        self.statistics.start()

    def find_generators(self) -> rng.Generators:
        """Search again: a model may create a generator in its first forward pass."""
        own = generators_in(self._trained, [*self._skip, *_global_generators()])
        skip = [*self._skip, *_global_generators(), *self._modules, *own.values()]
        self._generators = own | generators_in(self._plugins, skip)
        self._protected |= own.keys()
        return self._generators

    @contextmanager
    def generators_kept(self, others: rng.Generators = rng.NO_GENERATORS) -> Iterator[None]:
        """Undo every draw that could change training.

        A plugin's generator that training has never drawn from is left to move on, so that a
        plugin which logs random samples gets new ones each time.
        """
        with self._training_paused():
            kept = {k: each for k, each in self._generators.items() if k in self._protected}
            with rng.forked(self.devices, {**kept, **others}):
                yield

    @contextmanager
    def _training_paused(self) -> Iterator[None]:
        """Whatever has changed since the last pause was changed by training."""
        if self._is_paused:  # A record inside validation.
            yield
            return
        now = rng.capture_generators(self._generators)
        self._protected |= rng.differing(now, self._states_left)
        self.statistics.training_pauses()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._states_left = rng.capture_generators(self._generators)
            self.statistics.training_goes_on()

    def bookmark(self) -> Callable[[], None]:
        """A function that puts the generators and the buffers back as they are now."""
        first, generators = self._first_bookmarked, self._generators
        modules = []
        for module in with_buffers(self._modules):
            # A large table that training has never written to is not worth a copy in every step.
            if id(module) not in first:
                first[id(module)] = Versions(module)
            elif has_large_buffer(module) and not first[id(module)].changed():
                continue
            modules.append(module)
        states, restore_buffers = rng.capture(self.devices, generators), remember_buffers(modules)

        def rewind() -> None:
            rng.restore(states, self.devices, generators)
            restore_buffers()

        return rewind

    def state_dict(self) -> StateDict:
        return rng.capture_generators(self.find_generators())

    def load_state_dict(self, saved: StateDict) -> None:
        generators = self.find_generators()
        rng.restore_generators(saved, generators)
        owners = (*self._trained, *self._plugins)
        for name in saved.keys() - generators.keys():
            if name.startswith(tuple(f"{owner}." for owner in owners)):
                warn_inexact(
                    f"the saved run had a random number generator at {name}, and this one has none "
                    "there yet. Create it in __init__."
                )


def generators_in(owners: Mapping[str, object], skip: list[object]) -> dict[str, object]:
    found: dict[str, object] = {}
    seen = set(map(id, skip))
    for owner, root in owners.items():
        for path, holder, depth in list(_holders(root)):
            if id(holder) in seen:
                continue
            inside = find_generators(holder, skip=skip, depth=depth)
            inside = {name: each for name, each in inside.items() if id(each) not in seen}
            seen.update(map(id, inside.values()))
            found |= {plain_name(f"{owner}{path}{name}"): each for name, each in inside.items()}
    return found


def _holders(root: object) -> Iterator[tuple[str, object, int]]:
    """Where to look for the generators of a module, a function or an object, and how deep."""
    if is_a(root, nn.Module):
        for name, module in root.named_modules():
            for key, value in vars(module).items():
                if key not in OF_EVERY_MODULE and type(value) not in _PLAIN:
                    yield f".{name}.{key}" if name else f".{key}", value, _DEPTH - 1
    elif is_a(root, FunctionType):
        for name, value in outer_variables(root).items():
            yield f".{name}", value, 0
    elif is_a(root, MethodType):
        yield from _holders(root.__self__)
    elif is_a(root, functools.partial):
        yield "", [*root.args, *root.keywords.values()], 1
        yield from _holders(root.func)
    else:
        yield "", root, _DEPTH


def _global_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    functions = [random.random, *([numpy.random] if numpy else [])]
    return [torch.default_generator, *(getattr(each, "__self__", None) for each in functions)]
