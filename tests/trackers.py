"""A small job for the tracker plugins, and each tracker read back with its makers' own reader."""

import json
import os
import signal
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hookfit import fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_mlflow import MLflow
from hookfit_wandb import WandB
from reference import Records, make_loader, make_model, sgd

ALL_STEPS, EPOCH_ENDS = list(range(1, 16)), [5, 10, 15]


class Crash:
    """Ends the run inside a step, so that no checkpoint of that step can be saved."""

    def __init__(self, step, error=None):
        # Under other names than the arguments, so that a resume does not compare them.
        self._at, self._raises = step, error or RuntimeError("crash")

    @hookimpl
    def on_gradients(self, state):
        if state.step == self._at and self._raises == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        if state.step == self._at:
            raise self._raises


def train(*plugins, checkpoint=True, data=None, **options):
    """Three epochs of five steps, with a record at each and a checkpoint at step 8."""
    saves = [Checkpoint(every_epochs=None, every_steps=8)] if checkpoint is True else []
    defaults = {"epochs": 3, "log_every_steps": 1, "run_dir": "run", "progress": False}
    return fit(
        make_model(dropout=0.2),
        data or make_loader(shuffle=True),
        val=make_loader(8, seed=2),
        optimizer=sgd,
        plugins=[*plugins, *saves],
        **defaults | options,
    )


def unbroken_curves(**options):
    """What the job's records say, without any tracker."""
    train(records := Records(), checkpoint=False, **options)

    def curve(key, *kinds):
        return [(each["step"], each[key]) for each in records if each["kind"] in kinds]

    return {
        "train/loss": curve("train/loss", "step"),
        "train/loss_epoch": curve("train/loss", "epoch"),
        "val/loss": curve("val/loss", "val", "epoch"),
    }


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "This never came true."
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Tracked:
    """A run as a tracker holds it. `notes` has the plugin's tags, without their prefix."""

    id: str
    status: str
    curves: dict
    notes: dict
    raw: object

    def steps(self, key="train/loss"):
        return [step for step, _ in self.curves.get(key, ())]

    def assert_whole(self, **options):
        expected = unbroken_curves(**options)
        assert {key: self.curves[key] for key in expected} == expected
        assert self.steps("epoch") == ALL_STEPS and self.status == "finished"


class MLflowRuns:
    """One experiment, in the SQLite store that the tests share unless `uri` is given."""

    plugin = MLflow

    def __init__(self, experiment, uri=None):
        import mlflow

        self.experiment, self.client = experiment, mlflow.MlflowClient(uri)

    @contextmanager
    def opened(self):
        import mlflow

        with mlflow.start_run() as run:
            yield run.info.run_id
            assert mlflow.active_run() is run
            assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
            mlflow.log_metric("own", 1.0)

    def runs(self):
        experiment = self.client.get_experiment_by_name(self.experiment).experiment_id
        found = self.client.search_runs([experiment], order_by=["start_time"])
        return [self._read(run) for run in found]

    def _read(self, run):
        name, tags = run.info.run_id, run.data.tags
        curves = {
            key: sorted((m.step, m.value) for m in self.client.get_metric_history(name, key))
            for key in run.data.metrics
        }
        notes = {key.removeprefix("hookfit."): value for key, value in tags.items()}
        notes["parent"] = tags.get("mlflow.parentRunId")
        return Tracked(name, run.info.status.lower(), curves, notes, run)


class WandBRuns:
    """The offline logs in a folder, as `wandb leet inspect` prints them. A run may have several."""

    plugin = WandB

    def __init__(self, folder):
        self.folder = Path(folder)

    @contextmanager
    def opened(self):
        import wandb

        with wandb.init() as run:
            for _ in range(50):  # W&B's own step is now past the job's last.
                run.log({"before": 0})
            yield run.id
            assert wandb.run is run
            run.log({"own": 1.0, "step": 0})

    def runs(self):
        import wandb

        reader = [wandb.util.get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        logs = []
        for path in self.folder.glob("wandb/offline-run-*/*.wandb"):
            command = [*reader, "--run-file", path, self.folder / "wandb"]
            lines = subprocess.run(command, capture_output=True, check=True).stdout
            records = [json.loads(line) for line in lines.splitlines()]
            logs += [(each["run"], records) for each in records if "run" in each][:1]
        by_id = defaultdict(list)
        for run, records in sorted(logs, key=lambda log: log[0]["start_time"]):
            by_id[run["run_id"]] += records
        return [self._read(name, records) for name, records in by_id.items()]

    def _read(self, name, records):
        curves, notes, status = defaultdict(list), {}, "running"
        for record in records:
            row = record.get("history", {}).get("item", {})
            for key, value in row.items():
                curves[key].append((row.get("step"), value))
            for key, value in record.get("summary", {}).get("update", {}).items():
                notes[key.removeprefix("hookfit/")] = value
            if "exit" in record:
                status = {0: "finished", 1: "failed", 255: "killed"}[record["exit"]["exit_code"]]
        return Tracked(name, status, dict(curves), notes, records)


@contextmanager
def fresh_mlflow(tmp_path, monkeypatch):
    experiment = os.urandom(8).hex()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment)
    yield MLflowRuns(experiment)


@contextmanager
def fresh_wandb(tmp_path, monkeypatch):
    import wandb

    wandb.teardown()  # The client reads its variables once.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield WandBRuns(tmp_path)
    wandb.teardown()
