"""Choosing what a resume restores."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from hookfit import Restore, ResumeError, ResumeWarning, UsageError, fit, hookimpl, snapshot
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_schedulers import Schedule
from reference import StopAt, assert_same_weights, hand_loop, make_batches, make_model, sgd

BATCHES = make_batches(*[4] * 6)


def train(seed=0, data=BATCHES, **options):
    return fit(make_model(seed), data, **{"optimizer": sgd, "progress": False, **options})


def with_rate(lr, **settings):
    return lambda model: torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, **settings)


def by_hand(*stages):
    """Each stage is its batches, and settings for the optimizer from there on."""
    model = make_model()
    optimizer = sgd(model)
    for batches, settings in stages:
        optimizer.param_groups[0].update(settings)
        hand_loop(model, batches, lambda _: optimizer)
    return model


class Steps:
    def __init__(self):
        self.count = 0

    @hookimpl
    def on_step_end(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]


def test_weights_only_starts_a_new_run():
    first, other = train(plugins=[Steps()]), make_batches(2, 2, seed=5)
    expected = hand_loop(
        copy.deepcopy(first.model), other, lambda m: torch.optim.Adam(m.parameters())
    )
    state = train(
        1,
        other,
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
        resume=first,
        restore=Restore(weights_only=True),
    )
    assert_same_weights(state.model, expected)
    assert (state.step, state.resumed) == (2, False) and state.run_id != first.run_id


def test_new_settings_go_with_the_saved_momentum():
    saved, restore = snapshot(train(steps=2)), Restore(without="optimizer_settings")
    state = train(1, optimizer=with_rate(0.01, weight_decay=0.1), resume=saved, restore=restore)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    assert_same_weights(state.model, by_hand((BATCHES[:2], {}), (BATCHES[2:], settings)))
    assert saved["optimizers"][0]["param_groups"][0]["lr"] == 0.1


def halving():
    return Schedule(LambdaLR, lr_lambda=lambda step: 0.5**step)


def test_a_schedule_starts_again_from_a_new_rate():
    saved = snapshot(train(steps=2, plugins=[halving()]))
    options = {"optimizer": with_rate(0.4), "plugins": [halving()], "resume": saved, "steps": 4}
    with pytest.raises(ResumeError, match=r"without=\['optimizer_settings', 'Schedule'\]"):
        train(restore=Restore(without="optimizer_settings"), **options)
    state = train(1, restore=Restore(without=["optimizer_settings", "Schedule"]), **options)
    stages = [([x], {"lr": lr}) for x, lr in zip(BATCHES, [0.1, 0.05, 0.4, 0.2], strict=False)]
    assert_same_weights(state.model, by_hand(*stages))


def test_another_setting_changes_while_the_schedule_goes_on():
    saved = snapshot(train(steps=1, plugins=[halving()]))
    options = {"optimizer": with_rate(0.1, weight_decay=0.1), "plugins": [halving()], "steps": 2}
    state = train(1, resume=saved, restore=Restore(without="optimizer_settings"), **options)
    settings = {"lr": 0.05, "weight_decay": 0.1}
    assert_same_weights(state.model, by_hand((BATCHES[:1], {}), (BATCHES[1:2], settings)))


def test_a_named_plugin_starts_afresh_or_is_gone_without_a_warning():
    saved, steps = snapshot(train(steps=2, plugins=[Steps()])), Steps()
    for plugins in ([steps], []):
        state = train(1, resume=saved, plugins=plugins, restore=Restore(without=["Steps"]))
        assert_same_weights(state.model, train().model)
    assert steps.count == 4


def test_other_data_starts_at_its_first_batch():
    other = make_batches(2, 2, 2, seed=5)
    options = {"epochs": 2, "restore": Restore(without="data")}
    stopped = train(1, other, resume=train(steps=2), plugins=[StopAt(4)], **options)
    state = train(2, other, resume=stopped, **options)
    assert_same_weights(state.model, by_hand((BATCHES[:2] + other * 2, {})))
    assert state.step == state.total_steps == stopped.total_steps == 8


def test_skipped_batches_reach_into_the_next_epoch():
    state = train(1, epochs=2, resume=train(steps=4), restore=Restore(skip_batches=3))
    assert_same_weights(state.model, by_hand((BATCHES[:4] + BATCHES[1:], {})))
    assert (state.step, state.samples) == (9, 36)


@pytest.mark.parametrize(
    ("restore", "stages"),
    [
        (Restore(skip_batches=1), [BATCHES[:2] + BATCHES[3:]]),
        (Restore(without="data"), [BATCHES[:2] + BATCHES]),
        (Restore(weights_only=True), [BATCHES[:2], BATCHES]),
    ],
)
def test_a_script_that_is_started_again_applies_its_choice_once(restore, stages, capsys):
    train(run_dir="run", plugins=[Checkpoint(), StopAt(2)])
    for stop in (3, 4, None):
        state = train(1, run_dir="run", plugins=[Checkpoint(), StopAt(stop)], restore=restore)
    expected = make_model()
    for batches in stages:
        hand_loop(expected, batches)
    assert_same_weights(state.model, expected)
    said = capsys.readouterr().err
    assert (said.count("Applying Restore("), said.count("already had Restore(")) == (1, 2)


def test_another_name_applies_the_same_choice_again():
    first = train(resume=train(steps=1), steps=2, restore=Restore(skip_batches=1))
    state = train(1, resume=first, restore=Restore(skip_batches=1, name="second spike"))
    assert_same_weights(state.model, by_hand(([BATCHES[i] for i in (0, 2, 4, 5)], {})))


def test_a_choice_is_not_applied_to_the_run_that_was_started_with_it():
    restore = Restore(weights_only=True)
    with pytest.warns(ResumeWarning, match="no snapshot"):
        first = train(steps=2, restore=restore)
    assert_same_weights(train(1, resume=first, restore=restore).model, train().model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "weights", "restore= got a str"),
        (lambda: Restore(without="Step"), "Did you mean 'Steps'"),
        (lambda: Restore(without=[Steps()]), "list of names"),
        (lambda: Restore(skip_batches=-1), "skip_batches"),
        (lambda: Restore(weights_only="no"), "weights_only"),
        (lambda: Restore(weights_only=True, skip_batches=1), "would be ignored"),
    ],
)
def test_a_bad_choice_is_refused(make, message):
    saved = snapshot(train(steps=1, plugins=[Steps()]))
    with pytest.raises(UsageError, match=message):
        train(resume=saved, restore=make())


def test_weights_only_in_the_same_folder_does_not_inherit_the_best_score(tmp_path, capsys):
    def run(score, **options):
        @hookimpl
        def transform_record(record):
            return {**record, "val/loss": score}

        plugins = [saver := Checkpoint(monitor="val/loss"), transform_record]
        options |= {"val": BATCHES, "run_dir": tmp_path, "plugins": plugins, "progress": False}
        return fit(make_model(), BATCHES, **options).model, saver

    run(1.0, epochs=2)
    model, saver = run(5.0, restore=Restore(weights_only=True))
    load_weights(best := make_model(), saver.best)
    assert_same_weights(best, model)
    assert "Resumed" not in capsys.readouterr().err
    assert list(tmp_path.glob("checkpoints/set-aside-*/best.safetensors"))
