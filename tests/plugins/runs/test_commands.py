import csv
import io
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from plugins.runs.parts import edit, refusal, scripted, table, train
from wcwidth import wcswidth

from hookfit.toolkit import run_command
from hookfit_recipes import Clip
from reference import ROOT


def runs_with(values):
    """Copies of one run, named 0, 1 and so on, that differ in `config.x`. `...` leaves it out."""
    train("source")
    for number, value in enumerate(values):
        shutil.copytree("source", f"runs/{number}")
        edit(f"runs/{number}/run.json", config={} if value is ... else {"x": value})


def test_only_what_differs_is_listed(capsys):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.1)

    train("runs/a", config={"lr": 0.1, "same": 1})
    train("runs/b", Clip(max_norm=1.0), lr=0.2, config={"lr": 0.2, "same": 1})
    train("runs/c", optimizer=adam, config={"lr": 0.1, "same": 1})
    shutil.copytree(ROOT / "tests/stored/0.1.0", "runs/old")
    columns, notes = table(capsys, "runs")
    settings = {name: cells for name, cells in columns.items() if "." in name}
    assert settings == {
        "config.lr": ["0.1", "0.2", "0.1", "-"],
        "optimizers.0.class": ["SGD", "SGD", "Adam", "-"],
        "plugins.Clip": ["-", "True", "-", "-"],
    }
    assert list(columns)[-4:] == ["best/val/loss(min)", "val/loss", "val/acc", "train/loss"]
    assert columns["val/loss"][-1] == "0.40049"
    assert "add --max val/acc or --min val/acc" in notes


def test_sorting_puts_the_best_first_and_missing_values_last(capsys):
    for name, values in {"a": (0.9, 0.1), "b": (0.2, math.nan), "d": (0.5, 0.6)}.items():
        train(f"runs/{name}", scripted("val/f1", *values))
    train("runs/c")

    def order(*words):
        return "".join(table(capsys, "runs", *words)[0]["run"])

    assert order("--sort", "val/f1") == "adbc"
    assert order("--sort", "val/f1", "--reverse") == "dabc"
    assert order("--sort", "val/f1", "--max", "val/f1") == "dabc"
    assert order("--sort", "best/val/f1", "--max", "val/f1") == "adbc"
    assert order("--sort", "best/val/f1", "--min", "val/f1") == "abdc"
    assert "best/val/f1(max)" in table(capsys, "runs", "--max", "val/f1")[0]
    assert "Add --max val/f1" in refusal(capsys, "runs", "--sort", "best/val/f1")


def test_settings_sort_by_value(capsys):
    runs_with([..., 100, "auto", 1e-5, 9, [128], [64, 64]])
    cells = table(capsys, "runs", "--sort", "x")[0]["config.x"]
    assert cells == ["1e-05", "9", "100", "[64, 64]", "[128]", "auto", "-"]


def test_text_stays_text(capsys):
    values = ["007", 7, "NA", "1e3", 1e3, "true", True, "", None, "-", "猫", "a\n\x1b[2J", "=1+1"]
    runs_with(values)
    assert table(capsys, "runs")[0]["config.x"] == [
        *("'007'", "7", "NA", "'1e3'", "1000.0", "'true'", "True", "''", "None", "'-'", "猫"),
        *(r"'a\n\x1b[2J'", "=1+1"),
    ]
    run_command(["runs", "--csv", "--keys", "config.*"])
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert rows[0] == ["run", "config.x"]
    assert [rows[n][1] for n in (1, 4, 12, 13)] == ["007", "1e3", "a\n\x1b[2J", "'=1+1"]


@pytest.mark.parametrize("words", [["runs"], ["diff", "runs/0", "runs/1"]])
def test_a_table_fits_the_terminal(words, capsys, monkeypatch):
    runs_with(["猫" * 60 + "1", "猫" * 60 + "2"])
    titles = list(table(capsys, *words)[0])
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run_command(words)
    printed = capsys.readouterr().out
    assert max(map(wcswidth, printed.splitlines())) <= 50
    assert {*titles} <= {*printed.split()} and "猫1" in printed and "猫2" in printed


def test_typos_get_a_suggestion(capsys):
    train("runs/a", config={"width": 1, "a": {"size": 1}, "b": {"size": 2}})
    for words, message in [
        (["--sort", "val/los"], "Did you mean 'val/loss'?"),
        (["--sort", "widht"], "Did you mean 'config.width'?"),
        (["--keys", "size"], "could be 'config.a.size' or 'config.b.size'"),
        (["--max", "val/ac"], "Did you mean 'val/acc'?"),
        (["--max", "val/acc", "--min", "val/acc"], "both"),
        (["absent"], "absent does not exist"),
    ]:
        assert message in refusal(capsys, "runs", *words)


def test_a_damaged_run_is_named_beside_the_table(capsys):
    runs_with([1, 2])
    Path("runs/0/run.json").write_text("{")
    Path("runs/notes.txt").write_text("A shell's * matches this too.")
    columns, notes = table(capsys, "runs", *map(str, sorted(Path("runs").iterdir())))
    assert columns["run"] == ["runs/0", "runs/1"]
    assert columns["status"] == ["unreadable", "finished"] and "run.json is damaged" in notes


def test_diff_prints_only_what_differs(capsys):
    same = {"same": [1, 2], "whole": 1}
    train("a", scripted("score", 0.1, 0.1), config={**same, "flag": 1, "id": "7", "only": None})
    train("b", scripted("score", 0.1, 0.1 + 1e-9), config={**same, "flag": True, "id": 7})
    assert table(capsys, "diff", "a", "b")[0] == {
        "key": ["config.flag", "config.id", "config.only", "score"],
        "a": ["1", "'7'", "None", "0.1"],
        "b": ["True", "7", "-", "0.100000001"],
    }


def test_diff_of_equal_runs_and_of_one_set_aside(capsys):
    train("a")
    train("a")
    capsys.readouterr()
    assert run_command(["diff", "a/run.1.json", "a"]) == 0
    assert capsys.readouterr() == ("", "The runs do not differ.\n")


def test_diff_with_an_old_folder_compares_scores(capsys):
    runs_with([1, 2])
    columns, notes = table(capsys, "diff", "runs/0", str(ROOT / "tests/stored/0.1.0"))
    assert "val/loss" in columns["key"] and "config.x" not in columns["key"]
    assert "Only scores are compared" in notes
    assert "holds 2 runs" in refusal(capsys, "diff", "runs", "source")


@pytest.mark.slow
def test_a_pipe_that_closes_early_gives_no_traceback(monkeypatch):
    runs_with(["猫" * 30_000 + str(number) for number in range(3)])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "hookfit", "runs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b"run"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
