"""Saving and restoring every random number generator that can shape a run."""

import importlib
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookfit.tensors.insides import find_generators
from hookfit.values.types import StateDict, Tree

# Generators of torch, Python or NumPy, by name.
Generators = Mapping[str, Any]
# The device that batches go to, and then any others that the model uses.
Devices = tuple[torch.device, ...]

NO_GENERATORS: Generators = {}
_TWISTER = struct.Struct("<625I")


def devices_of(device: torch.device, modules: Iterable[nn.Module]) -> Devices:
    """`device`, and every other accelerator that holds a part of these modules."""
    tensors = (each for module in modules for each in (*module.parameters(), *module.buffers()))
    others = {each.device for each in tensors if not each.is_cpu and not each.is_meta}
    return device, *sorted(others - {device}, key=str)


def _accelerators(devices: Devices) -> dict[str, torch.device]:
    """By the name of their state. The first has no index in it, so it resumes on any index."""
    named = {each.type if not n else str(each): each for n, each in enumerate(devices)}
    return {name: each for name, each in named.items() if each.type not in ("cpu", "meta")}


def capture(devices: Devices, generators: Generators = NO_GENERATORS) -> StateDict:
    """The states of torch's, the devices', Python's and NumPy's generators, and of `generators`."""
    states: StateDict = {"torch": torch.get_rng_state(), "python": _packed(random.getstate())}
    for name, device in _accelerators(devices).items():
        states[name] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = _packed(numpy.get_state(legacy=False))
    return states | capture_generators(generators)


def capture_generators(generators: Generators) -> StateDict:
    states: StateDict = {}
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


def restore(states: StateDict, devices: Devices, generators: Generators = NO_GENERATORS) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(_unpacked(states["python"]))
    for name, device in _accelerators(devices).items():
        module = torch.get_device_module(device)
        # On CUDA, setting even the same state makes cuDNN reseed the dropout inside an RNN.
        if name in states and not torch.equal(module.get_rng_state(device), states[name]):
            module.set_rng_state(states[name], device)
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


def differing(now: StateDict, then: StateDict) -> set[str]:
    """The names of the generators that have been drawn from between two captures."""
    return {
        name
        for name, state in now.items()
        if name in then
        and not (
            torch.equal(state, then[name]) if isinstance(state, Tensor) else state == then[name]
        )
    }


def moved_since(
    states: StateDict, devices: Devices, generators: Generators = NO_GENERATORS
) -> bool:
    return bool(differing(capture(devices, generators), states))


@contextmanager
def forked(devices: Devices, generators: Generators = NO_GENERATORS) -> Iterator[None]:
    states = capture(devices, generators)
    try:
        yield
    finally:
        restore(states, devices, generators)


def preserve_rng(
    device: torch.device | str = "cpu", data: object = None
) -> AbstractContextManager[None]:
    """A context in which random draws leave no trace on what follows.

    It covers torch, `device`, Python, NumPy, and the generators that `data` holds.

    Example:
        with preserve_rng(state.device):
            sample = state.model.generate(prompt, do_sample=True)
    """
    return forked((torch.device(device),), data_generators([data]))


def remember_rng(device: torch.device | str = "cpu", data: object = None) -> Callable[[], None]:
    """A function that sets the generators of `preserve_rng` to the states that they have now.

    Example:
        rewind = remember_rng(state.device)
        first = model(x)
        rewind()
        second = model(x)  # With the same dropout masks.
    """
    devices, generators = (torch.device(device),), data_generators([data])
    return partial(restore, capture(devices, generators), devices, generators)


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
