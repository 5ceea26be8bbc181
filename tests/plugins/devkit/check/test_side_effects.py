"""Plugins that fail the checks "cleanup", "evaluate" and "observer"."""

import random
import signal
import threading
import time

import numpy
import pytest
import torch

from hookfit import get_weights, hookimpl, preserve_rng, set_weights
from hookfit_devkit import check_plugin

from .faults import Damp, Faults, assert_fails_without_a_trace

fails = Faults()


@fails("cleanup", "after a whole run, it left a torch forward hook.*module '0'")
class LeavesAHook:
    @hookimpl
    def on_fit_setup(self, state):
        state.model[0].register_forward_hook(lambda *given: None)


@fails("cleanup", "on_fit_setup, it left a torch hook.*add_cleanup")
class CountsOnFitEnd:
    @hookimpl
    def on_fit_setup(self, state):
        self._hook = state.model[0].weight.register_hook(lambda gradient: None)

    @hookimpl
    def on_fit_end(self):
        self._hook.remove()


@fails("cleanup", "on_fit_start, it left the file 'log' open")
class ClosesOnlyOnSuccess:
    @hookimpl
    def on_fit_start(self):
        self._file = open("log", "a")  # noqa: SIM115

    @hookimpl
    def on_fit_end(self, error):
        if error is None:
            self._file.close()


@fails("cleanup", "a forward pass, it left the thread 'ticker' running")
class StopsItsThreadOnlyOnSuccess:
    @hookimpl
    def on_epoch_start(self, state):
        if state.epoch == 1:
            self._timer = threading.Timer(5, lambda: None)
            self._timer.name, self._timer.daemon = "ticker", True
            self._timer.start()

    @hookimpl
    def on_fit_end(self, error):
        if error is None and hasattr(self, "_timer"):
            self._timer.cancel()


@fails("cleanup", "the handler of SIGTERM changed")
class KeepsASignal:
    @hookimpl
    def on_fit_start(self):
        signal.signal(signal.SIGTERM, lambda *given: None)


@fails("cleanup", "matmul precision changed")
class LeavesASetting:
    @hookimpl
    def on_fit_start(self):
        torch.set_float32_matmul_precision("high")


@fails("cleanup", "a backward pass, the run went on")
class SwallowsErrors:
    @hookimpl(wrapper=True)
    def run_backward(self):
        try:
            return (yield)
        except RuntimeError:
            return None


@fails("cleanup", "its ending failed.*IndexError")
class ExpectsAHistory:
    @hookimpl
    def on_fit_end(self, state, error):
        if error is not None:
            state.history[-1]


@fails("cleanup", "Ctrl-C in a validation, it left other weights")
class SwapsBackOnlyAfterExceptions:
    @hookimpl(wrapper=True)
    def run_validation(self, state):
        weights = {name: value.clone() for name, value in get_weights(state.model).items()}
        state.model[0].weight.zero_()
        try:
            yield
        except Exception:
            set_weights(state.model, weights)
            raise
        set_weights(state.model, weights)


@fails("evaluate", r"evaluate\(\) with a new instance, it raised AttributeError.*__init__")
class NeedsItsSetup:
    @hookimpl
    def on_fit_setup(self):
        self._batches = 0

    @hookimpl
    def on_batch_end(self):
        self._batches += 1


@fails("evaluate", r"predict\(\) with a new instance.*no loss")
class NeedsALoss:
    @hookimpl
    def on_batch_end(self, output):
        output.loss.item()


@fails("evaluate", "a used instance, it changed its state_dict.*state.training")
class CountsEveryBatch(Damp):
    @hookimpl
    def on_batch_end(self):
        self._steps += 1


@fails("evaluate", "the result is random")
class AugmentsValidation:
    @hookimpl
    def transform_batch(self, batch):
        return batch[0] + torch.randn_like(batch[0]), batch[1]


@fails("evaluate", "it wrote 'seen'")
class WritesInEvaluate:
    @hookimpl
    def on_batch_end(self, state):
        state.run_dir.mkdir(exist_ok=True)
        (state.run_dir / "seen").write_text(state.split)


@fails("evaluate", "not that without the plugin", observer=True)
class ChangesScores:
    @hookimpl
    def transform_batch(self, state, batch):
        return None if state.training else (batch[0] * 2, batch[1])


@fails("observer", "leave out observer=True", observer=True)
class ChangesGradients(Damp):
    pass


@fails("observer", "running_mean.*eval mode", observer=True)
class LooksInTrainMode:
    @hookimpl
    def on_step_end(self, state):
        with torch.no_grad(), preserve_rng():
            state.model(torch.ones(2, 6))


def drawing(library, draw):
    @hookimpl
    def on_step_end():
        draw()

    message = f"the {library} random generator.*preserve_rng"
    fails("observer", message, observer=True, name=f"draws-{library}")(on_step_end)


drawing("torch", lambda: torch.rand(1))
drawing("random", random.random)
drawing("numpy", numpy.random.rand)


@pytest.mark.parametrize("fault", fails.cases)
def test_a_fault_fails_its_check(fault):
    assert_fails_without_a_trace(*fault)


class Careful:
    """Does what the faulty observers do, by the rules."""

    def __init__(self):
        self.steps, self.began = 0, None

    @hookimpl
    def on_fit_setup(self, state):
        self.steps, self.began = 0, time.time_ns()
        state.add_cleanup(state.model[0].register_forward_hook(lambda *given: None).remove)
        earlier = signal.signal(signal.SIGTERM, lambda *given: None)
        state.add_cleanup(lambda: signal.signal(signal.SIGTERM, earlier))
        self._file = open("log", "a")  # noqa: SIM115
        state.add_cleanup(self._file.close)
        timer = threading.Timer(60, lambda: None)
        timer.start()
        state.add_cleanup(timer.cancel)

    @hookimpl
    def on_step_end(self, state):
        self.steps += 1
        state.log("clock", time.perf_counter())
        with preserve_rng():
            state.log("noise", torch.rand(()) + random.random())

    def state_dict(self):
        return {"steps": self.steps, "saved_at": time.time_ns()}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


@pytest.mark.slow
def test_a_careful_observer_passes():
    check_plugin(Careful, observer=True)
