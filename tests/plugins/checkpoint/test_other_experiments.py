"""One folder, and a script that has changed."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from hookfit import ResumeError, ResumeWarning, evaluate, fit
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_recipes import EarlyStop
from hookfit_schedulers import Plateau
from reference import StopAt, make_batches, make_model, sgd

DATA = make_batches(4, 4)
# The model learns the first set, so it scores better on that than it ever will on the second.
EASY, HARD = DATA, [(x * 9, (y + 1) % 3) for x, y in DATA]


def train(*plugins, model=None, **options):
    plugins = [Checkpoint(monitor="val/loss"), "run-info", "csv", *plugins]
    given = {"data": DATA, "val": EASY, "optimizer": sgd, "run_dir": "run", "progress": False}
    return fit(model or make_model(), plugins=plugins, **given | options)


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_refused_resume_leaves_the_folder_as_it_was(stops_early):
    def run(val):
        train(*[EarlyStop(patience=1, min_delta=9)] * stops_early, epochs=4, val=val)

    run(EASY)
    before = files()
    with pytest.raises(ResumeError, match="validation set differs"):
        run(HARD)
    assert files() == before


def test_weights_that_do_not_fit_point_to_the_folder():
    train()
    with pytest.raises(ResumeError, match="another run_dir="):
        train(model=nn.Sequential(make_model()))


@pytest.mark.parametrize("stops_between", [False, True])
def test_a_best_score_from_another_validation_set_is_not_competed_against(stops_between):
    early, plateau = EarlyStop(patience=3), Plateau(patience=2)
    first = train(early, plateau, epochs=3)
    old_best = Path("run/best.safetensors").read_bytes()
    with pytest.warns(ResumeWarning, match="validation set differs"):
        state = train(early, plateau, StopAt(7 if stops_between else 0), epochs=5, val=HARD)
    if stops_between:  # That run was saved before it had validated.
        state = train(early, plateau, epochs=5, val=HARD)

    best = min(record["val/loss"] for record in state.history[3:])
    assert best > first.history[-1]["val/loss"]
    assert early.best == plateau.schedulers[0].best == best
    assert json.loads(Path("run/run.json").read_text())["min"]["val/loss"]["value"] == best
    load_weights(model := make_model(), "run")
    assert evaluate(model, HARD, progress=False)["loss"] == best
    assert Path("run/checkpoints/set-aside-1/best.safetensors").read_bytes() == old_best


def test_another_loss_leaves_the_best_of_a_metric():
    def run(epochs, smoothing):
        early = EarlyStop("val/one", mode="max", patience=9)
        loss, metrics = (
            nn.CrossEntropyLoss(label_smoothing=smoothing),
            {"one": lambda *_: torch.ones(())},
        )
        train(early, epochs=epochs, loss=loss, metrics=metrics)
        return early.best_step

    run(1, 0.0)
    with pytest.warns(ResumeWarning, match="label_smoothing"):
        assert run(3, 0.5) == 2


@pytest.mark.parametrize("plugin", [EarlyStop, Plateau])
def test_a_plugin_that_starts_afresh_is_a_reason_in_inexact(plugin):
    train(plugin())
    with pytest.warns(ResumeWarning):
        assert "afresh" in " ".join(train(plugin("train/loss"), epochs=2).inexact)
