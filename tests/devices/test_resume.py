"""After a resume everything is where it was, and every device draws what it would have drawn."""

import pytest
import torch
from torch import nn

from hookfit import ResumeWarning, fit, hookimpl, snapshot
from hookfit_distill import Distill
from reference import StopAt, adam, assert_same_weights, make_batches, make_model

BATCHES = make_batches(4, 4, 4, 4)


def assert_resumes_exactly(run):
    """`run(seed, *plugins, **options)` trains on BATCHES."""
    resumed = run(1, resume=snapshot(run(0, StopAt(2))))
    assert_same_weights(resumed.model, run(0).model)
    return resumed


class OnTwoDevices(nn.Module):
    """Each half has dropout. The batch arrives on the device of the first."""

    def __init__(self, seed, first, second):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3)).to(first)
        self.second = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 3)).to(second)

    def forward(self, x):
        return self.second(self.first(x).to(self.second[1].weight.device)).to(x.device)


@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_a_model_on_two_devices(device, starts_on_cpu):
    places = ("cpu", device) if starts_on_cpu else (device, "cpu")

    def run(seed, *plugins, **options):
        model = OnTwoDevices(seed, *places)
        return fit(model, BATCHES, optimizer=adam, val=BATCHES, plugins=plugins, **options)

    model = assert_resumes_exactly(run).model
    assert (model.first[0].weight.device.type, model.second[1].weight.device.type) == places


class Noise:
    """A plugin with state on the device and on the CPU, which it loads as it is given."""

    def __init__(self, device):
        self.saved = {"sum": torch.zeros(6, device=device), "count": torch.zeros(1)}

    @hookimpl
    def transform_batch(self, batch):
        self.saved["sum"] = self.saved["sum"] + torch.randn_like(self.saved["sum"])
        self.saved["count"] = self.saved["count"] + torch.ones(1)
        return batch[0] + self.saved["sum"] / self.saved["count"].item(), batch[1]

    def state_dict(self):
        return self.saved

    def load_state_dict(self, saved):
        self.saved = saved


def test_a_plugins_tensors_come_back_where_they_were(device):
    def run(seed, *plugins, **options):
        plugins = [Noise(device), *plugins]
        return fit(make_model(seed), BATCHES, device=device, plugins=plugins, **options)

    assert_resumes_exactly(run)


class Recurrent(nn.Module):
    """It carries a tensor from batch to batch in a plain attribute."""

    def __init__(self, seed):
        super().__init__()
        self.net, self.carried = make_model(seed), None

    def forward(self, x):
        x = x if self.carried is None else x + self.carried
        self.carried = x.mean(0).detach()
        return self.net(x)


def test_a_models_attribute_comes_back_where_it_was(device):
    def run(seed, *plugins, **options):
        return fit(Recurrent(seed), BATCHES, device=device, plugins=plugins, **options)

    assert assert_resumes_exactly(run).model.carried.device.type == device


def test_a_teacher_that_shares_a_layer_with_the_student_is_moved_whole(device):
    student, teacher = make_model(), make_model(1)
    teacher[0] = student[0].requires_grad_(False)
    fit(student, BATCHES, device=device, plugins=[Distill(teacher)])
    assert {each.device.type for each in teacher.parameters()} == {device}


@pytest.mark.parametrize("draws", [False, True])
def test_validation_sets_the_generator_only_if_it_drew_from_it(device, draws, monkeypatch):
    """On CUDA, setting even the same state makes cuDNN reseed the dropout inside an RNN."""

    @hookimpl
    def on_batch_end(state):
        if draws and not state.training:
            torch.rand(1, device=device)

    model, module, calls = make_model(dropout=0.3), torch.get_device_module(device), []
    monkeypatch.setattr(module, "set_rng_state", lambda *given: calls.append(given))
    fit(model, BATCHES, val=BATCHES, device=device, plugins=[on_batch_end])
    assert len(calls) == draws


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(6, 3, num_layers=2, dropout=0.5)

    def forward(self, x):
        return self.rnn(x)[0]


def test_a_warning_says_that_cudnns_dropout_cannot_be_saved(device, monkeypatch):
    saved = snapshot(fit(Stacked(), BATCHES, device=device, plugins=[StopAt(2)]))
    if device != "cuda":  # The stand-in has no cuDNN.
        fit(Stacked(), BATCHES, device=device, resume=saved)
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    with pytest.warns(ResumeWarning, match="cuDNN keeps the dropout state of the RNN 'rnn'"):
        fit(Stacked(), BATCHES, device=device, resume=saved)
