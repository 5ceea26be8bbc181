"""Schedules that do not fit the run, and schedulers and optimizers of other libraries."""

import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler as lrs

from hookfit import HookfitWarning, SkipEpoch, SkipStep, UsageError, fit, hookimpl, snapshot
from hookfit_schedulers import OneCycle, Plateau, Schedule, WarmupCosine, find_lr
from reference import Records, StopAt, assert_same_weights, make_batches, make_model, sgd

DATA = make_batches(*[2] * 10)


def train(*plugins, data=DATA, **options):
    """The state, and the logged rate of each step."""
    options = {"optimizer": sgd, "epochs": 4, "log_every_steps": 1, "progress": False, **options}
    state = fit(make_model(), data, plugins=[*plugins, records := Records()], **options)
    return state, [record["lr"] for record in records if record["kind"] == "step"]


def skip(when, kind=SkipStep):
    @hookimpl
    def on_gradients(state):
        if when(state):
            raise kind

    return on_gradients


@pytest.mark.parametrize(
    "schedule",
    [WarmupCosine(), OneCycle(total_steps=40), Schedule(lrs.CosineAnnealingLR, T_max=40)],
)
def test_many_skipped_steps_are_pointed_out_once_and_a_few_are_not(schedule):
    with pytest.warns(HookfitWarning, match="at most 35 of its 40 steps.*skipped step") as said:
        train(schedule, skip(lambda state: state.step % 3 == 0))
    assert len(said) == 1
    train(schedule, skip(lambda state: state.step <= 3))


def test_a_curve_that_spans_several_runs_may_skip():
    train(WarmupCosine(total_steps=400), skip(lambda state: state.step % 3 == 0))


def test_epochs_that_are_cut_short_are_pointed_out():
    with pytest.warns(HookfitWarning, match="of its 40 steps|total_steps was 40"):
        train(WarmupCosine(), skip(lambda state: state.batch_index == 4, SkipEpoch))


class Curriculum:
    def __init__(self, *lengths):
        self.lengths, self.length = lengths, lengths[0]

    def set_epoch(self, epoch):
        self.length = self.lengths[epoch]

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(DATA[: self.length])


@pytest.mark.parametrize("lengths", [(2, 4, 7, 10), (10, 7, 6, 6), (3, 3, 3, 9)])
def test_a_curve_follows_epochs_that_change_their_length(lengths):
    total = sum(lengths)
    smooth = train(WarmupCosine(0, total_steps=total), data=Curriculum(*lengths))[1]
    with pytest.warns(HookfitWarning, match="total_steps was.*run's length changes") as said:
        rates = train(WarmupCosine(0), data=Curriculum(*lengths))[1]
    assert len(said) == 1
    assert len(rates) == total and min(rates) > 0
    assert rates[1 - lengths[-1] :] == smooth[1 - lengths[-1] :]


class WrongLength(list):
    def __len__(self):
        return 6


def test_data_that_is_longer_than_it_says_is_pointed_out():
    with pytest.warns(HookfitWarning, match="fitted to 6 steps.*the run has more"):
        train(WarmupCosine(), data=WrongLength(DATA), epochs=1)


@pytest.mark.parametrize(
    "schedule", [WarmupCosine(total_steps=20), Schedule(lrs.PolynomialLR, "epoch", total_iters=2)]
)
def test_steps_at_a_rate_of_zero_are_pointed_out(schedule):
    with pytest.warns(HookfitWarning, match="at 0 since step 21") as said:
        train(schedule)
    assert len(said) == 1


def test_a_schedule_may_start_at_zero_or_stop_one_of_two_optimizers():
    train(Schedule(lrs.LambdaLR, "epoch", lr_lambda=lambda epoch: epoch / 4))
    train(
        WarmupCosine(total_steps=20, optimizer=0),
        optimizer=lambda model: [sgd(model[0]), sgd(model[2])],
    )


