"""What holds for several of the plugins that report on a run."""

import errno
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hookfit import UsageError, finish, fit, hookimpl, init, plugin, train_epoch
from reference import ROOT, make_batches, make_model, run_python

DATA = make_batches(4, 4)
LOGS = pytest.mark.parametrize("name", ["csv", "tensorboard"])


def options(*plugins, **more):
    settings = {"epochs": 3, "log_every_steps": 1, "run_dir": "run", "progress": False}
    return {"plugins": plugins, **settings, **more}


def start(*plugins, **more):
    return init(make_model(), DATA, **options(*plugins, **more))


def train(*plugins, **more):
    return fit(make_model(), DATA, **options(*plugins, **more))


def logged_steps(name):
    if name == "csv":
        return pd.read_csv("run/metrics.csv").query("kind == 'step'")["step"].tolist()
    return [each.step for each in EventAccumulator("run/tensorboard").Reload().Scalars("step/lr")]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@LOGS
@pytest.mark.parametrize("shares_the_instance", [False, True])
def test_a_second_live_run_is_refused_and_the_first_loses_nothing(name, shares_the_instance):
    first = train_epoch(start(instance := plugin(name)))
    with pytest.raises(UsageError, match=r"Another live run.*its own run_dir="):
        start(instance if shares_the_instance else name, run_dir=Path("run/../run").absolute())
    finish(train_epoch(train_epoch(first)))
    assert logged_steps(name) == [1, 2, 3, 4, 5, 6]
    assert os.listdir("run") == [instance.path.name]
    train(name)


@pytest.mark.slow
@LOGS
def test_a_run_in_another_process_is_refused(name):
    first = start(name)
    code = """
        import sys
        from hookfit import fit
        from reference import make_batches, make_model
        fit(make_model(), make_batches(4), plugins=sys.argv[1:], run_dir="run")
    """
    assert "Another live run" in run_python(code, name, check=False).stderr
    finish(first)


def test_live_runs_with_logs_of_their_own_may_share_a_folder():
    states = [
        start(plugin("csv", filename=f"{each}.csv"), plugin("tensorboard", folder=each))
        for each in "ab"
    ]
    for state in states:
        finish(train_epoch(state))
    assert sorted(os.listdir("run")) == ["a", "a.csv", "b", "b.csv"]


@pytest.mark.slow
@LOGS
def test_a_dropped_or_failed_run_does_not_keep_the_log(name, no_collector):
    @hookimpl
    def on_step_end():
        raise RuntimeError("broken")

    kept = plugin(name)
    train_epoch(start(kept))
    with pytest.raises(RuntimeError, match="broken"):
        train(name, on_step_end)
    train(name)
    assert logged_steps(name) == [1, 2, 3, 4, 5, 6]


@LOGS
def test_an_unfinished_run_can_be_resumed_but_not_also_continued(name):
    first = train_epoch(start(name))
    second = start(name, resume=first)
    with pytest.raises(UsageError, match="resumed from this one"):
        train_epoch(first)
    finish(first)
    with pytest.raises(UsageError, match="Another live run"):
        start(name)
    finish(train_epoch(train_epoch(second)))
    assert logged_steps(name) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs fork")
def test_a_forked_worker_that_outlives_a_killed_run_does_not_keep_the_logs():
    code = """
        import os, signal, sys
        from hookfit import init
        from reference import make_batches, make_model

        state = init(make_model(), make_batches(4), plugins=["csv", "tensorboard"], run_dir="run")
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"forked\n"
        assert run.wait(60) == -signal.SIGKILL
        train("csv", "tensorboard")


@pytest.mark.skipif(os.name == "nt", reason="needs flock")
@LOGS
@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK"])
def test_a_file_system_without_locks_is_no_obstacle(name, error, monkeypatch, recwarn):
    def flock(*arguments):
        raise OSError(getattr(errno, error), "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    train(name)
    assert logged_steps(name) == [1, 2, 3, 4, 5, 6]
    assert not recwarn


@pytest.mark.parametrize(("name", "other"), [("csv", "b.csv"), ("plot", "b.svg")])
def test_two_plugins_may_not_write_one_file(name, other):
    with pytest.raises(UsageError, match=r"listed twice.*its own filename="):
        start(name, plugin(name))
    assert not os.listdir()
    train(name, plugin(name, filename=other), epochs=1)
    assert len(os.listdir("run")) == 2


@pytest.mark.parametrize("name", ["csv", "tensorboard", "plot", "table", "log", "loss-summary"])
def test_a_dropped_fit_frees_its_model_without_the_cycle_collector(name, no_collector):
    kept = plugin(name)
    train(kept, val=DATA, epochs=1)  # First imports leave cycles of their own.
    state = train(kept, val=DATA, epochs=1)
    weight = weakref.ref(state.model[0].weight)
    del state
    assert weight() is None


def test_a_used_csv_plugin_can_be_sent_to_another_process():
    train(used := plugin("csv"))
    train(pickle.loads(pickle.dumps(used)), run_dir="other")
    assert len(pd.read_csv("other/metrics.csv")) == 9
