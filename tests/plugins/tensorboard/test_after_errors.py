"""An error in validation loses no logged point."""

import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hookfit import fit
from reference import make_batches, make_model


@pytest.mark.parametrize("val_every_steps", [3, 4, None])
@pytest.mark.parametrize("failures", [1, 2])
def test_every_step_is_logged_once(val_every_steps, failures):
    def train(metric):
        data, plugins = make_batches(4, 4, 4, 4), ["checkpoint", "tensorboard", "csv"]
        options = {"val_every_steps": val_every_steps, "log_every_steps": 1, "progress": False}
        options |= {"val": data, "val_metrics": {"m": metric}, "epochs": 2, "run_dir": "run"}
        fit(make_model(), data, plugins=plugins, **options)

    for _ in range(failures):
        with pytest.raises(ZeroDivisionError):
            train(lambda prediction, target: 1 / 0)
    train(lambda prediction, target: 0.0)
    points = EventAccumulator("run/tensorboard").Reload().Scalars("step/train/loss")
    with open("run/metrics.csv") as file:
        rows = [int(row["step"]) for row in csv.DictReader(file) if row["kind"] == "step"]
    assert [point.step for point in points] == rows == list(range(1, 9))
