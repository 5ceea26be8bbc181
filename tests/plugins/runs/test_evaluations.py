import math
import shutil
from pathlib import Path

import pytest
import torch
from plugins.runs.parts import DATA, table, train

from hookfit import UsageError, accuracy, evaluate, hookimpl
from hookfit_runs import load_runs
from reference import ROOT, make_model


def score(model, run_dir, data=DATA[1:], **options):
    options = {"plugins": ["run-info"], "metrics": {"acc": accuracy}} | options
    return evaluate(model, data, run_dir=run_dir, **options)


def test_the_scores_join_the_run_and_leave_its_files_alone(capsys):
    plugins = ["run-info", "csv", "checkpoint"]
    model = train("runs/a", info=plugins).model
    train("runs/b")
    before = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    scores = score(model, "runs/a", plugins=plugins)
    assert all(path.read_bytes() == content for path, content in before.items())
    columns, _ = table(capsys, "runs", "--sort", "test/loss")
    assert columns["test/acc"] == [f"{scores['acc']:.5g}", "-"]
    assert columns["status"] == ["finished", "finished"]
    assert load_runs().loc["a", "test/loss"] == scores["loss"]


def test_further_calls_add_scores_or_replace_them():
    model = train("runs/a").model
    score(model, "runs/a")
    metrics = {"odd": lambda x, y: torch.tensor(math.nan), "matrix": lambda x, y: x[:2]}
    later = score(model, "runs/a", {"test": DATA[:1], "far": DATA[3:]}, metrics=metrics)
    row = load_runs().loc["a"]
    assert (row["test/loss"], row["test/far/loss"]) == (later["test/loss"], later["far/loss"])
    assert math.isnan(row["test/odd"])
    assert "test/acc" in row
    assert "test/matrix" not in row


@pytest.mark.parametrize("info", ["run-info", "csv"])
def test_scores_of_other_weights_are_not_shown(capsys, info):
    score(train("runs/a", "checkpoint", info=[info]).model, "runs/a")
    assert "test/loss" in table(capsys, "runs")[0]
    train("runs/a", "checkpoint", info=[info], epochs=3)
    columns, notes = table(capsys, "runs")
    assert "test/loss" not in columns
    assert ("scored at step 8, and the run is now at step 12" in notes) == (info == "run-info")

    score(train("runs/b", info=[info]).model, "runs/b")
    train("runs/b", info=[info], lr=0.2)
    assert "test/loss" not in table(capsys, "runs")[0]


def test_an_old_folder_and_a_new_one_take_scores(capsys):
    shutil.copytree(ROOT / "tests/stored/0.1.0", "runs/old")
    loss = [score(make_model(), f"runs/{name}")["loss"] for name in ("baseline", "old")]
    assert table(capsys, "runs")[0]["test/loss"] == [f"{value:.5g}" for value in loss]


def test_a_damaged_file_is_named_and_the_others_count(capsys):
    score(train("runs/a").model, "runs/a")
    Path("runs/a/evaluations/9.json").write_text('{"format": 1, "scores": [')
    columns, notes = table(capsys, "runs")
    assert "test/loss" in columns
    assert "9.json is damaged" in notes


def test_nothing_is_written_without_run_dir_or_without_a_plugin():
    seen = []

    @hookimpl
    def on_scores(scores):
        seen.append(scores)

    assert seen == [evaluate(make_model(), DATA, plugins=["run-info", on_scores])]
    with pytest.raises(UsageError, match="Add 'run-info'"):
        score(make_model(), "run", plugins=["csv"])
    assert not list(Path().iterdir())
