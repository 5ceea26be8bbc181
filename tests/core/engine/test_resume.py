import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import (
    ResumeError,
    ResumeWarning,
    SkipEpoch,
    UsageError,
    fit,
    hookimpl,
    init,
    snapshot,
    train_step,
)
from hookfit.toolkit import warn_inexact
from reference import (
    StopAt,
    adam,
    assert_same_weights,
    make_batches,
    make_loader,
    make_model,
    sgd,
    timeless,
)


def train(seed=0, model=None, data=None, **options):
    model = model or make_model(seed, dropout=0.3)
    options = {"optimizer": adam, "epochs": 3, "val": make_loader(6), "progress": False, **options}
    return fit(model, data or make_loader(12, shuffle=True), **options)


class Counter:
    @hookimpl
    def on_fit_setup(self):
        self.counts = {"epochs": 0, "steps": 0}

    @hookimpl
    def on_epoch_start(self):
        self.counts["epochs"] += 1

    @hookimpl
    def on_step_end(self):
        self.counts["steps"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, counts):
        self.counts = counts


@pytest.mark.parametrize("stop", range(1, 10))
def test_resuming_a_state_with_the_same_objects(stop):
    unbroken, counter = train(), Counter()
    stopped = train(plugins=[counter, StopAt(stop)])
    train(7, plugins=[counter], epochs=1)  # Moves the generators on, and reuses the plugin.
    resumed = train(model=stopped.model, plugins=[counter], resume=stopped)
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert counter.counts == {"epochs": 3, "steps": 9}
    assert resumed.resumed and resumed.run_dir == stopped.run_dir


def test_a_snapshot_from_a_save_point_outlives_the_run_and_serves_twice():
    saved = []

    @hookimpl
    def on_save_point(state):
        saved.append(snapshot(state))

    unbroken = train(plugins=[on_save_point])
    assert len(saved) == 9 + 3
    for each in saved[:-1] * 2:
        assert_same_weights(train(5, resume=each).model, unbroken.model)


def test_a_state_whose_weights_have_moved_on_warns():
    first = train(epochs=1)
    train(model=first.model, resume=first)
    with pytest.warns(ResumeWarning, match="changed after that run ended"):
        train(resume=first)


def test_a_plugin_may_offer_the_snapshot_unless_the_caller_has_one():
    offered = snapshot(train(plugins=[StopAt(4)]))

    @hookimpl
    def get_snapshot():
        return offered

    assert_same_weights(train(1, plugins=[get_snapshot]).model, train().model)
    other = train(2, epochs=1)
    assert_same_weights(
        train(1, plugins=[get_snapshot], resume=snapshot(other)).model, train(2).model
    )


def test_what_a_hook_froze_earlier_stays_frozen():
    @hookimpl
    def on_epoch_start(state):
        if state.epoch == 2:
            state.model[0].requires_grad_(False)
            state.model[2].eval()

    saved = snapshot(train(plugins=[on_epoch_start, StopAt(4)]))
    saved = snapshot(train(1, plugins=[on_epoch_start, StopAt(7)], resume=saved))
    resumed = train(2, plugins=[on_epoch_start], resume=saved)
    assert_same_weights(resumed.model, train(plugins=[on_epoch_start]).model)


def test_what_the_caller_thaws_between_runs_is_trained():
    model = make_model(dropout=0.3)
    frozen = model[0].requires_grad_(False).weight.clone()
    first = train(model=model, epochs=1)
    train(model=model.requires_grad_(True), resume=first)
    assert not torch.equal(model[0].weight, frozen)


def test_a_resume_without_the_schedule_that_spent_the_rate():
    @hookimpl
    def on_epoch_end(state):
        torch.optim.lr_scheduler.LambdaLR(state.optimizers[0], lambda step: 0)

    with pytest.raises(UsageError, match="left its learning rate at 0"):
        train(resume=train(epochs=1, plugins=[on_epoch_end]))


def test_larger_totals_go_on_and_the_same_ones_warn():
    short = snapshot(train(epochs=2))
    assert_same_weights(train(1, resume=short).model, train().model)
    with pytest.warns(ResumeWarning, match="Pass larger epochs="):
        assert train(1, epochs=2, resume=short).step == 6


def test_a_run_that_a_plugin_stopped_trains_no_further():
    with pytest.warns(ResumeWarning, match="no further: asked to"):
        state = train(plugins=[StopAt(2)], resume=train(plugins=[StopAt(2)]))
    assert (state.step, state.stop_reason) == (2, "asked to")


def test_a_stop_in_the_step_that_cut_an_epoch():
    @hookimpl
    def on_gradients(state):
        if state.step == 2:
            raise SkipEpoch

    resumed = train(1, plugins=[on_gradients], resume=train(plugins=[on_gradients, StopAt(2)]))
    assert_same_weights(resumed.model, train(plugins=[on_gradients]).model)


