"""fp16 beside the plugins that an overflow or a scaled gradient would mislead."""

import pytest
import torch
import torch.nn.functional as F

from hookfit import fit, hookimpl
from hookfit_recipes import EMA, Clip
from hookfit_schedulers import OneCycle, Schedule, WarmupCosine
from hookfit_speed import AMP
from reference import adam, assert_same_weights, make_batches, make_model, sgd


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def overflowing(batches, step):
    """At `step` the loss is finite, and its scaled gradient is too large for fp16."""
    return [(x, y, 1e6 if index == step else 1.0) for index, (x, y) in enumerate(batches, 1)]


def forward(model, batch):
    x, y, factor = batch
    return F.cross_entropy(model(x), y) * factor


@pytest.mark.parametrize("schedule", [Schedule(decay), WarmupCosine(), OneCycle()])
def test_an_overflow_leaves_weights_learning_rate_and_ema_as_they_were(schedule):
    amp, ema, seen, skips = AMP("fp16", init_scale=1024), EMA(0.5), [], []

    @hookimpl
    def on_save_point(state):
        [optimizer] = state.optimizers
        parts = {
            "weights": state.model[0].weight,
            "moments": optimizer.state[state.model[0].weight]["exp_avg"],
            "lr": torch.tensor(optimizer.param_groups[0]["lr"]),
            "ema": ema.weights["0.weight"],
        }
        seen.append({name: value.tolist() for name, value in parts.items()})

    @hookimpl
    def on_step_end(skipped):
        skips.append(skipped)

    data = overflowing(make_batches(*[4] * 6), 3)
    plugins = [schedule, ema, on_save_point, on_step_end, amp]
    fit(make_model(), data, forward=forward, optimizer=adam, plugins=plugins)
    assert skips == [False, False, True, False, False, False]
    assert amp.scale == 512
    assert seen[2] == seen[1]
    assert all(seen[3][name] != seen[2][name] for name in seen[2])


@pytest.mark.parametrize("order", [1, -1])
def test_clipping_acts_on_unscaled_gradients(order):
    data, expected, norms = overflowing(make_batches(*[4] * 6), 3), make_model(), []
    optimizer, scaler = sgd(expected), torch.amp.GradScaler("cpu", init_scale=1024)
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = forward(expected, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.8).item())
        scaler.step(optimizer)
        scaler.update()
    del norms[2]
    assert min(norms) < 0.8 < max(norms)

    plugins = [Clip(0.8), AMP("fp16", init_scale=1024)][::order]
    state = fit(make_model(), data, forward=forward, optimizer=sgd, plugins=plugins)
    assert_same_weights(state.model, expected)
    assert state.history[-1]["train/grad_norm"] == pytest.approx(sum(norms) / 5)
