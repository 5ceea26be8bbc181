"""Saving and restoring random number generators."""

import importlib
import random
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookfit.values.types import StateDict, Tree

_TWISTER = struct.Struct("<625I")


class Generators:
    """Some random number generators, whose states can be captured as plain values and set again.

    Args:
        named: Generators of torch, Python or NumPy, each under a name that a resume finds again.
        devices: With any, the global generators of torch, Python and NumPy are included, and those
            of the accelerators among them. Pass `state.devices`.

    Example:
        generators = Generators({"noise": self.noise}, devices=state.devices)
        with generators.kept():
            sample = state.model.generate(prompt, do_sample=True)
    """

    def __init__(
        self, named: Mapping[str, Any] | None = None, *, devices: Sequence[torch.device] = ()
    ) -> None:
        self.named = named or {}
        self._has_globals = bool(devices)
        # The first device has no index in its name, so that its state resumes on any index.
        self._accelerators = {
            str(device) if place else device.type: device
            for place, device in enumerate(devices)
            if device.type not in ("cpu", "meta")
        }

    def capture(self) -> StateDict:
        """Each generator's state, by name."""
        states = self._capture_globals() if self._has_globals else {}
        return states | {name: _state_of(generator) for name, generator in self.named.items()}

    def restore(self, states: StateDict) -> None:
        """Set the generators to what `capture` gave. A name that only one side has is ignored."""
        if self._has_globals:
            self._restore_globals(states)
        for name in self.named.keys() & states.keys():
            _set_state(self.named[name], _unpacked(states[name]))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A context after which the generators are as they were before it."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)

    def drawn_since(self, states: StateDict) -> set[str]:
        """The names of the generators that have moved since `capture` gave these states."""
        return self.differing(self.capture(), states)

    @staticmethod
    def kinds() -> tuple[type, ...]:
        """The classes of generators. NumPy's are among them once it has been imported."""
        numpy = sys.modules.get("numpy.random")
        of_numpy = (numpy.Generator, numpy.RandomState) if numpy else ()
        return torch.Generator, random.Random, *of_numpy

    @staticmethod
    def differing(now: StateDict, then: StateDict) -> set[str]:
        """The names of the generators that have moved between two captures."""
        return {name for name in now.keys() & then.keys() if not _is_same(now[name], then[name])}

    def _capture_globals(self) -> StateDict:
        states: StateDict = {"torch": torch.get_rng_state(), "python": _packed(random.getstate())}
        for name, device in self._accelerators.items():
            states[name] = torch.get_device_module(device).get_rng_state(device)
        if numpy := sys.modules.get("numpy.random"):
            states["numpy"] = _packed(numpy.get_state(legacy=False))
        return states

    def _restore_globals(self, states: StateDict) -> None:
        torch.set_rng_state(states["torch"])
        random.setstate(_unpacked(states["python"]))
        for name, device in self._accelerators.items():
            module = torch.get_device_module(device)
            # On CUDA, setting even the same state makes cuDNN reseed the dropout inside an RNN.
            if name in states and not torch.equal(module.get_rng_state(device), states[name]):
                module.set_rng_state(states[name], device)
        if "numpy" in states:
            importlib.import_module("numpy.random").set_state(_unpacked(states["numpy"]))


def devices_in_use(device: torch.device, modules: Iterable[nn.Module]) -> tuple[torch.device, ...]:
    """`device`, and every other accelerator that holds a part of these modules."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    others = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
    return device, *sorted(others - {device}, key=str)


def _state_of(generator: Any) -> Tree:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return _packed(generator.getstate())
    if hasattr(generator, "bit_generator"):  # NumPy's Generator.
        return _packed(generator.bit_generator.state)
    return _packed(generator.get_state(legacy=False))  # NumPy's RandomState.


def _set_state(generator: Any, state: Tree) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _is_same(state: Tree, other: Tree) -> bool:
    return torch.equal(state, other) if isinstance(state, Tensor) else bool(state == other)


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
