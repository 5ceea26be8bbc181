import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from hookfit import fit, hookimpl
from reference import joined, make_batches, make_model


def test_modes_follow_the_split():
    modes = []

    @hookimpl
    def on_batch_end(state):
        modes.append((state.split, state.model[2].training, torch.is_grad_enabled()))

    data = make_batches(4)
    fit(make_model(dropout=0.5), data, val=data, epochs=2, plugins=[on_batch_end], progress=False)
    assert modes == [("train", True, True), ("val", False, False)] * 2


def test_a_frozen_batch_norm_stays_frozen():
    model, data = make_model(norm=True), make_batches(4, 4)
    model[1].eval()
    fit(model, data, val=data, epochs=2, progress=False)
    assert model.training and not model[1].training
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_a_model_in_eval_mode_is_trained_and_handed_back_as_it_was():
    model = make_model(norm=True).eval()
    fit(model, make_batches(4, 4), progress=False)
    assert model[1].num_batches_tracked == 2
    assert not any(module.training for module in model.modules())


def test_named_sets_are_scored_apart():
    sets = {"near": make_batches(4, 1), "far": make_batches(3, seed=7)}
    state = fit(make_model(), make_batches(4), val=sets, progress=False)
    for name, batches in sets.items():
        x, y = joined(batches)
        expected = F.cross_entropy(state.model(x), y).item()
        assert state.history[0][f"val/{name}/loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metrics", "key"),
    [
        (lambda: {"f1": MulticlassF1Score(3)}, "val/f1"),
        (lambda: {"all": MetricCollection({"f1": MulticlassF1Score(3)})}, "val/all/f1"),
        (
            lambda: MetricCollection({"f1": MulticlassF1Score(3), "a": MulticlassAccuracy(3)}),
            "val/f1",
        ),
    ],
)
def test_torchmetrics_see_the_whole_set_and_nothing_else(metrics, key):
    val = make_batches(9, 8, 2, seed=3)
    state = fit(make_model(), make_batches(4), val=val, metrics=metrics(), epochs=2, progress=False)
    x, y = joined(val)
    expected = f1_score(y, state.model(x).argmax(1), average="macro")
    assert state.history[-1][key] == pytest.approx(expected)


def test_validation_may_take_gradients_and_fill_caches():
    class Caching(nn.Linear):
        scale = None

        def forward(self, x):
            if not self.training:
                self.scale = torch.ones(3)
            return super().forward(x) * (1 if self.scale is None else self.scale)

    def forward(model, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return slope.square().mean()

    data = make_batches(4)
    history = fit(Caching(6, 3), data, val=data, forward=forward, epochs=2, progress=False).history
    assert history[1]["val/loss"] < history[0]["val/loss"]


def test_a_forward_module_validates_in_eval_mode():
    class Forward(nn.BatchNorm1d):
        def forward(self, model, batch):
            return F.cross_entropy(super().forward(model(batch[0])), batch[1])

    forward, data = Forward(3, affine=False), make_batches(4, 4)
    fit(make_model(), data, forward=forward, val=data, progress=False)
    assert forward.training and forward.num_batches_tracked == 2
