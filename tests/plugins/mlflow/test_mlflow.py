"""What is particular to MLflow. `tests/plugins/test_trackers.py` has resumes and open runs."""

import math
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from hookfit import HookfitWarning, ResumeWarning, UsageError, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_mlflow import MLflow
from reference import Records, StopAt, run_python
from trackers import ALL_STEPS, Crash, MLflowRuns, free_port, fresh_mlflow, train, wait_until


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    with fresh_mlflow(tmp_path, monkeypatch) as runs:
        yield runs


def test_the_description_is_in_params_and_a_change_in_tags(store):
    config = {"width": 8, "data": {"name": "größe 猫"}, "api_key": "abc"}
    train(MLflow(tags={"team": 7}), config=config, epochs=1)
    with pytest.warns(ResumeWarning, match="config.width"):
        train(MLflow(), config=config | {"width": 9, "new": True}, epochs=2)
    (run,) = store.runs()
    expected = {
        "config.width": "8",
        "config.new": "True",
        "config.data.name": "größe 猫",
        "config.api_key": "<hidden>",
        "arguments.epochs": "1",
        "model.parameters": "83",
        "optimizers.0.groups.0.lr": "0.1",
        "plugins.Checkpoint.every_steps": "8",
    }
    assert expected.items() <= run.raw.data.params.items()
    tags = {"changed.config.width": "9", "changed.arguments.epochs": "2", "total_steps": "10"}
    assert (tags | {"team": "7"}).items() <= run.notes.items()
    assert run.raw.info.run_name == "run"


def test_any_key_and_any_value(store):
    keys = ["top@1", "top#1", "top_1", "猫/größe", "/a//b/", "../x", "a/./b", ".", "", "a\n"]
    keys += ["k" * 300, "k" * 301, "half \ud800"]
    numbers = {key: float(index) for index, key in enumerate(keys)}
    odd = {"nan": math.nan, "inf": math.inf, "flag": True, "none": None, "text": "007"}

    @hookimpl
    def transform_record(record):
        return {**record, **numbers, **odd} if record["kind"] == "step" else None

    config = numbers | {"long": "é" * 9000, "nul": "a\0b"} | {f"n{i}": i for i in range(150)}
    train(MLflow(), transform_record, config=config, steps=1, epochs=None, checkpoint=False)
    (run,) = store.runs()
    metrics, params = run.raw.data.metrics, run.raw.data.params
    usual = {"epoch", "lr", "samples_per_s", "train/loss", "val/loss", *odd}
    assert sorted(metrics[key] for key in metrics.keys() - usual) == list(numbers.values())
    assert (metrics["top_1"], metrics["猫/größe"], metrics["flag"]) == (2, 3, 1)
    assert math.isnan(metrics["nan"]) and metrics["inf"] == sys.float_info.max
    assert "none" not in metrics and run.notes["record.text"] == "007"
    assert sum(key.startswith("config.") for key in params) == len(config)
    assert params["config.long"] == "é" * 5997 + "..." and params["config.nul"] == r"a\x00b"


def test_the_best_weights(store, tmp_path):
    store.client.create_experiment(store.experiment, artifact_location=str(tmp_path / "artifacts"))
    train(plugin := MLflow(best_weights=True), Checkpoint(monitor="val/loss"), checkpoint=False)
    copy = store.client.download_artifacts(plugin.run_id, "best.safetensors", str(tmp_path))
    assert Path(copy).read_bytes() == Path("run/best.safetensors").read_bytes()


def test_the_experiment_of_the_argument_and_of_set_experiment(store, monkeypatch):
    import mlflow

    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # Both are put back afterwards.
    mlflow.set_experiment(chosen := f"{store.experiment} set")
    train(MLflow(), checkpoint=False, epochs=1)
    train(MLflow(given := f"{store.experiment} é", name="猫"), checkpoint=False, epochs=1)
    assert [run.raw.info.run_name for run in MLflowRuns(chosen).runs()] == ["run"]
    assert [run.raw.info.run_name for run in MLflowRuns(given).runs()] == ["猫"]


