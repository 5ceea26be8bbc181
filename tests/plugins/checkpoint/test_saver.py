"""What several processes must agree on, with a thread for each rank."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hookfit import HookfitError, World, hookimpl
from hookfit_checkpoint import Checkpoint, schedule, tensorfile
from reference import make_batches, make_model


def on_two_ranks(train, make_plugins, **options):
    """Each rank's State or error. A rank that waits in vain breaks the barrier."""
    barrier, slots = threading.Barrier(2, timeout=60), [None, None]

    def run(rank):
        def gather(value):
            slots[rank] = value
            barrier.wait()
            values = slots.copy()
            barrier.wait()
            return values

        @hookimpl
        def get_world():
            return World(rank, 2, sum=lambda tensor: sum(gather(tensor)), gather=gather)

        batches = {"data": make_batches(*[4] * 20), "val": make_batches(4), "epochs": 2}
        return train(get_world, *make_plugins(rank), model=models[rank], **batches | options)

    models = [make_model(), make_model()]
    with ThreadPoolExecutor(2) as pool:
        return [
            run.exception() or run.result() for run in list(map(pool.submit, [run] * 2, (0, 1)))
        ]


@pytest.mark.parametrize("background", [False, True])
def test_every_rank_resumes_and_knows_the_paths(train, background):
    plugins = [Checkpoint(monitor="val/loss", background=background) for _ in range(2)]
    for epochs in (1, 2):
        states = on_two_ranks(train, lambda rank: [plugins[rank]], epochs=epochs)
    assert [state.resumed for state in states] == [True, True]
    assert {(each.last.name, each.best.name) for each in plugins} == {
        ("step-00000040", "best.safetensors")
    }


def test_the_clock_of_rank_0_decides(train, saved_steps, monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(schedule, "monotonic", lambda: getattr(clock, "now", 0))

    @hookimpl
    def on_step_end(state):
        clock.now = state.step / 8 * (1 + 9 * state.world.rank)

    def plugins(rank):
        return Checkpoint(every_epochs=None, every_minutes=2 / 60, keep=None), on_step_end

    assert [state.step for state in on_two_ranks(train, plugins)] == [40, 40]
    assert saved_steps() == [16, 32, 40]


@pytest.mark.parametrize("background", [False, True])
def test_a_failure_on_rank_0_ends_every_rank(train, monkeypatch, background):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensorfile, "write", fail)
    first, second = on_two_ranks(train, lambda rank: [Checkpoint(background=background)])
    assert first.errno == errno.ENOSPC
    assert isinstance(second, HookfitError) and "No space left" in str(second)


def test_a_refusal_at_the_start_ends_every_rank(train):
    Path("run/checkpoints/step-00000001").mkdir(parents=True)
    for error in on_two_ranks(train, lambda rank: [Checkpoint()]):
        assert "has no manifest.json" in str(error)
