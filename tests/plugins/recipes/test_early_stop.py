import copy
import math

import pytest
import torch

from hookfit import ResumeWarning, UsageError, evaluate, fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EMA, EarlyStop
from reference import StopAt, assert_same_weights, make_batches, make_model, sgd, timeless

DATA, VAL = make_batches(4, 4), make_batches(16, seed=2)


def train(*plugins, model=None, **options):
    options = {"optimizer": sgd, "val": VAL, "epochs": 10, "progress": False, **options}
    return fit(model or make_model(norm=True), DATA, plugins=plugins, **options)


def losses(*values):
    """Makes these the validation losses. The last one repeats."""

    @hookimpl
    def transform_record(state, record):
        return {**record, "val/loss": values[min(len(state.history), len(values) - 1)]}

    return transform_record


@pytest.mark.parametrize(
    ("options", "values", "epochs"),
    [
        ({"patience": 1}, (3, 2, 2), 3),
        ({"patience": 2}, (3, 4, 2, 4, 4), 5),
        ({"patience": 2, "min_delta": 0.5}, (3, 2.75, 2.5), 3),
        ({"patience": 2, "min_delta": 0.5}, (3, 2.75, 2.25), 5),
        ({"patience": 2, "mode": "max"}, (1, 2, 3, 0), 5),
        ({"patience": 2}, (3, math.nan, -math.inf), 3),
        ({"patience": 2, "restore_best": True}, (math.nan,), 2),
    ],
)
def test_when_it_stops(options, values, epochs):
    stop = EarlyStop(**options)
    for _ in range(2):
        state = train(stop, losses(*values))
        assert state.epoch == epochs
        assert state.stop_reason.startswith("val/loss has")


def test_patience_counts_validations_or_for_a_training_key_epochs():
    assert train(EarlyStop(patience=2), losses(1), val_every_steps=1).step == 3
    assert train(EarlyStop("train/loss", 2, min_delta=9), val_every_steps=1).epoch == 3
    assert train(EarlyStop("train/loss", 2, min_delta=9), val=None).epoch == 3


def test_patience_3_resumed_after_2_bad_validations_stops_after_one_more():
    def run(epochs, patience=3):
        plugins = EarlyStop(patience=patience), losses(1, 2), Checkpoint()
        return train(*plugins, epochs=epochs, run_dir="run")

    assert run(3).stop_reason == "epochs"
    state = run(10)
    assert (state.resumed, state.epoch) == (True, 4)
    with pytest.warns(ResumeWarning, match="trains no further: val/loss has not improved on 1"):
        assert run(10).epoch == 4
    assert run(10, patience=5).epoch == 6


@pytest.mark.parametrize("epochs", [3, 10])
def test_restore_best_leaves_the_weights_of_the_best_epoch(epochs):
    stop = EarlyStop(restore_best=True)
    state = train(stop, losses(2, 1, 3), epochs=epochs)
    assert (stop.best, stop.best_step) == (1, 4)
    assert_same_weights(state.model, train(epochs=2).model)


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_is_what_was_scored_with_ema(order):
    plugins = [EarlyStop(patience=2, restore_best=True), EMA(0.5)][::order]
    state = train(*plugins)
    scores = [record["val/loss"] for record in state.history]
    assert min(scores) < scores[-1]
    assert evaluate(state.model, VAL, progress=False)["loss"] == min(scores)
    assert evaluate(state.model, VAL, plugins=plugins, progress=False)["loss"] == min(scores)


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_goes_on_from_the_last_step_and_not_from_the_best(order):
    def run(folder, *more):
        plugins = [EarlyStop(patience=9, restore_best=True), Checkpoint()][::order]
        return train(*plugins, losses(2, 1, 3), *more, epochs=5, run_dir=folder)

    run("stopped", StopAt(7))
    resumed = run("stopped")
    assert timeless(resumed.history) == timeless(run("unbroken").history)
    assert_same_weights(resumed.model, train(epochs=2).model)


def test_a_resume_from_the_state_warns_only_if_the_weights_were_changed():
    stop = EarlyStop(restore_best=True)
    resumed = train(stop, losses(3, 2, 1), epochs=3, resume=train(stop, losses(3, 2), epochs=2))
    assert_same_weights(resumed.model, train(epochs=3).model)
    with pytest.warns(ResumeWarning, match="the weights changed after that run ended"):
        train(stop, epochs=3, resume=train(stop, losses(2, 3), epochs=2))


def test_an_error_leaves_the_weights_that_it_happened_with():
    @hookimpl
    def on_step_end(state):
        if state.step == 6:
            raise RuntimeError("broken")

    model = make_model(norm=True)
    with pytest.raises(RuntimeError, match="broken"):
        train(EarlyStop(restore_best=True), losses(1, 2), on_step_end, model=model)
    assert_same_weights(model, train(epochs=3).model)


def test_tied_weights_are_kept_once():
    model = torch.nn.Sequential(*map(copy.deepcopy, [torch.nn.Linear(6, 6)] * 2))
    model[1].weight = model[0].weight
    stop = EarlyStop(restore_best=True)
    train(stop, model=model, epochs=1)
    kept = stop.state_dict()["weights"]
    assert kept["0.weight"] is kept["1.weight"]
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("options", [{"monitor": "train/loss"}, {"restore_best": True}])
def test_a_best_that_cannot_carry_over_is_dropped_with_a_warning(options):
    stopped = train(EarlyStop(), losses(-5), epochs=2)
    stop = EarlyStop(**options)
    with pytest.warns(ResumeWarning, match="EarlyStop starts afresh"):
        train(stop, epochs=3, resume=stopped)
    assert stop.best_step == 6


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: EarlyStop("val/acc"), "mode='max'"),
        (lambda: EarlyStop(patience=0), "patience=0"),
        (lambda: EarlyStop(min_delta=-0.1), "min_delta=-0.1"),
        (lambda: train("early-stop", val=None), "needs validation data"),
        (lambda: train(EarlyStop("val_loss")), "Did you mean 'val/loss'"),
    ],
)
def test_mistakes(run, message):
    with pytest.raises(UsageError, match=message):
        run()