def test_draws_in_on_fit_start_do_not_disturb_a_resume():
    @hookimpl
    def on_fit_start():
        torch.rand(3)

    resumed = train(1, plugins=[on_fit_start], resume=train(plugins=[on_fit_start, StopAt(4)]))
    assert_same_weights(resumed.model, train(plugins=[on_fit_start]).model)


def test_a_forward_object_and_loose_parameters_are_resumed():
    class Carrying:
        def __init__(self):
            self.carry, self.scale = torch.zeros(3), nn.Parameter(torch.ones(()))

        def __call__(self, model, batch):
            scores = model(batch[0]) * self.scale + self.carry
            self.carry = scores.detach().mean(0)
            return F.cross_entropy(scores, batch[1])

        def state_dict(self):
            return {"carry": self.carry}

        def load_state_dict(self, saved):
            self.carry = saved["carry"]

    def run(seed, **options):
        forward = Carrying()

        def optimizer(model):
            return torch.optim.Adam([*model.parameters(), forward.scale], lr=0.1)

        return train(seed, forward=forward, optimizer=optimizer, val=None, **options)

    resumed = run(1, resume=snapshot(run(0, plugins=[StopAt(4)])))
    assert_same_weights(resumed.model, run(0).model)


def test_optimizer_state_keeps_its_dtype():
    def run(seed, **options):
        model, data = make_model(seed, dtype=torch.float64), make_batches(4, 4, dtype=torch.float64)
        optimizer = torch.optim.NAdam(model.parameters())
        return train(model=model, data=data, val=None, optimizer=optimizer, **options)

    resumed = run(1, resume=snapshot(run(0, plugins=[StopAt(3)])))
    assert_same_weights(resumed.model, run(0).model)


def test_batches_edited_in_place_raise_no_false_alarm():
    @hookimpl
    def transform_batch(batch):
        batch[0].mul_(2)

    stopped = train(plugins=[transform_batch, StopAt(5)])
    resumed = train(1, plugins=[transform_batch], resume=stopped)
    assert_same_weights(resumed.model, train(plugins=[transform_batch]).model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": make_loader(12, seed=9, shuffle=True)}, "batch 1 of this epoch differs"),
        ({"data": make_loader(12, 3, shuffle=True)}, "batch size was 4 and is now 3"),
        ({"accumulate": 2}, "accumulate= was 1 and is now 2"),
        ({"plugins": [Counter()]}, "'Counter' was not in the saved run"),
        (
            {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.5)},
            "lr=0.5 gives way to 0.01",
        ),
        (
            {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.01, weight_decay=1)},
            "decay=1",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::hookfit.ResumeWarning")
def test_a_changed_run_warns(change, message):
    stopped = train(plugins=[StopAt(4)])
    with pytest.warns(ResumeWarning, match=message):
        train(resume=stopped, **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": sgd}, "has Adam with .* but this run has SGD"),
        (
            {"model": nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Tanh(), nn.Linear(9, 3))},
            r"'0.weight' has shape \(8, 6\), but \(9, 6\)",
        ),
        ({"resume": {"version": 99}}, "Upgrade hookfit"),
        ({"resume": {"version": 1}}, "lacks"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused(change, message):
    with pytest.raises(ResumeError, match=message):
        train(**{"resume": train(epochs=1), **change})


@pytest.mark.parametrize("hook", ["on_batch_end", "on_step_end", "on_record", "on_epoch_end"])
def test_a_snapshot_that_would_not_be_whole_is_refused(hook):
    @hookimpl(specname=hook)
    def save(state):
        snapshot(state)

    with pytest.raises(UsageError, match="on_save_point"):
        train(plugins=[save])


@pytest.mark.parametrize("per_process", [False, True])
def test_a_finished_runs_snapshot_does_not_change_with_its_plugins_next_run(per_process):
    class Steps:
        def __init__(self):
            self.seen, self.per_process = [], per_process

        @hookimpl
        def on_fit_setup(self):
            self.seen.clear()

        @hookimpl
        def on_step_end(self, state):
            self.seen.append(state.step)

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, saved):
            self.seen = saved["seen"]

    steps, options = Steps(), {"data": make_batches(4, 4), "progress": False}
    first = fit(make_model(), plugins=[steps], **options)
    fit(make_model(), plugins=[steps], steps=1, **options)
    fit(make_model(), plugins=[steps], epochs=2, resume=first, **options)
    assert steps.seen == [1, 2, 3, 4]


def test_what_a_hook_finds_under_train_step_reaches_inexact():
    @hookimpl
    def on_gradients():
        warn_inexact("the queue is empty.")

    with pytest.warns(ResumeWarning):
        state = train_step(init(make_model(), plugins=[on_gradients]), *make_batches(4))
    assert state.inexact == ("the queue is empty.",)
