"""An error in one process's validation costs no process a finished step."""

from pathlib import Path

import pytest
import torch
from plugins.distributed.ranks import both, launch, on_ranks, quiet_fit, rank
from torch.utils.data import DataLoader

from hookfit import HookfitError, ResumeError, accuracy, get_weights, hookimpl
from hookfit.engine import shared_failure
from hookfit_checkpoint import Checkpoint
from hookfit_speed import MicroBatch
from reference import make_batches, make_model, timeless

pytestmark = pytest.mark.slow


class Failing:
    """Raises at one place of the validation of one step, in some ranks."""

    stateless = True

    def __init__(self):
        self.plan, self.step = None, 0

    def at(self, place):
        if self.plan and (place, self.step) == self.plan[:2] and rank() in self.plan[2]:
            raise OSError("a bad file")

    @hookimpl
    def on_step_end(self, state):
        self.step = state.step

    @hookimpl
    def transform_batch(self, state):
        if not state.training and state.batch_index == 1:
            self.at("batch")

    def collate(self, batch):
        self.at("data")
        return batch

    def metric(self, prediction, target):
        self.at("metric")
        return accuracy(prediction, target)


def train(kind, folder, plan=None, more=(), **options):
    failing = Failing()
    failing.plan = plan
    plugins = kind, failing, Checkpoint(every_epochs=None, **options), *more
    loader = DataLoader(make_batches(4, 4, 4), batch_size=None, collate_fn=failing.collate)
    val = {"a": make_batches(4, 4, 4, 4, seed=2), "b": loader}
    given = {"val": val, "val_metrics": {"m": failing.metric}, "val_every_steps": 2, "epochs": 2}
    return quiet_fit(
        make_model(dropout=0.2), make_batches(*[4] * 6), *plugins, run_dir=folder, **given
    )


def check_nothing_is_lost(kind, plans, **options):
    unbroken = train(kind, "unbroken", **options)
    for number, plan in enumerate(plans):
        with pytest.raises(OSError if rank() in plan[2] else HookfitError, match="a bad file"):
            train(kind, f"{number}", plan, **options)
        assert Path(f"{number}/checkpoints/step-{plan[1]:08}/manifest.json").exists()
        resumed = train(kind, f"{number}", **options)
        assert resumed.resumed and not resumed.inexact
        assert timeless(resumed.history) == timeless(unbroken.history)
        found, expected = get_weights(resumed.model), get_weights(unbroken.model)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@both
@on_ranks(2)
def test_the_finished_steps_are_saved(kind):
    # Step 3 ends an epoch. Under FSDP, a rank that goes into the model waits there for the other.
    plans = [("data", 2, [1]), ("metric", 3, [0]), ("batch", 4, [0, 1] if kind == "fsdp" else [1])]
    check_nothing_is_lost(kind, plans, sharded=kind == "fsdp")


@on_ranks(2)
def test_they_are_saved_where_batches_are_cut():
    check_nothing_is_lost("ddp", [("batch", 2, [1])], more=[MicroBatch()])


def fail_while_the_other_waits_elsewhere():
    @hookimpl
    def transform_batch(state):
        if not state.training:
            if rank():
                raise OSError("a bad file")
            torch.distributed.barrier()

    shared_failure._LONGEST_WAIT_S = 0.5
    data = make_batches(4, 4)
    quiet_fit(make_model(), data, "ddp", "checkpoint", transform_batch, val=data, run_dir="run")


def test_a_process_that_is_not_heard_still_raises_its_error():
    codes, errors = launch(2, fail_while_the_other_waits_elsewhere, check=False)
    assert all(codes) and "OSError: a bad file" in errors[1]


@on_ranks(2)
def test_all_refuse_a_finished_run_if_the_data_of_one_has_changed():
    from hookfit_distributed import DDP

    def run(seed):
        quiet_fit(
            make_model(), make_batches(4, 4, seed=seed), DDP(shard=False), "checkpoint", run_dir="r"
        )

    run(seed=rank())
    with pytest.raises(ResumeError, match="the data differs"):
        run(seed=2 * rank())
