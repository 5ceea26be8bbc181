from functools import partial

import pytest
import torch
from torch import nn

from hookfit import fit, hookimpl, plugin, snapshot
from hookfit_speed import FusedOptimizer
from reference import assert_same_weights, hand_loop, make_batches, make_model, sgd

DATA = make_batches(4, 4, 3)


class Flags(list):
    """Whether the first group was fused in each step."""

    @hookimpl(wrapper=True)
    def run_optimizer(self, state):
        self.append(bool(state.optimizers[0].param_groups[0].get("fused")))
        return (yield)


def train(model, optimizer, *plugins, data=DATA):
    return fit(model, data, optimizer=optimizer, epochs=2, plugins=plugins, progress=False)


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.Adam, amsgrad=True),
        torch.optim.AdamW,
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        torch.optim.Adagrad,
    ],
)
def test_the_weights_are_those_of_torchs_fused_optimizer(kind):
    state = train(make_model(), lambda m: kind(m.parameters()), FusedOptimizer(), flags := Flags())
    expected = hand_loop(make_model(), DATA, lambda m: kind(m.parameters(), fused=True), epochs=2)
    assert_same_weights(state.model, expected)
    assert flags == [True] * 6
    assert snapshot(state)["optimizers"][0]["param_groups"][0]["fused"] is None


class OwnStep(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.Adam, fused=False),
        partial(torch.optim.Adam, foreach=True),
        torch.optim.RMSprop,
        OwnStep,
    ],
)
def test_other_optimizers_are_left_alone(kind):
    train(make_model(), lambda m: kind(m.parameters()), FusedOptimizer(), flags := Flags())
    assert flags == [False] * 6


def test_sparse_gradients_are_not_fused():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True))
    data = [(torch.arange(4), torch.arange(4) % 3)]
    train(model, sgd, FusedOptimizer(), flags := Flags(), data=data)
    assert flags == [False] * 2


def test_a_gradient_in_another_layout_is_not_fused():
    @hookimpl
    def on_gradients(state):
        weight = state.model[0].weight
        weight.grad = weight.grad.t().contiguous().t()

    state = train(make_model(), sgd, FusedOptimizer(), on_gradients)
    assert_same_weights(state.model, hand_loop(make_model(), DATA, sgd, epochs=2))


def test_sgd_starts_the_momentum_of_a_thawed_layer_unfused():
    def run(*plugins):
        return train(make_model(), sgd, plugin("freeze", patterns="0.*", thaw_epoch=2), *plugins)

    assert_same_weights(run(FusedOptimizer(), flags := Flags()).model, run().model, atol=1e-6)
    assert flags == [True, True, True, False, True, True]
