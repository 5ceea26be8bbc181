"""Promises 1 to 3, as properties."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hookfit import accuracy, evaluate, fit, hookimpl, snapshot
from hookfit_speed import MicroBatch
from reference import (
    Records,
    StopAt,
    adam,
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    sgd,
    timeless,
)

cadences = st.none() | st.integers(1, 5)


class Augmented(Dataset):
    """Draws from torch's, Python's and NumPy's global generators."""

    def __init__(self, samples):
        self.x, self.y = make_tensors(samples)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) * 0.1 + random.random() + np.random.rand()
        return self.x[index] + noise, self.y[index]


def noisy_setup(batch_size, own_generator, seed=0):
    model = make_model(seed, dropout=0.3, norm=True)
    random.seed(seed)
    np.random.seed(seed)
    generator = torch.Generator().manual_seed(seed) if own_generator else None
    data = DataLoader(Augmented(24), batch_size, shuffle=True, generator=generator)
    val = DataLoader(Augmented(6), 4, shuffle=True, generator=generator)
    return model, data, val


@hookimpl(specname="on_record")
def logger_that_draws():
    torch.rand(1), random.random(), np.random.rand()


@given(
    batch_size=st.sampled_from([2, 4, 5, 7, 24]),
    epochs=st.integers(1, 3),
    own_generator=st.booleans(),
    validate=st.booleans(),
    val_every=cadences,
    log_every=cadences,
    optimizer=st.sampled_from([sgd, adam]),
)
def test_same_as_your_own_loop(
    batch_size, epochs, own_generator, validate, val_every, log_every, optimizer
):
    expected, data, _ = noisy_setup(batch_size, own_generator)
    hand_loop(expected, data, optimizer, epochs=epochs)
    next_draw = torch.rand(1)

    model, data, val = noisy_setup(batch_size, own_generator)
    fit(
        model,
        data,
        optimizer=optimizer,
        epochs=epochs,
        val=val if validate else None,
        val_every_steps=val_every if validate else None,
        log_every_steps=log_every,
        metrics={"acc": accuracy},
        plugins=[logger_that_draws],
        progress=False,
    )
    assert_same_weights(model, expected)
    assert torch.rand(1) == next_draw


@given(
    batch_size=st.sampled_from([4, 5, 7]),
    accumulate=st.integers(1, 3),
    stops=st.sets(st.integers(1, 6), min_size=1, max_size=3),
    own_generator=st.booleans(),
    val_every=cadences,
    log_every=cadences,
)
def test_same_after_a_stop(batch_size, accumulate, stops, own_generator, val_every, log_every):
    def run(seed, plugins, resume=None):
        model, data, val = noisy_setup(batch_size, own_generator, seed)
        return fit(
            model,
            data,
            optimizer=adam,
            val=val,
            epochs=3,
            accumulate=accumulate,
            val_every_steps=val_every,
            log_every_steps=log_every,
            plugins=plugins,
            resume=resume,
            progress=False,
        )

    unbroken_records, records = Records(), Records()
    unbroken = run(0, [unbroken_records])
    saved = None
    for seed, stop in enumerate(sorted(stops)):
        saved = snapshot(run(seed, [records, StopAt(stop)], saved))
    resumed = run(99, [records], saved)

    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert timeless(records) == timeless(unbroken_records)


@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=8),
    accumulate=st.integers(1, 5),
    masked=st.sets(st.integers(1, 30), max_size=12),
    class_weights=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.1]),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_same_however_a_batch_is_split(
    sizes, accumulate, masked, class_weights, smoothing, reduction
):
    x, y = make_tensors(sum(sizes), dtype=torch.float64)
    y[[index for index in masked if index < len(y)]] = -100
    parts = list(zip(x.split(sizes), y.split(sizes), strict=True))
    whole = [joined(parts[at : at + accumulate]) for at in range(0, len(parts), accumulate)]
    weight = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64) if class_weights else None
    loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    options = {"loss": loss, "metrics": {"acc": accuracy}, "progress": False}

    model = make_model(dtype=torch.float64)
    state = fit(model, parts, optimizer=sgd, accumulate=accumulate, epochs=2, **options)
    scores = evaluate(model, parts, **options)

    # With every target masked, torch's own smoothed loss has a NaN gradient.
    def loss_or_nothing(prediction, target):
        return loss(prediction, target) if (target != -100).any() else prediction.sum() * 0

    expected = hand_loop(make_model(dtype=torch.float64), whole, loss=loss_or_nothing, epochs=2)
    assert_same_weights(model, expected, atol=1e-9)
    assert state.step == 2 * len(whole)
    kept = y != -100
    mean_loss = nn.CrossEntropyLoss(weight, label_smoothing=smoothing)(model(x), y).item()
    right = (model(x).argmax(1) == y)[kept].double().mean().item()
    torch.testing.assert_close(scores, {"loss": mean_loss, "acc": right}, rtol=0, atol=1e-6)


def _masked_mean(scores, y):
    return F.cross_entropy(scores, y, reduction="none").sum() / (y != -100).sum().clamp(min=1)


MEANS = {"masked": _masked_mean, "squares": lambda scores, y: scores.square().mean()}
MIXING = {
    "pairs": lambda scores, y: -F.logsigmoid(scores - scores.roll(1, 0)).mean(),
    "negatives": lambda scores, y: F.cross_entropy(scores @ scores.T, torch.arange(len(y))),
    "dice": lambda scores, y: 1 - (scores.sigmoid()[:, 0] * (y > 0)).sum() / scores.exp().sum(),
    "root": lambda scores, y: scores.square().mean().sqrt(),
}


@given(
    name=st.sampled_from([*MEANS, *MIXING]),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    piece=st.integers(1, 4),
    masked=st.sets(st.integers(1, 30), max_size=20),
)
def test_same_however_a_batch_is_split_with_a_loss_of_ones_own(name, sizes, piece, masked):
    """A warning is an error here. Only the user's own cuts may change a loss that mixes samples."""
    loss = (MEANS | MIXING)[name]
    x, y = make_tensors(sum(sizes), dtype=torch.float64)
    y[[index for index in masked if index < len(y)]] = -100
    data = list(zip(x.split(sizes), y.split(sizes), strict=True)) if name in MEANS else [(x, y)]
    options = {"loss": loss, "plugins": [MicroBatch(piece)], "progress": False}

    model = make_model(dtype=torch.float64)
    state = fit(model, data, val=data, optimizer=sgd, accumulate=len(data), epochs=2, **options)

    expected = hand_loop(make_model(dtype=torch.float64), [(x, y)], loss=loss, epochs=2)
    assert_same_weights(model, expected, atol=1e-9)
    first = loss(make_model(dtype=torch.float64)(x), y).item()
    last = loss(model(x), y).item()
    found = state.history[0]["train/loss"], state.history[-1]["val/loss"]
    assert (*found, evaluate(model, data, **options)["loss"]) == pytest.approx((first, last, last))


def test_validation_cadence_leaves_the_weights_alone():
    def run(**options):
        model = make_model(dropout=0.5)
        return fit(model, make_loader(shuffle=True), epochs=2, progress=False, **options).model

    never = run()
    assert_same_weights(run(val=make_loader(8)), never)
    assert_same_weights(run(val=make_loader(8), val_every_steps=1), never)


def test_the_default_optimizer_is_fused_adam():
    data = make_batches(4, 4, 4)
    model = fit(make_model(), data, progress=False).model
    expected = hand_loop(
        make_model(), data, lambda model: torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    )
    assert_same_weights(model, expected)
