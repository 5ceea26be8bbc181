import math
import re
import signal
from pathlib import Path

import pytest
import torch
from plugins.runs.parts import DATA, edit, scripted, stored, train

from hookfit import (
    HookfitWarning,
    ResumeWarning,
    UsageError,
    World,
    describe,
    finish,
    hookimpl,
    init,
    snapshot,
    train_epoch,
)
from hookfit_recipes import Clip, EarlyStop
from hookfit_runs import RunInfo, load_runs
from reference import ROOT, Records, StopAt, make_model, run_python


def status(folder="run"):
    return load_runs(folder)["status"].item()


def start(**options):
    return init(make_model(), DATA, plugins=["run-info"], run_dir="run", progress=False, **options)


def test_the_file_describes_the_run():
    state = train("run", Clip(max_norm=0.5), config={"width": 8, "api_key": "abc"}, epochs=3)
    info = stored()
    assert {part: info[part] for part in describe(state)} == describe(state)
    assert info["config"] == {"width": 8, "api_key": "<hidden>"}
    assert (info["format"], info["run_id"]) == (1, state.run_id)
    assert (info["status"], info["reason"]) == ("finished", "epochs")
    assert info["seed"] == torch.initial_seed()
    assert info["versions"]["torch"] == torch.__version__ and "hookfit_recipes" in info["versions"]
    assert info["last"] == {key: each for key, each in state.history[-1].items() if key != "kind"}
    lowest = min(state.history, key=lambda record: record["val/loss"])
    assert info["min"]["val/loss"] == {"value": lowest["val/loss"], "step": lowest["step"]}
    assert [path.name for path in Path("run").iterdir()] == ["run.json"]


def test_the_manual_names_every_part_of_the_file():
    train()
    page = (ROOT / "docs/runs.md").read_text(encoding="utf-8").partition("## The format")[2]
    info = stored()
    parts = {*info, *info["starts"][0], *info["git"], *info["hardware"]}
    assert parts <= set(re.findall(r"`(\w+)`", page))


def test_values_that_json_lacks_come_back():
    plugins = scripted("val/odd", 2.0, math.nan), scripted("note", "nan", "nan")
    train("run", *plugins, config={"limit": math.inf, "name": "\udcff 猫"})
    assert stored()["min"]["val/odd"] == stored()["max"]["val/odd"] == {"value": 2.0, "step": 4}
    assert stored()["config"]["name"] == "\udcff 猫"
    row = load_runs("run").iloc[0]
    assert math.isnan(row["val/odd"]) and row["note"] == "nan"


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (OSError("no s3://me:pw@bucket"), ["failed", "OSError: no s3://<hidden>@bucket"]),
        (KeyboardInterrupt(), ["interrupted", "KeyboardInterrupt"]),
    ],
)
def test_an_error_is_recorded(error, ending):
    @hookimpl
    def on_step_end(state):
        if state.step == 6:
            raise error

    with pytest.raises(type(error)):
        train("run", on_step_end)
    info = stored()
    assert [info["status"], info["reason"]] == ending
    assert info["last"]["step"] == 6 and info["min"]["val/loss"]["step"] == 4


def test_a_signal_that_checkpoint_holds_is_an_interruption():
    @hookimpl
    def on_step_end():
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train("run", "checkpoint", on_step_end)
    assert [stored()["status"], stored()["reason"]] == ["interrupted", "SIGINT"]


def test_each_resume_is_kept_with_what_changed():
    first = train("run", StopAt(6), config={"note": "a", "gone": None})
    with pytest.warns(ResumeWarning, match="config.note"):
        train("run", resume=first, epochs=3, config={"note": "b"})
    earlier, later = stored()["starts"]
    assert (earlier["status"], earlier["reason"], earlier["last_step"]) == (
        "stopped",
        "asked to",
        6,
    )
    assert (later["step"], later["resumed"], later["status"]) == (6, True, "finished")
    assert later["changed"] == {
        "config.note": {"from": "a", "to": "b"},
        "config.gone": {"from": None},
        "arguments.epochs": {"from": 2, "to": 3},
        "plugins.StopAt": {"from": True},
        "plugins.StopAt.step": {"from": 6},
    }
    assert load_runs("run")["resumes"].item() == 1


def test_an_inexact_resume_says_why():
    first = train("run", Clip(max_norm=1.0))
    with pytest.warns(ResumeWarning):
        train("run", Clip(max_norm=2.0), resume=first, epochs=3)
    assert "max_norm" in stored()["starts"][1]["inexact"][0]


