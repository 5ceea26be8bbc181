"""Today's code goes on with a run that an earlier release stopped."""

import csv
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hookfit import ResumeWarning
from hookfit_checkpoint import load_weights
from reference import StopAt, assert_same_weights, timeless

HERE = Path(__file__).parent
SCRIPT = runpy.run_path(str(HERE / "stopped_run.py"))
train, STOP_STEP = SCRIPT["train"], SCRIPT["STOP_STEP"]


@pytest.fixture(params=["0.1.0", "snapshot-2", "0.2.0"])
def stored(request):
    return HERE / request.param


def rows(run_dir):
    with Path(run_dir, "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def points(run_dir):
    events = EventAccumulator(f"{run_dir}/tensorboard").Reload()
    tags = [tag for tag in events.Tags()["scalars"] if not tag.endswith("samples_per_s")]
    return {tag: events.Scalars(tag) for tag in tags}


def curves(run_dir):
    return {tag: [(p.step, p.value) for p in each] for tag, each in points(run_dir).items()}


def assert_same_tensors(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("stops_again", [False, True])
def test_it_ends_as_an_unbroken_run_does(stored, stops_again, capsys):
    shutil.copytree(stored, "run")
    if stops_again:
        train("run", StopAt(STOP_STEP + 1), seed=1)
    (resumed, ema), (unbroken, unbroken_ema) = train("run", seed=2), train("unbroken")
    assert f"Resumed at step {STOP_STEP} " in capsys.readouterr().err

    assert (resumed.step, resumed.stop_reason) == (unbroken.step, unbroken.stop_reason)
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert_same_weights(resumed.model, unbroken.model)
    assert_same_tensors(ema.weights, unbroken_ema.weights)
    for name in ("best", f"checkpoints/step-{resumed.step:08}/model"):
        assert_same_tensors(
            *(load_file(f"{run}/{name}.safetensors") for run in ("run", "unbroken"))
        )
    assert timeless(rows("run")) == timeless(rows("unbroken"))
    assert curves("run") == curves("unbroken")


def test_its_logs_are_continued_and_nothing_is_set_aside(stored):
    shutil.copytree(stored, "run")
    train("run", seed=1)
    train("unbroken")
    before, after = rows(stored), rows("run")
    assert len(after) > len(before) and after[: len(before)] == before
    continued = points("run")
    for tag, earlier in points(stored).items():
        assert continued[tag][: len(earlier)] == earlier  # With their clock times.
    for pattern in ("*", "checkpoints/*"):
        found, expected = ({p.name for p in Path(run).glob(pattern)} for run in ("run", "unbroken"))
        assert found == expected


def test_its_best_weights_load(stored):
    load_weights(model := SCRIPT["NoisyLinear"](), stored)
    x, y = SCRIPT["make_loader"](8).dataset.tensors
    scores = [float(row["val/loss"]) for row in rows(stored) if row["val/loss"]]
    assert (model.eval()(x) - y).abs().mean().item() == min(scores)


def test_a_run_that_was_stored_without_an_id_gets_the_same_one_each_time():
    for run_dir in ("first", "second"):
        shutil.copytree(HERE / "0.1.0", run_dir)
    assert train("first")[0].run_id == train("second")[0].run_id != ""


def test_the_run_needs_its_plugins_state_and_rounds_nothing():
    state, ema = train("run")
    best = min(state.history, key=lambda record: record["val/loss"])
    assert best["step"] < STOP_STEP < state.step and "has not improved" in state.stop_reason
    assert all(each.param_groups[0]["lr"] < 0.25 for each in state.optimizers)
    last = load_file(f"run/checkpoints/step-{state.step:08}/model.safetensors")
    for tensor in (*last.values(), *ema.weights.values()):
        assert not (tensor * 2**40).frac().any()


def test_state_that_no_state_dict_holds_comes_back():
    train = runpy.run_path(str(HERE / "hidden_state_run.py"))["train"]
    for run_dir in ("run", "changed"):
        shutil.copytree(HERE / "0.2.0-hidden-state", run_dir)
    resumed, unbroken = train("run"), train("unbroken")
    assert resumed.resumed and not resumed.inexact
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert_same_weights(resumed.model, unbroken.model)
    with pytest.warns(ResumeWarning, match="config.width was 3 and is now 4"):
        train("changed", config={"width": 4})
