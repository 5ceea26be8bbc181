"""Reaching `steps=` brings an extra validation, which must not change a run that goes on."""

import pytest

from hookfit import ResumeWarning, fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EarlyStop
from hookfit_schedulers import Plateau
from reference import assert_same_weights, make_batches, make_model, sgd

DATA = make_batches(4, 4, 4)


class Unsized:
    def __iter__(self):
        return iter(DATA)


@hookimpl
def transform_record(record):
    """Step 6 is the best end of an epoch. Steps 4, 7 and 10 would be better still."""
    step = record["step"]
    return {**record, "val/loss": 0.5 if step % 3 == 1 else 1 + abs(step - 6)}


def train(folder, steps, data=DATA, **options):
    stop = EarlyStop(patience=3, restore_best=True)
    plugins = [stop, Plateau(factor=0.5, patience=1), Checkpoint(), transform_record]
    options |= {"optimizer": sgd, "val": DATA, "run_dir": folder, "progress": False}
    return fit(make_model(), data, steps=steps, plugins=plugins, **options), stop


def outcome(state, stop):
    rate = state.optimizers[0].param_groups[0]["lr"]
    weights = [each.tolist() for each in state.model.parameters()]
    return state.step, state.stop_reason, stop.best, stop.best_step, rate, weights


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("data", [DATA, Unsized()], ids=["sized", "unsized"])
def test_a_run_that_stops_at_every_step_equals_the_unbroken_one(data, every):
    unbroken = outcome(*train("unbroken", 30, data, val_every_steps=every))
    assert unbroken[0] < 30 and unbroken[4] < 0.1
    for steps in range(1, unbroken[0]):
        train("parts", steps, data, val_every_steps=every)
    assert outcome(*train("parts", 30, data, val_every_steps=every)) == unbroken


def test_the_last_validation_can_be_the_best_also_when_the_run_is_repeated():
    first, stop = train("run", 7)
    assert (stop.best, stop.best_step) == (0.5, 7)
    plain = fit(make_model(), DATA, optimizer=sgd, steps=7, progress=False)
    assert_same_weights(first.model, plain.model)
    with pytest.warns(ResumeWarning, match="trains no further"):
        assert outcome(*train("run", 7)) == outcome(first, stop)
    assert train("run", 8)[1].best_step == 6