def test_a_warmup_longer_than_the_run_is_pointed_out():
    with pytest.warns(HookfitWarning, match="warm-up of 500 steps.*only 40.*8%"):
        train(WarmupCosine(500))
    train(WarmupCosine(500, total_steps=5000))


def test_a_flag_given_as_text_is_refused():
    with pytest.raises(UsageError, match="cycle_momentum='false'"):
        OneCycle(cycle_momentum="false")


@pytest.fixture
def timm_schedulers(monkeypatch):
    """`timm.scheduler` alone: the package's own import needs torchvision."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    monkeypatch.setitem(sys.modules, "timm", importlib.util.module_from_spec(spec))
    return importlib.import_module("timm.scheduler")


def layer_decay(model):
    groups = [{"params": model[0].parameters(), "lr_scale": 0.25}]
    return torch.optim.SGD([*groups, {"params": model[2].parameters(), "lr_scale": 1.0}], lr=0.1)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_timms_scheduler_gives_timms_own_loop_and_resumes(timm_schedulers, interval):
    by_epoch = interval == "epoch"
    options = {"t_initial": 4 if by_epoch else 40, "t_in_epochs": by_epoch}
    options |= {"warmup_t": 2, "warmup_lr_init": 0.01}
    model, expected = make_model(), []
    optimizer = layer_decay(model)
    scheduler = timm_schedulers.CosineLRScheduler(optimizer, **options)
    for epoch in range(4):
        for x, y in DATA:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            expected.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step_update(len(expected))
        scheduler.step(epoch + 1)

    schedule = Schedule(timm_schedulers.CosineLRScheduler, interval, **options)
    stopped, first = train(schedule, StopAt(15), optimizer=layer_decay)
    state, rest = train(schedule, optimizer=layer_decay, resume=snapshot(stopped))
    assert first + rest == expected
    assert len(set(expected)) >= 4
    assert_same_weights(state.model, model)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_uses_of_timm_that_would_do_nothing_are_refused(timm_schedulers):
    cosine = timm_schedulers.CosineLRScheduler
    with pytest.raises(UsageError, match="t_in_epochs=True"):
        train(Schedule(cosine, t_initial=4))
    with pytest.raises(UsageError, match="needs a score"):
        train(Schedule(timm_schedulers.PlateauLRScheduler, "epoch"))
    with pytest.raises(UsageError, match="would undo what Plateau does"):
        train(Schedule(cosine, "epoch", t_initial=4), Plateau("train/loss"))


def test_lr_scale_that_nothing_applies_is_refused_and_the_advice_works():
    def scaled(model):
        optimizer = layer_decay(model)
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("lr_scale", 1)
        return optimizer

    with pytest.raises(UsageError, match="lr_scale values, which LambdaLR ignores"):
        train(WarmupCosine(0), optimizer=layer_decay)
    assert train(WarmupCosine(0), optimizer=scaled)[1][0] == 0.025


def test_a_step_that_needs_arguments_is_refused():
    class ByLoss:
        def __init__(self, optimizer):
            pass

        def step(self, loss):
            pass

    with pytest.raises(UsageError, match=r"step\(\) needs arguments"):
        train(Schedule(ByLoss))


def test_an_optimizer_that_works_out_its_own_rate_is_refused():
    from transformers import Adafactor

    def own_rate(model):
        return Adafactor(model.parameters())

    for plugin in (WarmupCosine(), OneCycle(0.1), Plateau("train/loss")):
        with pytest.raises(UsageError, match="relative_step=False"):
            train(plugin, optimizer=own_rate)
    with pytest.raises(UsageError, match="find_lr cannot set"):
        find_lr(make_model(), DATA, optimizer=own_rate)

    def given_rate(model):
        return Adafactor(model.parameters(), lr=0.1, relative_step=False)

    assert train(WarmupCosine(4), optimizer=given_rate)[1][:2] == [0.025, 0.05]
