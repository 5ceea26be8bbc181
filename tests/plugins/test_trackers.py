"""What MLflow and WandB have in common: which run a fit writes to, with each step once."""

import random
import signal

import pytest
from torch.utils.data import default_collate

from hookfit import (
    HookfitWarning,
    Restore,
    ResumeWarning,
    UsageError,
    hookimpl,
    preserve_rng,
    snapshot,
)
from hookfit_recipes import Rollback
from reference import StopAt, make_loader, run_python
from trackers import (
    ALL_STEPS,
    EPOCH_ENDS,
    Crash,
    MLflow,
    WandB,
    free_port,
    fresh_mlflow,
    fresh_wandb,
    train,
)


@pytest.fixture(params=[fresh_mlflow, fresh_wandb], ids=["mlflow", "wandb"])
def tracker(request, tmp_path, monkeypatch):
    with request.param(tmp_path, monkeypatch) as runs:
        yield runs


def crash(*plugins, step=11, **options):
    with pytest.raises(RuntimeError, match="crash"):
        train(*plugins, Crash(step), **options)


class KeepSnapshot:
    @hookimpl
    def on_save_point(self, state):
        if state.step == 8:
            self.saved = snapshot(state)


def test_crashed_at_11_with_a_checkpoint_at_8_is_one_run_with_each_step_once(tracker):
    before = random.getstate()
    crash(tracker.plugin(), val_every_steps=3)
    (crashed,) = tracker.runs()
    assert (crashed.status, crashed.steps()) == ("failed", ALL_STEPS[:10])
    assert random.getstate() == before

    state = train(plugin := tracker.plugin(), val_every_steps=3)
    (run,) = tracker.runs()
    assert state.resumed and run.id == crashed.id == plugin.run_id
    run.assert_whole(val_every_steps=3)
    assert int(run.notes["resumed_at_step"]) == 8 and int(run.notes["total_steps"]) == 15


KILLED_JOB = """
    import sys, time
    from hookfit import hookimpl
    from trackers import Crash, MLflow, WandB, train

    plugin = {"MLflow": MLflow, "WandB": WandB}[sys.argv[1]]()
    plugin._every_seconds = 1000  # Only the first rows get out, so the kill loses the others.

    @hookimpl
    def on_step_end(state):
        if state.step == 2:
            plugin._link._sender.flush(100)
            time.sleep(1)  # For W&B's own process to write its log.

    train(plugin, on_step_end, Crash(11, "SIGKILL"))
"""


