"""`val_first=True` adds one record at step 0, and changes nothing else."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, evaluate, finish, fit, hookimpl, init, snapshot
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EarlyStop
from hookfit_schedulers import Plateau
from reference import (
    StopAt,
    assert_same_weights,
    make_batches,
    make_loader,
    make_model,
    sgd,
    timeless,
)

VAL = make_batches(4, 3, seed=2)


def train(model=None, **options):
    model = model or make_model(dropout=0.2, norm=True)
    options = {"val": VAL, "optimizer": sgd, "epochs": 3, "val_first": True} | options
    return fit(model, make_loader(shuffle=True), **options)


def test_the_first_record_scores_the_untrained_model():
    loss = evaluate(make_model(dropout=0.2, norm=True), VAL)["loss"]
    first, *rest = timeless((state := train()).history)
    assert first == {"kind": "val", "epoch": 0, "step": 0, "samples": 0, "val/loss": loss}
    plain = train(val_first=False)
    assert rest == timeless(plain.history)
    assert_same_weights(state.model, plain.model)


def test_it_needs_validation_data():
    with pytest.raises(UsageError, match="val_first= would be ignored"):
        train(val=None)


class WarmedUp(nn.Module):
    """Counts its calls, in validation too."""

    calls = 0

    def forward(self, prediction, target):
        self.calls += 1
        return F.cross_entropy(prediction, target) * self.calls / 20


class Noise:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    @hookimpl
    def transform_batch(self, batch):
        return batch[0] + torch.randn(batch[0].shape, generator=self.generator), batch[1]


@pytest.mark.parametrize(
    "options",
    [lambda: {"loss": WarmedUp()}, lambda: {"plugins": [Noise()]}],
    ids=["a count", "a generator"],
)
def test_what_training_has_not_yet_been_seen_to_change_is_put_back(options):
    assert_same_weights(train(**options()).model, train(val_first=False, **options()).model)


def test_no_monitor_counts_it_even_if_it_is_the_best():
    def run(name, val_first):
        @hookimpl
        def transform_record(record):
            return {**record, "val/loss": [0.0, 5.0, 4.0, 4.5, 4.6, 4.7, 4.8][record["epoch"]]}

        stop = EarlyStop(patience=3, restore_best=True)
        plugins = [
            transform_record,
            stop,
            Plateau(patience=0),
            Checkpoint(monitor="val/loss"),
            "run-info",
        ]
        state = train(plugins=plugins, epochs=6, run_dir=name, val_first=val_first)
        lowest = json.loads(Path(name, "run.json").read_text())["min"]["val/loss"]
        folders = sorted(path.name for path in Path(name).glob("checkpoints/step-*"))
        return state.model, (state.step, stop.best_step, state.history[-1]["lr"], lowest, folders)

    (model, found), (expected, plain) = run("first", True), run("plain", False)
    assert found == plain
    assert found[:2] == (25, 10)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("stop", [0, 2, 5])
def test_a_resume_has_the_record_once(stop):
    if stop:
        first = train(plugins=[StopAt(stop)])
    else:
        model, data = make_model(dropout=0.2, norm=True), make_loader(shuffle=True)
        first = finish(init(model, data, val=VAL, optimizer=sgd, epochs=3, val_first=True))
    resumed, whole = train(resume=snapshot(first)), train()
    assert timeless(resumed.history) == timeless(whole.history)
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.slow
def test_each_logger_has_it_once_after_a_resume(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    plugins = ["csv", "tensorboard", "table", "plot", "run-info", "checkpoint", "ema", "profile"]
    train(plugins=plugins, run_dir="run", epochs=1)
    state = train(plugins=plugins, run_dir="run", epochs=2)
    assert [record["step"] for record in state.history] == [0, 5, 10]
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [(row["step"], bool(row["train/loss"])) for row in rows] == [
        ("0", False),
        ("5", True),
        ("10", True),
    ]
    points = EventAccumulator("run/tensorboard").Reload().Scalars("epoch/val/loss")
    assert [point.step for point in points] == [0, 1, 2]
    assert capsys.readouterr().out.count(f"{state.history[0]['val/loss']:.4f}") == 1  # The table.
