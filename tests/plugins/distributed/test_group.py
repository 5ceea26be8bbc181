"""Opening and closing the process group, and the real launcher."""

import itertools
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from plugins.distributed.ranks import (
    assert_close,
    both,
    ended,
    free_port,
    launch,
    on_ranks,
    quiet_fit,
    rank,
    steps_of,
    torchrun,
)

from hookfit import UsageError, finish, hookimpl, init
from hookfit_distributed import DDP
from reference import ROOT, hand_loop, make_batches, make_loader, make_model, sgd

DTYPES = torch.float64, torch.float32, torch.int64


@on_ranks(2)
def test_it_closes_only_what_it_opened():
    state = quiet_fit(make_model(), make_loader(), "ddp")
    assert (state.world.rank, state.world.size) == (rank(), 2)
    assert not dist.is_initialized()
    with pytest.raises(UsageError, match="This run has ended"):
        state.world.gather(1)

    dist.init_process_group("gloo")
    for kind in ("ddp", "fsdp"):
        quiet_fit(make_model(), make_loader(), kind)
    dist.all_reduce(total := torch.ones(()))
    assert total == 2


@pytest.mark.parametrize("local_socket", [True, False])
@on_ranks(3)
def test_sum_and_gather(local_socket):
    if not local_socket:  # Too long for a socket's address, which leaves gloo, as across machines.
        tempfile.tempdir = str(Path("long" * 40).absolute())
        Path(tempfile.tempdir).mkdir(exist_ok=True)
    state = init(make_model(), plugins=["ddp"])
    assert state.world.gather({"rank": rank()}) == [{"rank": each} for each in range(3)]
    for shape, dtype in itertools.product([(), (0,), (5,), (300,), (2, 3)], DTYPES):
        mine = torch.full(shape, rank() + 1, dtype=dtype)
        torch.testing.assert_close(state.world.sum(mine), torch.full(shape, 6, dtype=dtype))
        assert (mine == rank() + 1).all()
    assert state.world.sum(torch.tensor([torch.nan if rank() else 0]).double()).isnan()
    finish(state)


@on_ranks(2)
def test_a_rank_that_does_not_answer_is_an_error():
    dist.init_process_group("gloo")
    state = init(make_model(), plugins=[DDP(timeout_s=0.3)])
    if rank():
        with pytest.raises(RuntimeError, match="does not answer"):
            state.world.sum(torch.zeros(1, dtype=torch.float64))
    else:
        dist.barrier()
        with pytest.raises(RuntimeError, match="different sizes"):
            state.world.sum(torch.zeros(2, dtype=torch.float64))
        return
    dist.barrier()


@on_ranks(2)
def test_fit_returns_once_rank_zero_has_written():
    @hookimpl(trylast=True)
    def on_fit_end(state):
        if state.world.rank == 0:
            time.sleep(0.3)
            Path("written").touch()

    quiet_fit(make_model(), make_loader(), "ddp", on_fit_end)
    assert Path("written").exists()


@on_ranks(2)
def test_several_processes_without_the_plugin_are_an_error():
    with pytest.raises(UsageError, match="one of 2 processes"):
        quiet_fit(make_model(), make_loader())


