"""Every part of the loss is the same however a batch is split."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import Output, fit
from hookfit_distill import Distill
from reference import assert_same_weights, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def network(layer, width):
    torch.manual_seed(width)
    return nn.Sequential(layer(6, width), nn.Tanh(), layer(width, 3)).double()


def assert_split_invariant(layer, x, y, options=None, **arguments):
    def train(sizes):
        plugin = Distill(network(layer, 9), features={"1": "1", "2": "2"}, **options or {})
        data = list(zip(x.split(sizes), y.split(sizes), strict=True))
        return run(network(layer, 4), data, epochs=2, accumulate=3, plugins=[plugin], **arguments)

    whole, split = train([10]), train([1, 2, 7])
    assert_same_weights(whole.model, split.model, atol=1e-10)
    assert_same_weights(whole.modules["distill"], split.modules["distill"], atol=1e-10)
    for key in ("train/loss", "train/soft_loss", "train/hard_loss", "train/feature_loss"):
        assert split.history[-1][key] == pytest.approx(whole.history[-1][key])


def labelled(*positions, ignored=-100):
    torch.manual_seed(0)
    x, y = torch.randn(10, 6, *positions).double(), torch.randint(3, (10, *positions))
    y[torch.rand(y.shape) < 0.3] = ignored
    y[0] = ignored  # A micro-batch with nothing to count.
    return x, y


LAYERS = {
    (): nn.Linear,
    (5,): functools.partial(nn.Conv1d, kernel_size=1),
    (3, 3): functools.partial(nn.Conv2d, kernel_size=1),
}


@pytest.mark.parametrize("positions", LAYERS, ids=str)
@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="sum"),
        nn.CrossEntropyLoss(reduction="none"),
        functools.partial(F.cross_entropy, ignore_index=255),
    ],
    ids=["plain", "weighted", "sum", "none", "255"],
)
def test_class_targets(positions, loss):
    x, y = labelled(*positions, ignored=255 if isinstance(loss, functools.partial) else -100)
    assert_split_invariant(LAYERS[positions], x, y, loss=loss)


@pytest.mark.parametrize("positions", LAYERS, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MSELoss])
def test_float_targets(positions, loss, reduction):
    x, _ = labelled(*positions)
    options = {"divergence": "mse"} if loss is nn.MSELoss else {}
    y = x[:, :3].softmax(1)
    assert_split_invariant(LAYERS[positions], x / 4, y, options, loss=loss(reduction=reduction))


def tagged(batch):
    return (batch[1] != -100).sum()


def tag(model, batch):
    prediction = model(batch[0])
    return Output(F.cross_entropy(prediction.mT, batch[1]), prediction, batch[1])


def test_own_forward_with_its_weight():
    x, y = labelled(5)
    assert_split_invariant(nn.Linear, x.mT, y, forward=tag, weight=tagged)


def test_a_later_batch_as_long_as_there_are_classes():
    x, y = labelled(5)
    data = [(x.mT, y), (x.mT[:, :3], y[:, :3])]
    found, told = (
        run(network(nn.Linear, 4), data, forward=tag, weight=tagged, plugins=[plugin]).model
        for plugin in (Distill(network(nn.Linear, 9), class_dim=each) for each in (None, -1))
    )
    assert_same_weights(found, told)


def test_all_padding_gives_zero_even_where_the_batch_has_weight():
    x, y = labelled(5)
    student = network(nn.Linear, 4)
    before, plugin = copy.deepcopy(student), Distill(network(nn.Linear, 9), features={"1": "1"})
    state = run(student, [(x.mT[:1], y[:1])], forward=tag, weight=lambda batch: 1, plugins=[plugin])
    assert state.history[0]["train/loss"] == 0
    assert_same_weights(student, before)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_class_weights_and_sums_apply_to_the_soft_part(reduction):
    x, y = labelled()
    x, y = x[y >= 0], y[y >= 0]
    student, teacher = network(nn.Linear, 4), network(nn.Linear, 9)
    rows = F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="none").sum(1)
    total = (rows * CLASS_WEIGHTS[y]).sum()
    expected = total / CLASS_WEIGHTS[y].sum() if reduction == "mean" else total
    gradient = torch.autograd.grad(expected, student[0].weight)[0]
    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=reduction)
    run(student, [(x, y)], loss=loss, plugins=[Distill(teacher, 1, 1)])
    torch.testing.assert_close(student[0].weight.grad, gradient)
