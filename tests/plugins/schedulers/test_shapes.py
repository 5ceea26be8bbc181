import math

import pytest
import torch
import torch.nn.functional as F

from hookfit import UsageError, evaluate, fit, plugin
from hookfit_schedulers import OneCycle, WarmupCosine
from reference import Records, adam, assert_same_weights, make_batches, make_model, sgd

DATA = make_batches(4, 4)


def rates(schedule, steps, optimizer=sgd):
    records = Records()
    options = {"steps": steps, "log_every_steps": 1, "progress": False}
    fit(make_model(), DATA, optimizer=optimizer, plugins=[schedule, records], **options)
    return [record["lr"] for record in records if record["kind"] == "step"]


@pytest.mark.parametrize("warmup", [4, 0.25])
def test_warmup_cosine_is_a_line_and_then_torchs_cosine(warmup):
    optimizer = sgd(make_model())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12, eta_min=0.01)
    expected = [0.025, 0.05, 0.075, 0.1]
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        cosine.step()
    assert rates(WarmupCosine(warmup, min_factor=0.1), 16) == pytest.approx(expected, rel=1e-12)


def test_warmup_cosine_stays_at_its_floor_past_a_total_of_its_own():
    found = rates(WarmupCosine(0, 0.5, total_steps=2), 5)
    assert found == pytest.approx([0.1, 0.075, 0.05, 0.05, 0.05])


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 10])
@pytest.mark.parametrize(
    "schedule", [WarmupCosine(), WarmupCosine(3), OneCycle(), OneCycle(pct_start=0.1)]
)
def test_no_step_of_a_short_run_is_wasted(schedule, steps):
    found = rates(schedule, steps)
    assert len(found) == steps
    assert all(0 < rate <= 0.1 + 1e-12 for rate in found)


def test_one_cycle_is_torchs_with_momentum():
    model = make_model()
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10, div_factor=5)
    for x, y in DATA * 5:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    plugins = [OneCycle(0.05, div_factor=5)]
    state = fit(make_model(), DATA, optimizer=adam, epochs=5, plugins=plugins, progress=False)
    assert_same_weights(state.model, model)


def test_one_cycle_peaks_at_the_rate_of_an_optimizer_without_momentum():
    found = rates(OneCycle(), 10, lambda model: torch.optim.Adagrad(model.parameters(), lr=0.3))
    assert max(found) == pytest.approx(0.3)


@pytest.mark.parametrize("name", ["warmup-cosine", "one-cycle", "plateau"])
def test_they_work_by_name_and_leave_evaluate_alone(name):
    model, options = make_model(), {"plugins": [plugin(name)], "progress": False}
    assert evaluate(model, DATA, **options) == evaluate(model, DATA, progress=False)
    state = fit(model, DATA, val=DATA, **options)
    assert evaluate(model, DATA, **options)["loss"] == state.history[-1]["val/loss"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WarmupCosine(-1), "warmup=-1"),
        (lambda: WarmupCosine(1.0), "warmup=1.0"),
        (lambda: WarmupCosine("10%"), "warmup='10%'"),
        (lambda: WarmupCosine(min_factor=2), "min_factor=2"),
        (lambda: WarmupCosine(total_steps=0), "total_steps=0"),
        (lambda: OneCycle(math.nan), "max_lr=nan"),
        (lambda: OneCycle(pct_strat=0.1), "pct_strat"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UsageError, match=message):
        make()
