"""Saving and restoring every random number generator that can shape a run."""

import importlib
import random
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from hookfit.tensors.insides import find_generators
from hookfit.values.types import StateDict, Tree

# Generators of torch, Python or NumPy, by name.
Generators = Mapping[str, Any]

_NO_GENERATORS: Generators = {}
_TWISTER = struct.Struct("<625I")


def capture(device: torch.device, generators: Generators = _NO_GENERATORS) -> StateDict:
    """The states of torch's, the device's, Python's and NumPy's generators, and of `generators`."""
    states: StateDict = {"torch": torch.get_rng_state(), "python": _packed(random.getstate())}
    if device.type not in ("cpu", "meta"):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = _packed(numpy.get_state(legacy=False))
    for name, generator in generators.items():
        if isinstance(generator, torch.Generator):
            states[name] = generator.get_state()
        elif isinstance(generator, random.Random):
            states[name] = _packed(generator.getstate())
        elif hasattr(generator, "bit_generator"):
            states[name] = _packed(generator.bit_generator.state)
        else:
            states[name] = _packed(generator.get_state(legacy=False))
    return states


def restore(
    states: StateDict, device: torch.device, generators: Generators = _NO_GENERATORS
) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(_unpacked(states["python"]))
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(_unpacked(states["numpy"]))
    restore_generators(states, generators)


def restore_generators(states: StateDict, generators: Generators) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], _unpacked(states[name])
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def moved_since(
    states: StateDict, device: torch.device, generators: Generators = _NO_GENERATORS
) -> bool:
    """Whether a generator has been drawn from since `states` were captured."""
    return any(
        not torch.equal(now, states[name]) if isinstance(now, Tensor) else now != states[name]
        for name, now in capture(device, generators).items()
        if name in states
    )


@contextmanager
def forked(device: torch.device, generators: Generators = _NO_GENERATORS) -> Iterator[None]:
    states = capture(device, generators)
    try:
        yield
    finally:
        restore(states, device, generators)


def preserve_rng(
    device: torch.device | str = "cpu", data: object = None
) -> AbstractContextManager[None]:
    """A context in which random draws leave no trace on what follows.

    It covers torch, `device`, Python, NumPy, and the generators that `data` holds.

    Example:
        with preserve_rng(state.device):
            sample = state.model.generate(prompt, do_sample=True)
    """
    return forked(torch.device(device), data_generators([data]))


def data_generators(roots: Iterable[object]) -> Generators:
    """The generators inside the given data, under the names that a snapshot keeps them by."""
    found: dict[str, object] = {}
    searched: list[object] = []
    for index, root in enumerate(roots):
        inside = find_generators(root, skip=[*searched, *found.values()])
        found |= {f"data{index}{path}": each for path, each in inside.items()}
        searched.append(root)
    return found


def _packed(state: Tree) -> Tree:
    """Python's or NumPy's state with its 625 numbers as bytes, which are quick to copy and save."""
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    if type(state) is tuple and len(state) == 3 and type(state[1]) is tuple:
        return ["twister", state[0], _TWISTER.pack(*state[1]), state[2]]
    return ["array", state.dtype.str, state.tobytes()] if getattr(state, "ndim", 0) else state


def _unpacked(state: Tree) -> Tree:
    if isinstance(state, dict):
        return {key: _unpacked(value) for key, value in state.items()}
    if type(state) is list and state[:1] == ["twister"]:
        return state[1], _TWISTER.unpack(state[2]), state[3]
    if type(state) is list and state[:1] == ["array"]:
        return importlib.import_module("numpy").frombuffer(state[2], state[1]).copy()
    return state