@pytest.mark.slow
def test_what_a_sigkill_took_from_the_queue_comes_from_the_checkpoint(tracker):
    flushing = {"WANDB__TRANSACTION_LOG_FLUSH_INTERVAL": "0.05"}
    done = run_python(KILLED_JOB, tracker.plugin.__name__, env=flushing, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    (killed,) = tracker.runs()
    assert killed.status == "running" and len(killed.steps()) < 8
    train(tracker.plugin())
    (run,) = tracker.runs()
    run.assert_whole()


def test_a_val_and_an_epoch_record_of_one_step_give_one_point(tracker):
    class WithoutLength:
        def __iter__(self):
            return iter(make_loader())

    state = train(tracker.plugin(), data=WithoutLength(), val_every_steps=5, checkpoint=False)
    assert [each["kind"] for each in state.history] == ["val", "epoch"] * 3
    (run,) = tracker.runs()
    assert run.steps("val/loss") == run.steps("train/loss_epoch") == EPOCH_ENDS


def test_a_stop_between_the_last_step_and_the_end_of_an_epoch(tracker):
    train(tracker.plugin(), StopAt(10))
    train(tracker.plugin())
    (run,) = tracker.runs()
    run.assert_whole()


def test_a_crash_before_the_first_checkpoint_leaves_a_run_of_its_own(tracker):
    crash(tracker.plugin(), step=4)
    train(tracker.plugin())
    failed, whole = tracker.runs()
    assert (failed.status, failed.steps()) == ("failed", [1, 2, 3])
    whole.assert_whole()


def test_added_at_a_resume_it_sends_the_history_and_finds_its_run_again(tracker):
    crash()
    crash(tracker.plugin(), step=13)  # No checkpoint has the plugin's state yet.
    train(tracker.plugin())
    (run,) = tracker.runs()
    assert run.steps() == ALL_STEPS[8:] and run.steps("val/loss") == EPOCH_ENDS


def test_a_finished_job_that_is_started_again_or_extended_stays_one_run(tracker):
    train(tracker.plugin(), epochs=2)
    for _ in range(2):
        with pytest.warns(ResumeWarning, match="trains no further"):
            train(tracker.plugin(), epochs=2)
    train(tracker.plugin())
    (run,) = tracker.runs()
    run.assert_whole()


@pytest.mark.parametrize(
    "change",
    [
        {"accumulate": 2},
        {"restore": Restore(skip_batches=1)},
        {"config": {"noise": 0.5}},
        {"data": make_loader(shuffle=True, collate_fn=lambda rows: default_collate(rows[::-1]))},
    ],
    ids=["inexact", "restore", "config", "other data, found at the first step"],
)
@pytest.mark.filterwarnings("ignore::hookfit.ResumeWarning")
def test_a_resume_that_differs_starts_a_linked_run(tracker, change):
    crash(tracker.plugin())
    state = train(tracker.plugin(), **change)
    old, new = tracker.runs()
    assert (old.status, old.steps()) == ("failed", ALL_STEPS[:10])
    assert (new.status, new.steps()) == ("finished", ALL_STEPS[: state.step])
    assert new.curves["train/loss"][:8] == old.curves["train/loss"][:8]
    assert new.notes["resumed_from"] == old.id
    assert new.notes.get("inexact", "") == " ".join(state.inexact)

    train(tracker.plugin(), **change | {"epochs": 4})  # The linked run is the one that goes on.
    _, longer = tracker.runs()
    assert longer.steps() == list(range(1, len(longer.steps()) + 1)) != new.steps()


def test_a_second_branch_from_one_snapshot_is_a_linked_run(tracker, capsys):
    train(tracker.plugin(), kept := KeepSnapshot(), checkpoint=False)
    train(tracker.plugin(), checkpoint=False, resume=kept.saved, epochs=2)
    first, branch = tracker.runs()
    first.assert_whole()
    assert branch.steps() == ALL_STEPS[:10] and branch.notes["resumed_from"] == first.id
    assert "because it has finished at step 15" in capsys.readouterr().err


def test_a_branch_from_a_live_run_leaves_it_alone(tracker):
    kept = KeepSnapshot()

    @hookimpl
    def on_epoch_start(state):
        if state.epoch == 3:
            with preserve_rng():
                train(tracker.plugin(), checkpoint=False, resume=kept.saved, run_dir="branch")

    train(tracker.plugin(), kept, on_epoch_start, checkpoint=False)
    live, branch = tracker.runs()
    live.assert_whole()
    branch.assert_whole()


def test_rollback_keeps_the_steps_rising(tracker):
    @hookimpl
    def transform_batch(state, batch):
        if state.training and state.step in (9, 10):
            return batch[0] * float("nan"), batch[1]

    train(tracker.plugin(), rollback := Rollback(every_steps=3), transform_batch, checkpoint=False)
    (run,) = tracker.runs()
    assert rollback.returns and run.steps() == ALL_STEPS


def test_two_fits_with_one_instance_are_two_runs(tracker):
    plugin = tracker.plugin()
    for fold in ("a", "b"):
        train(plugin, checkpoint=False, run_dir=fold)
    first, second = tracker.runs()
    first.assert_whole()
    second.assert_whole()


def test_an_open_run_is_joined_and_left_open_and_a_second_fit_becomes_its_child(tracker):
    with tracker.opened() as own:
        for fold in ("a", "b"):
            train(tracker.plugin(), checkpoint=False, run_dir=fold)
    joined, child = tracker.runs()
    assert joined.id == own == child.notes["parent"] and joined.curves["own"] == [(0, 1.0)]
    joined.assert_whole()
    child.assert_whole()


def test_a_resume_inside_a_newly_opened_run_gives_it_the_earlier_steps(tracker):
    with tracker.opened() as first:
        crash(tracker.plugin())
    with tracker.opened():
        train(tracker.plugin())
    _, second = tracker.runs()
    second.assert_whole()
    assert second.notes["resumed_from"] == first


def test_ctrl_c_and_a_signal_give_the_status_killed(tracker):
    with pytest.raises(KeyboardInterrupt):
        train(tracker.plugin(), Crash(3, KeyboardInterrupt()), checkpoint=False)

    @hookimpl
    def on_step_end(state):
        signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        train(tracker.plugin(), on_step_end)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert [run.status for run in tracker.runs()] == ["killed", "killed"]


@pytest.mark.slow
def test_only_rank_0_sends(tracker):
    job = f"""
        from trackers import {tracker.plugin.__name__} as Plugin, train
        from hookfit_distributed import DDP
        state = train(plugin := Plugin(), DDP(), checkpoint=False)
        assert (plugin.run_id is None) == (state.world.rank != 0)
    """
    launch = """
        import sys, textwrap
        from pathlib import Path
        from torch.distributed.run import main
        Path("job.py").write_text(textwrap.dedent(sys.argv[1]))
        address = ["--master-addr=127.0.0.1", f"--master-port={sys.argv[2]}"]
        main(["--nproc-per-node=2", *address, "job.py"])
    """
    run_python(launch, job, free_port())
    (run,) = tracker.runs()
    assert run.status == "finished" and run.steps() == list(range(1, 10))


def test_best_weights_without_a_plugin_that_keeps_them(tracker):
    with pytest.warns(HookfitWarning, match=r"found no .*best\.safetensors.*monitor="):
        train(tracker.plugin(best_weights=True), checkpoint=False, epochs=1)


@pytest.mark.parametrize(
    "bad", [{"name": 3}, {"tags": "one"}, {"wait_seconds": 0}, {"best_weights": "no"}], ids=str
)
@pytest.mark.parametrize("kind", [MLflow, WandB])
def test_bad_arguments(kind, bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        kind(**bad)


@pytest.mark.slow
def test_the_clients_are_imported_late_and_a_missing_one_is_named():
    run_python("""
        import sys, pytest
        from hookfit import UsageError
        from trackers import MLflow, WandB, train
        plugins = {"mlflow": MLflow(), "wandb": WandB()}
        assert not plugins.keys() & sys.modules.keys()
        for client, plugin in plugins.items():
            sys.modules[client] = None
            with pytest.raises(UsageError, match=f"cannot import its client.*{client}.*pip"):
                train(plugin)
    """)