@pytest.fixture
def default_experiment(monkeypatch):
    """Sets the client's default as a Databricks notebook does, through one of its providers."""
    from mlflow.tracking.default_experiment import registry

    def provide(experiment_id):
        provider = SimpleNamespace(in_context=lambda: True, get_experiment_id=lambda: experiment_id)
        monkeypatch.setattr(registry, "_default_experiment_provider_registry", [provider])

    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    return provide


def test_the_clients_default_experiment(store, default_experiment):
    default_experiment(store.client.create_experiment(store.experiment))
    with pytest.raises(RuntimeError, match="crash"):
        train(MLflow(), Crash(11))
    train(MLflow())
    (run,) = store.runs()
    run.assert_whole()


@pytest.mark.parametrize("default", [None, "987654321"])
def test_a_default_experiment_that_the_store_lacks(store, default_experiment, default):
    default_experiment(default)
    train(plugin := MLflow(), checkpoint=False, epochs=1)
    experiment = store.client.get_experiment(store.client.get_run(plugin.run_id).info.experiment_id)
    assert experiment.name == "Default"


@pytest.mark.slow
def test_the_default_experiment_of_a_second_workspace(monkeypatch):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    shutil.copy(os.environ["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///"), "spaces.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('spaces.db').absolute()}")
    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    run_python("""
        import mlflow
        from trackers import MLflow, train
        mlflow.create_workspace("team")
        mlflow.set_workspace("team")
        train(plugin := MLflow(), checkpoint=False, epochs=1)
        found = mlflow.get_experiment(mlflow.get_run(plugin.run_id).info.experiment_id)
        assert (found.name, found.workspace) == ("Default", "team") and found.experiment_id != "0"
    """)


def test_tags_and_the_name_have_no_credential(store):
    tags = {"hf_token": "s3cr3t", "data": "https://me:s3cr3t@host/a", "pad_token": "PAD"}
    train(MLflow(name="token=s3cr3t", tags=tags), checkpoint=False, epochs=1)
    (run,) = store.runs()
    assert "s3cr3t" not in repr(run.raw.to_dictionary()) and run.notes["pad_token"] == "PAD"


def test_the_run_of_mlflow_run_id_is_used_resumed_and_ended(store, monkeypatch):
    made = store.client.create_run(store.client.create_experiment(store.experiment))
    monkeypatch.setenv("MLFLOW_RUN_ID", made.info.run_id)
    with pytest.raises(RuntimeError, match="crash"):
        train(MLflow(), Crash(11))
    train(MLflow())
    (run,) = store.runs()
    run.assert_whole()

    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(UsageError, match=r"has no run 0+\. Set MLFLOW_RUN_ID"):
        train(MLflow(), checkpoint=False)


def test_a_deleted_run_is_replaced(store):
    train(plugin := MLflow(), StopAt(7))
    store.client.delete_run(plugin.run_id)
    train(MLflow())
    (run,) = store.runs()
    run.assert_whole()


