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
from hookfit.tensors.attributes import OF_EVERY_MODULE, outer_variables
from hookfit.tensors.buffers import (
    buffer_versions,
    buffers_kept,
    has_large_buffer,
    remember_buffers,
    with_buffers,
)
from hookfit.tensors.insides import find_generators
from hookfit.tensors.weights import plain_name
from hookfit.values.errors import warn_inexact
from hookfit.values.types import StateDict

# Deeper than this lie generators that serve more than this run, such as a search's sampler.
_DEPTH = 3
_PLAIN = (bool, int, float, str, type(None), torch.Tensor)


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
        self._trained, self._plugins, self._skip = trained, plugins, skip
        self._modules = [each for each in trained.values() if isinstance(each, nn.Module)]
        self.devices = rng.devices_of(device, self._modules)
        self.uses_accelerator = any(each.type != "cpu" for each in self.devices)
        self._generators: rng.Generators = {}
        self._protected: set[str] = set()
        self._states_left: StateDict = {}
        self._with_statistics: list[nn.Module] = []
        self._versions_left: dict[nn.Module, object] = {}
        self._first_bookmarked: dict[nn.Module, object] = {}

    def start(self) -> None:
        """Note how things stand, to learn later what training changes."""
        self.find_generators()
        self._states_left = rng.capture_generators(self._generators)
        self._versions_left = {m: buffer_versions(m) for m in with_buffers(self._modules)}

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
        now = rng.capture_generators(self._generators)
        self._protected |= rng.differing(now, self._states_left)
        kept = {name: each for name, each in self._generators.items() if name in self._protected}
        try:
            with rng.forked(self.devices, {**kept, **others}):
                yield
        finally:
            self._states_left = rng.capture_generators(self._generators)

    @contextmanager
    def statistics_kept(self) -> Iterator[None]:
        """Undo changes to the buffers that training also changes, such as BatchNorm's.

        A hook may still set any other buffer on purpose.
        """
        left = self._versions_left
        for module in [each for each in left if buffer_versions(each) != left[each]]:
            self._with_statistics.append(module)
            del left[module]
        try:
            with buffers_kept(self._with_statistics):
                yield
        finally:
            self._versions_left = {each: buffer_versions(each) for each in left}

    def bookmark(self) -> Callable[[], None]:
        """A function that puts the generators and the buffers back as they are now."""
        first, generators = self._first_bookmarked, self._generators
        modules = []
        for module in with_buffers(self._modules):
            versions = buffer_versions(module)
            # A large table that training has never written to is not worth a copy in every step.
            if not has_large_buffer(module) or first.get(module) != versions:
                modules.append(module)
            first.setdefault(module, versions)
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
    for owner, root in owners.items():
        for path, holder, depth in _holders(root):
            inside = find_generators(holder, skip=[*skip, *found.values()], depth=depth)
            found |= {plain_name(f"{owner}{path}{name}"): each for name, each in inside.items()}
    return found


def _holders(root: object) -> Iterator[tuple[str, object, int]]:
    """Where to look for the generators of a module, a function or an object, and how deep."""
    if isinstance(root, nn.Module):
        for name, module in root.named_modules():
            for key, value in vars(module).items():
                if value.__class__ not in _PLAIN and key not in OF_EVERY_MODULE:
                    yield f".{name}.{key}" if name else f".{key}", value, _DEPTH - 1
    elif isinstance(root, FunctionType):
        for name, value in outer_variables(root).items():
            yield f".{name}", value, 0
    elif isinstance(root, MethodType):
        yield from _holders(root.__self__)
    elif isinstance(root, functools.partial):
        yield "", [*root.args, *root.keywords.values()], 1
        yield from _holders(root.func)
    else:
        yield "", root, _DEPTH


def _global_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    functions = [random.random, *([numpy.random] if numpy else [])]
    return [torch.default_generator, *(getattr(each, "__self__", None) for each in functions)]