def test_a_resume_forgets_scores_past_its_snapshot():
    saved = {}

    @hookimpl
    def on_save_point(state):
        saved[state.step] = snapshot(state)

    train("run", scripted("val/x", 5, 9), on_save_point)
    train("run", scripted("val/x", 5, 3), resume=saved[4])
    assert stored()["max"]["val/x"] == {"value": 5, "step": 4}


def test_a_run_without_a_history_keeps_its_last_loss():
    options = {"val": None, "epochs": None, "steps": 3, "log_every_steps": 1}
    state = train("run", records := Records(), **options)
    with pytest.warns(ResumeWarning, match="no further"):
        train("run", resume=state, **options)
    assert stored()["last"]["train/loss"] == records[-1]["train/loss"]


@pytest.mark.parametrize("content", [None, b"{", b'{"format": 2}'])
def test_a_new_run_in_a_used_folder_loses_nothing(content, capsys):
    train()
    if content:
        Path("run/run.json").write_bytes(content)
    before = Path("run/run.json").read_bytes()
    state = train()
    assert Path("run/run.1.json").read_bytes() == before
    assert stored()["run_id"] == state.run_id and len(stored()["starts"]) == 1
    assert "kept as run.1.json" in capsys.readouterr().err


def test_a_live_run_is_running_and_keeps_its_folder():
    state = train_epoch(start(epochs=2))
    assert status() == "running"
    with pytest.raises(UsageError, match="Another live run"):
        train()
    assert stored()["run_id"] == state.run_id and status() == "running"
    finish(state)
    assert status() == "finished"


def test_a_run_on_another_machine_is_judged_by_its_last_write():
    train()
    edit("run/run.json", status="running", hardware={"host": "elsewhere"})
    assert status() == "running"
    edit("run/run.json", updated="2020-01-01T00:00:00+00:00")
    assert status() == "silent"


@pytest.mark.parametrize(("wait", "log"), [("_SIGN_OF_LIFE", None), ("_STEP_RECORDS", 1)])
def test_the_file_is_also_written_inside_a_long_epoch(wait, log, monkeypatch):
    monkeypatch.setattr(f"hookfit_runs.run_info.{wait}_EVERY_S", 0)
    steps = []

    @hookimpl
    def on_step_end():
        steps.append(stored()["last"]["step"])

    train("run", on_step_end, epochs=1, log_every_steps=log)
    assert steps == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_is_shown_so_and_can_go_on():
    code = """
        import os, signal
        from plugins.runs.parts import hookimpl, train

        @hookimpl
        def on_step_end(state):
            if state.step == 11:
                os.kill(os.getpid(), signal.SIGKILL)

        train("run", "checkpoint", on_step_end, epochs=3)
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    whole = train("whole", epochs=3)
    row = load_runs("run").iloc[0]
    assert (row["status"], row["val/loss"]) == ("killed", whole.history[1]["val/loss"])
    train("run", "checkpoint", epochs=3)
    assert [each["status"] for each in stored()["starts"]] == ["killed", "finished"]
    assert stored()["min"]["val/loss"] == stored("whole/run.json")["min"]["val/loss"]


def test_only_rank_0_writes():
    @hookimpl
    def get_world():
        return World(rank=1)

    train("run", get_world)
    assert not Path("run").exists()


def test_a_failed_write_does_not_end_the_run():
    @hookimpl
    def on_step_end(state):
        if state.step == 1:
            Path("run/run.json").unlink()
            Path("run/run.json").mkdir()
        if state.step == 9:
            Path("run/run.json").rmdir()

    with pytest.warns(HookfitWarning, match="could not write") as caught:
        train("run", on_step_end, epochs=3)
    assert len(caught) == 1 and stored()["status"] == "finished"


def test_monitors_tell_which_way_is_better():
    def stopper(mode):
        return EarlyStop("val/acc", mode=mode, patience=9)

    train("run", stopper("max"))
    assert stored()["modes"] == {"val/acc": "max"}
    train("run", stopper("max"), info=[RunInfo("val/acc", "min")])
    assert stored()["modes"] == {"val/acc": "min"}


def test_bad_arguments():
    for build, message in [
        (lambda: RunInfo("val/acc"), "mode='max'"),
        (lambda: RunInfo(mode="max"), "would be ignored"),
        (lambda: train(info=[RunInfo("val/ac", "max")]), "Did you mean 'val/acc'"),
        (lambda: train("run", RunInfo()), "twice"),
    ]:
        with pytest.raises(UsageError, match=message):
            build()
