"""What the tests of faulty plugins share."""

import signal
from pathlib import Path

import pytest
import torch

from hookfit import hookimpl
from hookfit_devkit import check_plugin


class Faults:
    """A decorator that collects plugins, each with the check that it fails and the message."""

    def __init__(self):
        self.cases = []

    def __call__(self, check, message, observer=False, name=None):
        def collect(factory):
            fault = factory, observer, f"fails the check '{check}': .*{message}"
            self.cases.append(pytest.param(fault, id=name or factory.__name__))
            return factory

        return collect


def assert_fails_without_a_trace(factory, observer, message):
    def surroundings():
        precision = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision
        generator, handler = torch.get_rng_state().tolist(), signal.getsignal(signal.SIGTERM)
        return Path.cwd(), [*Path().iterdir()], handler, precision, generator

    before = surroundings()
    with pytest.raises(AssertionError, match=message):
        check_plugin(factory, observer)
    assert surroundings() == before


def scale_gradients(state, factor):
    for parameter in state.model.parameters():
        parameter.grad *= factor


class Damp:
    """Keeps every rule."""

    def __init__(self):
        self._steps = 0

    @hookimpl
    def on_fit_setup(self):
        self._steps = 0

    @hookimpl
    def on_gradients(self, state):
        self._steps += 1
        scale_gradients(state, 1 / self._steps)

    def state_dict(self):
        return {"steps": self._steps}

    def load_state_dict(self, saved):
        self._steps = saved["steps"]
