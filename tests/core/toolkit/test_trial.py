"""After a Trial, a program goes on exactly as if the trial had not been made."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit.toolkit import Trial


class Restless(nn.Module):
    """Its forward pass changes every kind of state that a module can have."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, max_norm=0.5)
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3))
        self.average = nn.Parameter(torch.ones(4), requires_grad=False)
        self.assigned = nn.Parameter(torch.ones(4), requires_grad=False)
        self.total, self.array = torch.zeros(()), np.zeros(2)
        self.calls, self.seen, self.noise = 0, [], np.random.default_rng(0)

    def forward(self, tokens):
        features = self.embed(tokens)
        self.calls += 1
        self.seen.append(len(tokens))
        self.array += 1
        self.total += 1
        self.average.data.lerp_(features.detach().mean(0), 0.1)
        self.assigned.data = self.assigned.data * 0.9
        counts = self.calls + len(self.seen) + self.total + self.array[0]
        scale = 1 + counts / 100 + self.noise.random() + random.random()
        return self.body((features * scale).sin() * self.average * self.assigned)


def program(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    model = Restless()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = TensorDataset(torch.randint(9, (12,)), torch.randint(3, (12,)))
    loader = DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))
    steps = 0

    def epoch():
        nonlocal steps
        for x, y in loader:
            steps += 1
            (F.cross_entropy(model(x), y) * steps).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    return model, optimizer, epoch


@pytest.mark.parametrize("copy_on_write", [False, True])
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_training_goes_on_as_if_there_had_been_no_trial(copy_on_write, epochs_before):
    ends = []
    for tries in (False, True):
        model, optimizer, epoch = program()
        for _ in range(epochs_before):
            epoch()
        if tries:
            with Trial(epoch, copy_on_write=copy_on_write):
                epoch()
                model.eval().requires_grad_(False)
        epoch()
        ends.append((model.state_dict(), optimizer.state_dict()["state"], torch.rand(1)))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_gradients_and_dtypes_come_back_after_an_error():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(torch.randn(3, 2)).square().sum().backward()
    gradient, before = model[0].weight.grad, copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), Trial(model):
        assert model[0].weight.grad is None
        model.double()(torch.randn(3, 2).double()).sum().backward()
        raise KeyError
    assert model[0].weight.grad is gradient
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_sparse_optimizer_state_comes_back():
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(row):
        optimizer.zero_grad()
        model(torch.tensor([row])).sum().backward()
        optimizer.step()

    step(1)
    before = optimizer.state[model.weight]["momentum_buffer"].to_dense()
    with Trial(optimizer):
        step(3)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"].to_dense(), before)


def test_an_object_can_be_kept_later_and_eval_mode_is_undone():
    model, late = nn.Sequential(nn.Dropout(), nn.Dropout().eval()), nn.Linear(1, 1)
    bias = late.bias.item()
    with Trial(model) as trial:
        trial.keep(late)
        trial.eval(model)
        nn.init.constant_(late.bias, 7)
        assert not model[0].training
    assert (late.bias.item(), model[0].training, model[1].training) == (bias, True, False)