@on_ranks(2)
def test_a_rank_that_never_comes_is_named():
    if rank():
        next(dist.rendezvous("env://"))
        return
    with pytest.raises(TimeoutError, match=r"Ranks \[1\] did not join"):
        quiet_fit(make_model(), make_loader(), DDP(timeout_s=0.2))


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "one of 4 processes"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR, MASTER_PORT is not set"),
        (
            {"WORLD_SIZE": "2", "RANK": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
            "RANK=2",
        ),
    ],
)
def test_a_wrong_launch_is_explained(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        quiet_fit(make_model(), make_loader(), "ddp")


def failing(kind, hook):
    def fail(state):
        if state.world.rank == 1:
            raise KeyError("the real cause")

    plugin = hookimpl(specname=hook)(fail)
    quiet_fit(make_model(), make_loader(), kind, plugin, optimizer=sgd, val=make_loader())


@both
@pytest.mark.parametrize("hook", ["on_fit_setup", "transform_batch", "on_record"])
def test_an_error_on_one_rank_ends_all_without_a_launchers_help(kind, hook):
    codes, errors = launch(2, failing, check=False, kind=kind, hook=hook)
    assert all(codes)
    assert "the real cause" in errors[1]


def script(body):
    header = f"""
        import os, signal, sys, torch
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from hookfit import fit, hookimpl
        from reference import *
    """
    Path("train.py").write_text(textwrap.dedent(header) + textwrap.dedent(body))
    return "train.py"


@pytest.mark.slow
def test_torchrun_shows_the_error_of_one_rank_and_only_rank_zero_prints():
    path = script("""
        @hookimpl
        def transform_batch(state):
            if state.epoch == 2 and state.world.rank == 1:
                raise KeyError("the real " + "cause")

        fit(make_model(), make_loader(), epochs=3, plugins=["ddp", transform_batch])
    """)
    ((code, output),) = ended(torchrun("--nproc-per-node=2", path))
    assert code == 1
    assert "[rank1]: KeyError: 'the real cause'" in output
    assert output.count("Epoch 1/3") == 1


@pytest.mark.slow
def test_two_nodes():
    path = script("""
        data = make_batches(4, 4, 4, 4, 3)
        state = fit(make_model(), data, optimizer=sgd, plugins=["ddp"])
        torch.save(state.model.state_dict(), f"{state.world.rank}.pt")
    """)
    port = free_port()
    nodes = [torchrun("--nnodes=2", f"--node-rank={node}", path, port=port) for node in (0, 1)]
    for code, output in ended(*nodes):
        assert code == 0, output
    expected = hand_loop(make_model(), steps_of(make_batches(4, 4, 4, 4, 3), 2)).state_dict()
    for node in (0, 1):
        torch.testing.assert_close(torch.load(f"{node}.pt"), expected, rtol=0, atol=1e-5)


def train_with_checkpoints(kind, run_dir, *plugins):
    from hookfit_checkpoint import Checkpoint

    model, data = make_model(dropout=0.3), make_loader(27, shuffle=True)
    plugins = kind, Checkpoint(every_steps=1), *plugins
    return quiet_fit(model, data, *plugins, epochs=3, run_dir=run_dir)


@pytest.mark.slow
def test_a_killed_worker_is_restarted_and_the_weights_are_the_unbroken_runs():
    from safetensors.torch import load_file

    path = script("""
        from hookfit_checkpoint import Checkpoint

        @hookimpl
        def on_gradients(state):
            first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            assert first or state.resumed
            if first and state.step == 7 and state.world.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        fit(make_model(dropout=0.3), make_loader(27, shuffle=True), epochs=3, run_dir="killed",
            plugins=["ddp", Checkpoint(every_steps=1), on_gradients])
    """)
    ((code, output),) = ended(torchrun("--nproc-per-node=2", "--max-restarts=1", path))
    assert code == 0, output
    launch(2, train_with_checkpoints, kind="ddp", run_dir="unbroken")
    last = "checkpoints/step-00000012/model.safetensors"
    found, expected = (load_file(Path(run, last)) for run in ("killed", "unbroken"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@both
@on_ranks(2)
def test_on_two_gpus(kind):
    batches = make_batches(4, 4, 4, 4, 3)
    model = make_model()
    state = quiet_fit(model, batches, kind, optimizer=sgd, device="cuda", val=batches)
    assert state.device == torch.device("cuda", rank())
    expected = hand_loop(make_model(), steps_of(batches, 2))
    assert_close(model if kind == "fsdp" else model.cpu(), expected)


@on_ranks(2)
def test_no_gloo_thread_holds_a_tensor_once_its_sum_has_returned():
    """A thread that did would enter the interpreter later, perhaps during a fork or the exit."""
    state = init(make_model(), plugins=["ddp"])
    for _ in range(300):
        total = state.world.sum(torch.ones(3))
        assert total._use_count() == 1
    sizes = [0, 70_000]
    assert state.world.gather(b" " * sizes[rank()]) == [b" " * size for size in sizes]
    finish(state)
