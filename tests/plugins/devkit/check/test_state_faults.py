"""Plugins that fail the checks "hooks", "graphs", "repeat", "reuse" and "resume"."""

import random

import pytest
from torch import nn
from torch.optim.swa_utils import AveragedModel

from hookfit import hookimpl
from hookfit_devkit import check_plugin

from .faults import Damp, Faults, assert_fails_without_a_trace, scale_gradients

fails = Faults()


@fails("hooks", "Did you mean 'on_epoch_end'")
class Misspelt:
    @hookimpl
    def on_epoch_ends(self): ...


@fails("hooks", "state_dict but no load_state_dict")
class SavesOnly:
    @hookimpl
    def on_step_end(self): ...

    def state_dict(self):
        return {"count": 1}


@fails("hooks", "a run raised KeyError.*pass them to check_plugin")
class ExpectsValidationInEachRecord:
    @hookimpl
    def on_record(self, record):
        record["val/loss"]


@fails("graphs", r"self\.losses\[0\] holds.*detach")
class KeepsLosses:
    def __init__(self):
        self.losses = []

    @hookimpl(wrapper=True)
    def run_backward(self, loss):
        self.losses.append(loss)
        return (yield)


@fails("graphs", r"self\._norm holds")
class KeepsAGraphOfItsOwn:
    @hookimpl
    def on_step_end(self, state):
        self._norm = next(state.model.parameters()).norm()


@fails("graphs", "something holds")
def hides_activations():
    hidden = {}

    @hookimpl
    def on_fit_setup(state):
        hook = state.model[0].register_forward_hook(lambda *given: hidden.update(last=given[2]))
        state.add_cleanup(hook.remove)

    return on_fit_setup


@fails("repeat", "seed any generator")
class Unseeded:
    @hookimpl
    def on_gradients(self, state):
        scale_gradients(state, random.SystemRandom().random())


@fails("repeat", "not on its class")
class CountsOnItsClass:
    steps = 0

    @hookimpl
    def on_gradients(self, state):
        type(self).steps += 1
        scale_gradients(state, 1 / self.steps)


@fails("reuse", "'steps' is 18 instead of 9.*on_fit_setup")
class NeverResets(Damp):
    on_fit_setup = None


@fails("reuse", "attribute 'rates'")
class GathersAcrossFits:
    def __init__(self):
        self.rates = []

    @hookimpl
    def on_record(self, record):
        self.rates.append(record.get("lr"))


@fails("resume", "attribute 'average'")
class ForgetsItsAveragedModel:
    stateless = True  # It is not.

    @hookimpl
    def on_fit_setup(self, state):
        self.average = AveragedModel(state.model)

    @hookimpl
    def on_epoch_end(self, state):
        self.average.update_parameters(state.model)


@fails("reuse", "run_dir of the first")
class RemembersItsFolder:
    _folder = None

    @hookimpl
    def on_record(self, state, record):
        self._folder = self._folder or state.run_dir
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / "log", "a") as file:
            print(record, file=file)


@fails("resume", "the weight .* differs.*state_dict")
class SavesNothing:
    stateless = True  # It is not.

    __init__, on_fit_setup, on_gradients = Damp.__init__, Damp.on_fit_setup, Damp.on_gradients


@fails("resume", "before on_fit_start")
class ResetsAfterLoading(Damp):
    @hookimpl
    def on_fit_start(self):
        self._steps = 0


@fails("resume", "the record .*'train/count'")
class ReportsWhatItDoesNotSave:
    stateless = True  # It is not.

    @hookimpl
    def on_fit_setup(self):
        self._count = 0

    @hookimpl
    def on_step_end(self, state):
        self._count += 1
        state.log("count", self._count)


@fails("resume", "AttributeError.*mid-epoch")
class NeedsTheEpochsStart:
    stateless = True  # It is not.

    @hookimpl
    def on_epoch_start(self, state):
        self._factor = 1 / state.epoch

    @hookimpl
    def on_gradients(self, state):
        scale_gradients(state, self._factor)


@fails("resume", "the weight")
class DrawsItsSeedAndForgetsIt:
    @hookimpl
    def on_fit_setup(self):
        self._factor = random.random()

    on_gradients = NeedsTheEpochsStart.on_gradients


@fails("resume", "without pickle")
class SavesAnObject(Damp):
    def state_dict(self):
        return {"steps": self._steps, "generator": random.Random(0)}


@pytest.mark.parametrize("fault", fails.cases)
def test_a_fault_fails_its_check(fault):
    assert_fails_without_a_trace(*fault)


class Head:
    """Trains a random module of its own."""

    def __init__(self):
        self._head = nn.Linear(3, 3)

    @hookimpl
    def get_modules(self):
        self._head.reset_parameters()
        return {"head": self._head}

    @hookimpl(wrapper=True)
    def run_forward(self, state):
        output = yield
        if not state.training:
            return output
        return output.replace(loss=output.loss + self._head(output.prediction).square().mean())


class LeavesSavingToTheCore(SavesNothing):
    stateless = False


@pytest.mark.parametrize("factory", [Damp, Head, LeavesSavingToTheCore])
def test_a_sound_plugin_passes(factory):
    check_plugin(factory)
