"""The everyday plugins, all in one run."""

import contextlib
import io
import json
import logging
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import ExponentialLR

from hookfit import accuracy, fit
from hookfit_checkpoint import Checkpoint
from hookfit_console import Log, LossSummary, Table
from hookfit_plot import Plot
from hookfit_recipes import EMA, Clip, EarlyStop, Freeze, Mixup, TimeLimit
from hookfit_schedulers import OneCycle, Plateau, Schedule, WarmupCosine
from reference import StopAt, make_loader, make_model, run_python, timeless

CLOCKED = ["elapsed_s", "samples_per_s"]


def optimizers(model):
    return [
        torch.optim.SGD(model[-1].parameters(), lr=0.3, momentum=0.9),
        torch.optim.AdamW(model[0].parameters(), lr=0.05),
        torch.optim.RMSprop(model[1].parameters(), lr=0.05),
    ]


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.rows = []

    def emit(self, record):
        self.rows.append({key: each for key, each in record.hookfit.items() if key != "time"})


def run(folder, *more, order=None):
    """Four epochs of three steps. Gives all that the run leaves behind, without clock times.

    `order` seeds a shuffle of the plugins. Each odd one reverses the even one before it.
    """
    logger = logging.Logger("together")
    logger.addHandler(lines := Lines())
    plugins = [
        "csv",
        "tensorboard",
        Checkpoint(monitor="val/loss"),
        Table(["*/*", "lr"]),
        Log(logger),
        summary := LossSummary(),
        Plot(every_s=3600),
        Schedule(ExponentialLR, "epoch", gamma=0.9, optimizer=0),
        Plateau(factor=0.5, patience=0, threshold=0.05, optimizer=0),
        WarmupCosine(2, optimizer=1),
        OneCycle(optimizer=2),
        EarlyStop(patience=9, restore_best=True),
        TimeLimit(hours=1),
        Clip(0.5),
        ema := EMA(0.7),
        Freeze(["0", "1"], thaw_epoch=2),
        Mixup(0.4),
        *more,
    ]
    if order is not None:
        random.Random(order // 2).shuffle(plugins)
        plugins = plugins[:: -1 if order % 2 else 1]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        state = fit(
            make_model(dropout=0.2, norm=True),
            make_loader(22, shuffle=True),
            optimizer=optimizers,
            val=make_loader(10, seed=2),
            metrics={"acc": accuracy},
            epochs=4,
            accumulate=2,
            val_every_steps=4,
            log_every_steps=2,
            plugins=plugins,
            run_dir=folder,
            progress=False,
        )
    if state.stop_reason != "epochs":
        return None
    events = EventAccumulator(f"{folder}/tensorboard").Reload()
    tags = [tag for tag in events.Tags()["scalars"] if not tag.endswith("samples_per_s")]
    last = sorted(Path(folder, "checkpoints").glob("step-*"))[-1]
    return {
        "model": bits(state.model.state_dict()),
        "averages": bits(ema.weights),
        "best": bits(load_file(f"{folder}/best.safetensors")),
        "last": bits(load_file(last / "model.safetensors")),
        "history": timeless(state.history),
        "csv": pd.read_csv(f"{folder}/metrics.csv", dtype=str).drop(columns=CLOCKED).to_csv(),
        "tensorboard": {tag: [[e.step, e.value] for e in events.Scalars(tag)] for tag in tags},
        "picture": Path(folder, "curves.png").read_bytes().hex(),
        "summary": summary.means,
        "log": timeless(lines.rows),
        "printed": printed.getvalue().splitlines(),
    }


def bits(weights):
    return {name: value.tolist() for name, value in weights.items()}


def assert_same(found, expected, but=()):
    for key in [key for key in expected if key not in but]:
        same = found[key] == expected[key]
        assert same, key if key == "picture" else (key, found[key], expected[key])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("unbroken"))
        return run("run")


def test_the_run_exercises_its_plugins(unbroken):
    history = unbroken["history"]
    assert history[-1]["lr"] < 0.3 * 0.9**3 * 0.6  # Plateau has acted.
    assert history[0]["train/grad_norm"] > 0.5
    assert unbroken["model"] == unbroken["best"]
    assert unbroken["last"] != unbroken["best"] != unbroken["averages"]
    assert [step for step, _ in unbroken["tensorboard"]["step/lr"]] == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize("order", range(4))
def test_the_order_of_the_list_changes_neither_weights_nor_logs(unbroken, order):
    assert_same(run("run", order=order), unbroken)


def test_a_run_stopped_at_every_step_ends_bit_identical(unbroken):
    for step in range(1, 13):
        run("run", StopAt(step), order=step)
    assert_same(run("run"), unbroken, but=["log", "printed"])


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_ends_bit_identical(unbroken):
    run("run", StopAt(5))
    code = """
        import json, pathlib, runpy, sys, warnings, hookfit
        warnings.simplefilter("error", hookfit.HookfitWarning)
        pathlib.Path("found.json").write_text(json.dumps(runpy.run_path(sys.argv[1])["run"]("run")))
    """
    run_python(code, __file__)
    found = json.loads(Path("found.json").read_text())
    assert_same(found, unbroken, but=["log", "printed"])
    assert found["log"] == unbroken["log"][2:]
