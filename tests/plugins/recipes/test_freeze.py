from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, evaluate, fit, hookimpl, snapshot
from hookfit_recipes import Freeze
from reference import StopAt, assert_same_weights, make_batches, timeless

DATA = make_batches(4, 4)


def make_model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False))
    layers = {"body": body, "body2": nn.Linear(8, 8), "act": nn.Tanh(), "head": nn.Linear(8, 3)}
    return nn.Sequential(OrderedDict(layers))


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)


def train(*plugins, model=None, **options):
    options = {"optimizer": adamw, "val": DATA, "epochs": 3, "progress": False, **options}
    return fit(model or make_model(), DATA, plugins=plugins, **options)


def unchanged(model):
    start = make_model().state_dict()
    return {name for name, value in model.state_dict().items() if torch.equal(value, start[name])}


@pytest.mark.parametrize("thaw_epoch", [None, 1, 2, 3])
def test_it_matches_a_hand_written_loop(thaw_epoch):
    model = make_model()
    optimizer = adamw(model)
    for epoch in (1, 2, 3):
        thawed = epoch >= (thaw_epoch or 9)
        model.body.requires_grad_(thawed).train(thawed)
        for x, y in DATA:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    state = train(Freeze("body", thaw_epoch), val_every_steps=1)
    assert_same_weights(state.model, model)
    assert all(each.requires_grad for each in state.model.parameters())
    assert all(each.training for each in state.model.modules())


def test_statistics_are_frozen_with_all_of_their_layers_parameters():
    assert unchanged(train(Freeze("*.bias")).model) == {
        f"{layer}.bias" for layer in ("body.0", "body.1", "body2", "head")
    }
    found = unchanged(train(Freeze(["body.1.weight", "body.?.bias", "body.2"])).model)
    assert found == {n for n in make_model().state_dict() if "body." in n} - {"body.0.weight"}


@pytest.mark.parametrize("stop", range(1, 6))
def test_it_resumes_exactly(stop):
    freeze = Freeze("body", thaw_epoch=2)
    unbroken, resumed = train(freeze), train(freeze, resume=snapshot(train(freeze, StopAt(stop))))
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_ones_thaw_layer_by_layer(order):
    seen = []

    @hookimpl
    def on_epoch_end(state):
        model = state.model
        trained = [each.weight.grad is not None for each in (model.body[1], model.body2)]
        seen.append((*trained, model.body[1].training))

    train(*[Freeze("body*", 2), Freeze("body", 3)][::order], on_epoch_end)
    assert seen == [(False, False, False), (False, True, False), (True, True, True)]


def test_what_the_caller_froze_stays_frozen():
    model = make_model()
    model.body[0].requires_grad_(False)
    model.body[2].eval()
    train(Freeze("body", 2), model=model)
    assert {name[:6] for name in unchanged(model)} == {"body.0", "body.2"}
    assert not model.body[0].weight.requires_grad
    assert not model.body[2].training


def test_tied_lazy_and_compiled_layers():
    tied, last = nn.Linear(6, 6), nn.Linear(6, 6)
    last.weight = tied.weight
    inner = torch.compile(nn.Sequential(last), backend="eager")
    model = nn.Sequential(tied, inner, nn.LazyLinear(3))
    before = tied.weight.clone()
    with torch.compiler.set_stance("force_eager"):
        train(Freeze(["1.0.weight", "2"]), model=model)
    assert torch.equal(tied.weight, before)
    assert model[2].weight.grad is None
    assert last.bias.grad is not None


def test_evaluate_ignores_it():
    assert evaluate(make_model(), DATA, plugins=[Freeze("other")], progress=False)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model: Freeze(model.body), "holds no names"),
        (lambda model: Freeze("body", "head"), "Several patterns go in a list"),
        (lambda model: Freeze("body", 0), "thaw_epoch=0"),
        (lambda model: train(Freeze(["body", "haed"]), model=model), "Did you mean 'head'"),
        (lambda model: train(Freeze("act"), model=model), "matches no parameter"),
        (lambda model: train(Freeze("*", 2), model=model), "nothing to train"),
        (
            lambda model: train(Freeze("body", 2), model=model, optimizer=adamw(model.head)),
            "would thaw nothing",
        ),
    ],
)
def test_mistakes_leave_the_model_as_it_was(run, message):
    model = make_model()
    with pytest.raises(UsageError, match=message):
        run(model)
    assert all(each.requires_grad for each in model.parameters())
    assert all(each.training for each in model.modules())
