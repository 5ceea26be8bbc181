import csv
import io
import math

import pytest
import torch
from plugins.runs.parts import DATA, edit, refusal, scripted, stored, table, train

from hookfit import evaluate
from hookfit.toolkit import run_command
from hookfit_runs import load_runs


def sweep(scores):
    """`scores` has a list for each learning rate, with a value for each seed."""
    for lr, values in scores.items():
        for seed, value in enumerate(values):
            folder, config = f"runs/{lr}-{seed}", {"lr": lr, "seed": seed}
            train(folder, scripted("val/f1", 0.0, value), lr=lr, config=config)
            edit(f"{folder}/run.json", seed=seed)


@pytest.mark.parametrize("key", ["seed", "config.seed"])
def test_the_table_has_the_mean_and_spread_of_each_group(capsys, key):
    sweep({0.1: [1.0, 2.0, 3.0], 0.2: [4.0, 8.0], 0.3: [3.0]})
    columns, _ = table(
        capsys, "runs", "--mean-over", key, "--max", "val/f1", "--sort", "best/val/f1"
    )
    assert list(columns)[:4] == ["run", "runs", "config.lr", "best/val/f1(max)"]
    assert columns["run"] == ["0.2-0 +1", "0.3-0", "0.1-0 +2"]
    assert columns["runs"] == ["2", "1", "3"]
    assert columns["best/val/f1(max)"] == ["6 +- 2.8", "3", "2 +- 1"]


def test_csv_agrees_with_pandas(capsys):
    sweep({0.1: [0.11, 0.25, 0.37], 0.2: [0.4, 0.83]})
    capsys.readouterr()
    assert run_command(["runs", "--mean-over", "seed", "--csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    groups = load_runs().groupby("config.lr")["val/f1"]
    assert [float(row["val/f1"]) for row in rows] == pytest.approx(list(groups.mean()))
    assert [float(row["std/val/f1"]) for row in rows] == pytest.approx(list(groups.std()))


def test_nothing_distorts_a_mean_in_silence(capsys):
    sweep({0.1: [1.0, 3.0, 50.0], 0.2: [1.0, math.nan]})
    edit("runs/0.1-2/run.json", status="failed")
    edit("runs/0.1-1/run.json", status="stopped")
    evaluate(torch.nn.Linear(6, 3), DATA, run_dir="runs/0.1-0", plugins=["run-info"])
    columns, notes = table(capsys, "runs", "--mean-over", "seed")
    assert columns["val/f1"] == ["2 +- 1.4", "nan +- nan"]
    assert "0.1-2 is left out of the means: its status is failed" in notes
    assert "test/loss over 1" in notes


def test_a_setting_that_keeps_every_run_apart_is_named(capsys):
    for seed in range(2):
        train(f"runs/{seed}", config={"seed": seed, "title": f"try {seed}"})
    assert "they differ in config.title" in table(capsys, "runs", "--mean-over", "seed")[1]
    assert table(capsys, "runs", "--mean-over", "seed", "--mean-over", "title")[0]["runs"] == ["2"]
    assert "Did you mean" in refusal(capsys, "runs", "--mean-over", "sede")


def test_an_option_that_an_earlier_release_lacks_is_no_difference(capsys):
    sweep({0.1: [1.0, 2.0]})
    arguments = stored("runs/0.1-0/run.json")["arguments"]
    del arguments["val_first"], arguments["collate_fn"]
    edit("runs/0.1-0/run.json", arguments=arguments)
    assert table(capsys, "runs", "--mean-over", "seed")[0]["runs"] == ["2"]