@contextmanager
def answering(status):
    """A web server that is not MLflow's. It gives every request the same status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def assert_refused(uri, message):
    records = Records()
    with pytest.raises(UsageError, match=message) as caught:
        train(MLflow(tracking_uri=uri), records, checkpoint=False)
    assert not records
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.timeout(60)  # The client alone would retry each of these for longer.
def test_a_wrong_address_is_an_error_before_the_first_step():
    closed = f"http://me:hunter2@127.0.0.1:{free_port()}"
    assert "hunter2" not in assert_refused(closed, "refused.*MLFLOW_TRACKING_URI")
    assert_refused("127.0.0.1:5000", "lacks http://.*such as http://")
    assert_refused("htp://127.0.0.1:5000", "such as http://")
    Path("folder.db").mkdir()
    assert_refused("sqlite:///folder.db", "unable to open")
    for status in (404, 503):
        with answering(status) as url:
            assert_refused(url, f"{status}.*MLFLOW_TRACKING_URI")


@pytest.mark.slow
def test_jobs_that_start_at_once_on_a_new_database():
    job = """
        import sys, pathlib, mlflow.store.tracking.sqlalchemy_store
        from trackers import MLflow, train, wait_until
        train(checkpoint=False, epochs=1)
        pathlib.Path(f"ready-{sys.argv[1]}").touch()
        wait_until(lambda: len([*pathlib.Path().glob("ready-*")]) == 2)
        train(MLflow("sweep", tracking_uri="sqlite:///new.db"), checkpoint=False)
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: run_python(job, name), "ab"))
    runs = MLflowRuns("sweep", f"sqlite:///{Path('new.db').absolute()}").runs()
    assert [run.steps() for run in runs] == [ALL_STEPS] * 2


def test_missing_credentials_are_an_error_before_the_first_step():
    with answering(401) as url:
        assert_refused(url, "401.*MLFLOW_TRACKING_TOKEN")


class Server:
    """`mlflow server` on a copy of the tests' store, because making a new one is slow."""

    def __init__(self, folder):
        shutil.copy(os.environ["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///"), folder / "s.db")
        self.folder, self.port = folder, free_port()
        self.url, self.process = f"http://127.0.0.1:{self.port}", None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", "--workers=1"]
        command += [f"--port={self.port}", f"--backend-store-uri=sqlite:///{self.folder}/s.db"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True)
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "The server did not start."
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
            return True

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.mark.slow
def test_a_server_that_is_stopped_and_started_in_mid_run(server, store):
    served = MLflowRuns(store.experiment, server.url)
    plugin, before = MLflow(tracking_uri=server.url, best_weights=True), random.getstate()

    @hookimpl
    def on_step_end(state):
        if state.step == 4:
            server.stop()
        if state.step == 6:
            wait_until(lambda: plugin._link._sender.trouble)
        if state.step == 12:
            server.start()
            wait_until(lambda: served.runs()[0].steps() == ALL_STEPS[:11])  # It catches up now.

    with pytest.warns(HookfitWarning, match="cannot send.*Training goes on") as caught:
        train(plugin, on_step_end, Checkpoint(monitor="val/loss"), checkpoint=False)
    assert sum(each.category is HookfitWarning for each in caught) == 1
    assert random.getstate() == before
    (run,) = served.runs()
    run.assert_whole()
    assert [each.path for each in served.client.list_artifacts(run.id)] == ["best.safetensors"]


@pytest.mark.slow
def test_a_server_that_is_down_at_the_checkpoint_at_the_resume_and_at_the_end(server, store):
    @hookimpl
    def on_step_end(state):
        if state.step == 4:
            server.stop()

    def impatient():
        return MLflow(tracking_uri=server.url, wait_seconds=0.5)

    with pytest.warns(HookfitWarning) as caught, pytest.raises(RuntimeError, match="crash"):
        train(impatient(), on_step_end, Crash(11))
    assert " to 10 and its final status" in str(caught[-1].message)
    with pytest.warns(HookfitWarning) as caught:
        assert train(impatient()).step == 15
    assert " to 15 and its final status" in str(caught[-1].message)

    server.start()
    with pytest.warns(ResumeWarning, match="trains no further"):
        train(MLflow(tracking_uri=server.url))
    (run,) = MLflowRuns(store.experiment, server.url).runs()
    run.assert_whole()


def test_the_clients_own_retries_draw_no_random_number(monkeypatch):
    import mlflow

    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    train(MLflow(), checkpoint=False, epochs=1)
    before = random.getstate()
    with answering(503) as url, pytest.raises(mlflow.MlflowException, match="503"):
        mlflow.MlflowClient(url).get_experiment("0")
    assert random.getstate() == before
