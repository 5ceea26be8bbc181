"""Whatever watches `optimizer.step()` sees each one, also if it starts to watch in mid-run."""

import functools
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hookfit import init, train_step
from reference import make_batches, make_model, sgd

(BATCH,) = make_batches(4)


def started():
    state = train_step(init(make_model(), optimizer=sgd), BATCH)
    return state, state.optimizers[0]


def take_steps(state, count=3):
    return functools.reduce(train_step, [BATCH] * count, state)


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_step_hooks(register):
    (state, optimizer), calls = started(), []
    with register(optimizer, lambda *_: calls.append(1)):
        take_steps(state)
    assert len(calls) == 3


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_step(scheduled, on_class, monkeypatch):
    (state, optimizer), calls = started(), []
    if scheduled and not on_class:
        StepLR(optimizer, 1)
        state = take_steps(state)
    owner = type(optimizer) if on_class else optimizer
    original = owner.step

    @functools.wraps(original)
    def step(*arguments):
        calls.append(1)
        return original(*arguments)

    monkeypatch.setattr(owner, "step", step)
    if scheduled and on_class:
        StepLR(optimizer, 1)
    take_steps(state)
    assert len(calls) == 3


def test_a_scheduler_knows_that_the_optimizer_has_stepped():
    state, optimizer = started()
    schedule = StepLR(optimizer, 1)
    take_steps(state)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


def test_the_profiler_gets_its_label():
    state, _ = started()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        take_steps(state)
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 3
