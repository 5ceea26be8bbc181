"""An error in validation loses no logged point."""

import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hookfit import fit, hookimpl
from reference import make_batches, make_model


@pytest.mark.parametrize("val_every_steps", [3, 4, None])
@pytest.mark.parametrize("then_fails", ["nowhere", "in validation", "in a step"])
def test_every_step_is_logged_once(val_every_steps, then_fails):
    def train(metric, *more):
        data, plugins = make_batches(4, 4, 4, 4), ["checkpoint", "tensorboard", "csv", *more]
        options = {"val_every_steps": val_every_steps, "log_every_steps": 1, "progress": False}
        options |= {"val": data, "val_metrics": {"m": metric}, "epochs": 2, "run_dir": "run"}
        fit(make_model(), data, plugins=plugins, **options)

    @hookimpl
    def on_gradients():
        raise ZeroDivisionError

    for _ in range(1 + (then_fails == "in validation")):
        with pytest.raises(ZeroDivisionError):
            train(lambda prediction, target: 1 / 0)
    if then_fails == "in a step":
        with pytest.raises(ZeroDivisionError):
            train(lambda prediction, target: 0.0, on_gradients)
    train(lambda prediction, target: 0.0)
    points = EventAccumulator("run/tensorboard").Reload().Scalars("step/train/loss")
    with open("run/metrics.csv") as file:
        rows = [int(row["step"]) for row in csv.DictReader(file) if row["kind"] == "step"]
    assert [point.step for point in points] == rows == list(range(1, 9))
