"""What holds on the CPU holds on an accelerator, and for data that is already there."""

import io
import re
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from devices.steps import moved
from torch import nn

from hookfit import (
    NonFiniteLossError,
    UsageError,
    evaluate,
    fit,
    hookimpl,
    init,
    snapshot,
    to_device,
    train_step,
)
from reference import (
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_model,
    sgd,
    timeless,
)

both_places = pytest.mark.parametrize("resident", [False, True])


@both_places
def test_accumulation_gives_the_joined_batchs_update(device, resident):
    batches = make_batches(5, 1, 2, 4, 3)
    batches[2][1][0] = -100
    data = moved(batches, device) if resident else batches
    state = fit(make_model(), data, optimizer=sgd, accumulate=3, device=device)
    expected = hand_loop(make_model(), [joined(batches[:3]), joined(batches[3:])])
    assert_same_weights(state.model.cpu(), expected, atol=1e-6)


def masked_mean(logits, target):
    losses = F.cross_entropy(logits, target.clamp(min=0), reduction="none")
    return (losses * (target >= 0)).sum() / (target >= 0).sum()


# Each gives a loss that is NaN for a batch whose targets all are the given one.
EMPTY = {
    "ignored targets": (-100, dict),
    "label smoothing": (-100, lambda: {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}),
    "class weights": (2, lambda: {"loss": nn.CrossEntropyLoss(torch.tensor([2.0, 1.0, 0.0]))}),
    "weight=": (-1, lambda: {"loss": masked_mean, "weight": lambda batch: (batch[1] >= 0).sum()}),
}


@both_places
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", EMPTY)
def test_a_batch_of_weight_0_adds_nothing(device, name, accumulate, resident):
    target, options = EMPTY[name]
    batches = make_batches(6, 3, 6, 2, 2, 6)
    for index in (1, 2, 3):  # With accumulate=2, half of one step and the whole of the next.
        batches[index][1].fill_(target)

    def run(data, device):
        given = options() | {"optimizer": sgd, "accumulate": accumulate, "device": device}
        return fit(make_model(), data, val=data, **given)

    expected, state = (
        run(batches, "cpu"),
        run(moved(batches, device) if resident else batches, device),
    )
    assert_same_weights(state.model.cpu(), expected.model, atol=1e-6)
    for key in ("train/loss", "val/loss"):
        assert state.history[-1][key] == pytest.approx(expected.history[-1][key], rel=1e-5)


class WithItsOwnLoss(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": masked_mean(super().forward(x), labels)}


@both_places
def test_padding_adds_nothing_to_a_models_own_masked_loss(device, resident):
    batches = make_batches(3, 2, 4, 5)
    batches[0][1].fill_(-100)
    batches[3][1][1:] = -100
    data = [{"x": x, "labels": y} for x, y in (moved(batches, device) if resident else batches)]
    state = fit(WithItsOwnLoss(*make_model()), data, optimizer=sgd, accumulate=2, device=device)
    expected = hand_loop(make_model(), [joined(batches[:2]), joined(batches[2:])])
    assert_same_weights(state.model.cpu(), expected, atol=1e-6)


@both_places
def test_a_loss_that_is_not_finite_stops_the_step_before_its_update(device, resident):
    good, bad = make_batches(4, 4)
    bad[0][1, 2] = torch.nan
    good, bad = moved([good, bad], device) if resident else (good, bad)
    state = train_step(init(make_model(), optimizer=sgd, device=device), good)
    with pytest.raises(NonFiniteLossError, match="step 2"):
        train_step(state, bad, good)
    assert_same_weights(state.model, hand_loop(make_model().to(device), moved([good], device)))


def test_a_hook_that_reads_scalars_leaves_the_check_and_the_means_as_they_were(device):
    @hookimpl
    def on_gradients(state):
        bias = state.model[0].bias.detach()
        assert state.read_scalars(bias[0], bias.argmax()) == [bias[0].item(), bias.argmax().item()]

    def run(*plugins):
        return fit(make_model(), batches, accumulate=2, device=device, plugins=plugins)

    batches = moved(make_batches(4, 2, 3), device)
    assert timeless(run(on_gradients).history) == timeless(run().history)
    batches[2][0].fill_(torch.nan)
    with pytest.raises(NonFiniteLossError, match="step 2"):
        run(on_gradients)


def test_copies_to_mps_and_to_the_cpu_block():
    """A non-blocking copy to MPS can read its source after that was freed."""

    class Batch:
        def to(self, device, non_blocking=False):
            return {"non_blocking": non_blocking}

    class Recording(torch.Tensor):
        to = Batch.to

    for batch in (Batch(), torch.ones(1).as_subclass(Recording)):
        for name in ("cpu", "mps", "cuda", "xpu"):
            (asked,) = to_device([batch], torch.device(name))
            assert asked == {"non_blocking": name in ("cuda", "xpu")}


def test_targets_on_the_device_are_checked(device):
    x, y = moved(make_batches(4), device)[0]
    with pytest.raises(UsageError, match="neither class indices nor class probabilities"):
        fit(make_model(), [(x, x[:, :3])], device=device)
    with pytest.raises(UsageError, match="weight= returned"):
        fit(make_model(), [(x, y)], weight=lambda batch: -batch[1].sum() - 1, device=device)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("check_finite", [False, True])
def test_the_bar_shows_the_loss(device, check_finite, monkeypatch):
    @hookimpl
    def on_step_end():
        time.sleep(0.11)  # The bar is drawn ten times a second.

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    options = {"device": device, "check_finite": check_finite, "plugins": [on_step_end]}
    fit(make_model(), moved(make_batches(4, 4, 4, 4), device), **options)
    assert re.search(r", loss \d", terminal.getvalue())


def test_the_speed_includes_the_time_that_the_device_still_needs(device, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device=None: time.sleep(0.5))
    state = fit(make_model(), make_batches(4, 4), device=device, check_finite=False)
    assert state.history[-1]["samples_per_s"] <= 8 / 0.5


class MovesInPlace:
    """A batch like PyTorch Geometric's: its `to` changes the object itself."""

    def __init__(self, x, y):
        self.tensors = {"x": x, "y": y}

    def to(self, device):
        self.tensors.update({key: each.to(device) for key, each in self.tensors.items()})
        return self


def test_the_callers_batches_stay_where_they_are(device):
    from transformers import BatchEncoding

    def forward(model, batch):
        tensors = getattr(batch, "tensors", batch)
        return F.cross_entropy(model(tensors["x"]), tensors["y"])

    first, second = make_batches(4, 4)
    own, encoding = MovesInPlace(*first), BatchEncoding(dict(zip("xy", second, strict=True)))
    options = {"forward": forward, "weight": lambda batch: 4, "optimizer": sgd, "device": device}
    state = fit(make_model(), [own, encoding], **options)
    assert all(each.is_cpu for each in (*own.tensors.values(), *encoding.values()))
    assert_same_weights(state.model.cpu(), hand_loop(make_model(), [first, second]), atol=1e-6)


def test_evaluation_on_the_device_agrees_with_the_cpu(device):
    batches = make_batches(4, 1, 3)
    expected = evaluate(make_model(), batches)["loss"]
    found = evaluate(make_model(), moved(batches, device), device=device)["loss"]
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_snapshot_holds_nothing_on_the_device(device):
    state = fit(make_model(norm=True), moved(make_batches(4, 4), device), device=device)
    tensors = [
        each for each in torch.utils._pytree.tree_leaves(snapshot(state)) if torch.is_tensor(each)
    ]
    assert tensors and all(each.is_cpu for each in tensors)
