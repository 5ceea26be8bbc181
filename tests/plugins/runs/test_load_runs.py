import shutil
from pathlib import Path

import pandas as pd
import pytest
from plugins.runs.parts import edit, scripted, train

from hookfit import HookfitWarning, UsageError
from hookfit_recipes import EarlyStop
from hookfit_runs import RunInfo, load_runs
from reference import ROOT


def test_a_row_has_settings_and_last_and_best_values():
    for name, lr in (("a", 0.1), ("deep/b", 0.5)):
        train(f"runs/{name}", scripted("val/loss", 3, lr, 2), lr=lr, epochs=3, config={"lr": lr})
    frame = load_runs("runs")
    assert list(frame.index) == ["a", "deep/b"]
    assert list(map(Path, frame["folder"])) == [Path("runs/a"), Path("runs/deep/b")]
    for column in ("config.lr", "optimizers.0.groups.0.lr", "best/val/loss"):
        assert list(frame[column]) == [0.1, 0.5]
    assert list(frame["val/loss"]) == [2, 2] and list(frame["best_step/val/loss"]) == [8, 8]


def test_the_direction_is_never_guessed():
    accuracy = scripted("val/acc", 0.2, 0.9, 0.5)
    train("runs/a", accuracy, epochs=3)
    assert "best/val/acc" not in load_runs()
    assert load_runs(modes={"val/acc": "max"})["best/val/acc"].item() == 0.9

    train("runs/b", accuracy, EarlyStop("val/acc", mode="max", patience=9), epochs=3)
    assert list(load_runs()["best/val/acc"]) == [0.9, 0.9]
    assert load_runs().attrs["modes"] == {"train/loss": "min", "val/loss": "min", "val/acc": "max"}
    assert list(load_runs(modes={"val/acc": "min"})["best/val/acc"]) == [0.2, 0.2]

    train("runs/c", accuracy, epochs=3, info=[RunInfo("val/acc", "min")])
    assert "best/val/acc" not in load_runs()


def test_a_log_gives_the_same_scores_as_the_run_file():
    train("runs/new", "csv", scripted("phase", "007", "1e3"), log_every_steps=1, val_every_steps=3)
    Path("runs/old").mkdir()
    shutil.copy("runs/new/metrics.csv", "runs/old")
    frame = load_runs(modes={"val/acc": "max"})
    scores = frame.loc[:, "epoch":]
    assert {"phase", "lr", "best/val/acc"} <= set(scores)
    assert scores.loc["old"].to_dict() == scores.loc["new"].to_dict()


def test_folders_of_the_first_release_are_listed():
    released = ROOT / "tests/stored/0.1.0"
    shutil.copytree(released, "runs/whole")
    shutil.copytree(released / "checkpoints", "runs/no-log/checkpoints")
    frame, log = load_runs(), pd.read_csv(released / "metrics.csv")
    assert list(frame.index) == ["no-log", "whole"]
    assert frame.loc["whole", "best/val/loss"] == pytest.approx(log["val/loss"].min())
    assert frame.loc["whole", "train/loss"] == pytest.approx(log["train/loss"].dropna().iloc[-1])


def test_pending_rows_count():
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("kind,epoch,step,val/loss\nepoch,1,4,0.5\n")
    Path("run/metrics.pending.csv").write_text("kind,epoch,step,val/loss\nepoch,2,8,0.25\n")
    assert load_runs("run")["best/val/loss"].item() == 0.25


def test_values_keep_their_types():
    texts = {"a": "007", "b": "NA", "c": "1e3", "d": "true", "e": ""}
    train("runs/a", scripted("status", "mine", "mine"), config=texts)
    shutil.copytree(ROOT / "tests/stored/0.1.0", "runs/old")
    edit("runs/a/run.json", seed=2**63 + 1)
    row = load_runs().loc["a"]
    assert {key: row[f"config.{key}"] for key in texts} == texts
    assert (row["seed"], row["status"], row["last/status"]) == (2**63 + 1, "finished", "mine")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        (lambda path: path.write_bytes(b"\x80\x81"), "is damaged"),
        (lambda path: path.write_text("[]"), "has no format number"),
        (lambda path: edit(path, format=2), "has format 2.*Upgrade"),
        (lambda path: edit(path, last=None), "'last' is missing"),
        (lambda path: edit(path, starts=[]), "'starts' is empty"),
        (lambda path: edit(path, min={"val/loss": 1}), "'min.val/loss' is 1, not an object"),
    ],
)
def test_a_bad_file_is_named_and_hides_nothing(damage, message):
    state = train("runs/good", "csv")
    shutil.copytree("runs/good", "runs/bad")
    damage(Path("runs/bad/run.json"))
    with pytest.warns(HookfitWarning, match=f"bad.run.json .*{message}"):
        frame = load_runs()
    assert list(frame["status"]) == ["unreadable", "finished"]
    assert list(frame["val/loss"]) == [state.history[-1]["val/loss"]] * 2


def test_bad_input():
    train("runs/a")
    Path("empty").mkdir()
    for folder, modes, message in [
        ("absent", None, "absent does not exist"),
        ("empty", None, "no run in empty.*run-info"),
        ("runs", {"val/ac": "max"}, "Did you mean 'val/acc'"),
        ("runs", {"val/acc": "high"}, "mode='max'"),
        ("runs", "max", "not a mapping"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_runs(folder, modes=modes)
