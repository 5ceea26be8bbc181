"""A learning rate that an on_fit_start hook sets at a resume."""

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from hookfit import HookfitWarning, ResumeWarning, fit, hookimpl, snapshot
from hookfit_schedulers import OneCycle, Plateau, Schedule, WarmupCosine
from reference import StopAt, make_batches, make_model, sgd

DATA = make_batches(4, 4, 4, 4)


def train(*plugins, steps=16, optimizer=sgd, **options):
    """The run's snapshot, and the rate of each of its steps."""
    rates = []

    @hookimpl
    def on_gradients(state):
        rates.append(float(state.optimizers[0].param_groups[0]["lr"]))

    options |= {"steps": steps, "optimizer": optimizer, "progress": False}
    return snapshot(fit(make_model(), DATA, plugins=[*plugins, on_gradients], **options)), rates


def set_rate(change, **marks):
    @hookimpl(**marks)
    def on_fit_start(state):
        group = state.optimizers[0].param_groups[0]
        group["lr"] = change(group["lr"])

    return on_fit_start


def hold_then_decay(optimizer):
    parts = [lrs.ConstantLR(optimizer, 1.0), lrs.CosineAnnealingLR(optimizer, 10)]
    return lrs.SequentialLR(optimizer, parts, [9])


FALLING = {
    "warmup-cosine": lambda: WarmupCosine(2, 0.1),
    "one-cycle": lambda: OneCycle(pct_start=0.2),
    "lambda by epoch": lambda: Schedule(lrs.LambdaLR, "epoch", lr_lambda=lambda n: 0.5**n),
    "restarts": lambda: Schedule(lrs.CosineAnnealingWarmRestarts, T_0=20),
    "sequence": lambda: Schedule(hold_then_decay),
    "step": lambda: Schedule(lrs.StepLR, step_size=3),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", FALLING)
def test_the_rest_of_the_curve_is_scaled_and_a_later_resume_keeps_that(name, order):
    make, lower = FALLING[name], set_rate(lambda rate: rate / 10, tryfirst=True)
    unbroken = train(make())[1]
    saved = train(make(), StopAt(6))[0]
    lowered = train(*[make(), lower][::order], resume=saved)[1]
    assert lowered == pytest.approx([rate / 10 for rate in unbroken[6:]], rel=1e-9)

    saved, first = train(*[make(), lower][::order], StopAt(8), resume=saved)
    assert first + train(make(), resume=saved)[1] == lowered
    again = train(make(), lower, resume=saved)[1]
    assert again == pytest.approx([rate / 100 for rate in unbroken[8:]], rel=1e-9)


def test_schedulers_that_scale_the_rate_give_the_hand_written_loops_rates():
    def make():
        return Schedule(lrs.ExponentialLR, gamma=0.9), Schedule(lrs.LinearLR, total_iters=9)

    optimizer, expected = sgd(make_model()), []
    schedulers = lrs.ExponentialLR(optimizer, 0.9), lrs.LinearLR(optimizer, total_iters=9)
    for step in range(16):
        if step == 6:
            optimizer.param_groups[0]["lr"] = 0.003
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    saved = train(*make(), StopAt(6))[0]
    assert train(set_rate(lambda _: 0.003), *make(), resume=saved)[1] == expected[6:]


@pytest.mark.parametrize("rate", [0.001, 0.06])
def test_a_rate_set_during_the_warmup_is_the_peak(rate):
    unbroken = train(WarmupCosine(8))[1]
    saved = train(WarmupCosine(8), StopAt(2))[0]
    found = train(WarmupCosine(8), set_rate(lambda _: rate), resume=saved)[1]
    assert found == pytest.approx([rate] * 6 + [each * rate / 0.1 for each in unbroken[8:]])


def test_it_stays_lowered_on_a_curve_that_was_made_longer():
    saved = train(WarmupCosine(0), StopAt(4), steps=8)[0]
    saved = train(WarmupCosine(0), set_rate(lambda r: r / 4), StopAt(6), steps=8, resume=saved)[0]
    with pytest.warns(ResumeWarning, match="total_steps was 8"):
        found = train(WarmupCosine(0), resume=saved)[1]
    longer = train(WarmupCosine(0))[1][6:]
    assert found == pytest.approx([rate * 0.0125 / longer[0] for rate in longer])


def test_a_hook_that_also_changes_the_scheduler_is_not_scaled_twice():
    schedule = WarmupCosine(0)

    @hookimpl
    def on_fit_start(state):
        state.optimizers[0].param_groups[0]["lr"] /= 2
        schedule.schedulers[0].base_lrs[0] /= 2

    found = train(schedule, on_fit_start, resume=train(schedule, StopAt(6))[0])[1]
    assert found == [rate / 2 for rate in train(schedule)[1][6:]]


def test_a_tensor_rate():
    def optimizer(model):
        return torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01))

    unbroken = train(WarmupCosine(0), optimizer=optimizer)[1]
    saved = train(WarmupCosine(0), StopAt(6), optimizer=optimizer)[0]
    halve = set_rate(lambda rate: rate.div_(2))
    found = train(WarmupCosine(0), halve, optimizer=optimizer, resume=saved)[1]
    assert found == pytest.approx([rate / 2 for rate in unbroken[6:]])


@pytest.mark.filterwarnings("ignore::hookfit.ResumeWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_a_plateau_that_replaces_a_schedule_leaves_it(order):
    plugins = [set_rate(lambda _: 0.002), Plateau("train/loss")][::order]
    assert set(train(*plugins, resume=train(WarmupCosine(), StopAt(6))[0])[1]) == {0.002}


def test_in_a_new_run_a_rate_that_will_be_overwritten_is_pointed_out():
    with pytest.warns(HookfitWarning, match="will replace the learning rate"):
        train(WarmupCosine(), set_rate(lambda _: 0.002))
    assert train(Schedule(lrs.StepLR, step_size=20), set_rate(lambda _: 0.002))[1] == [0.002] * 16
