"""DDP and FSDP on an accelerator, in two real processes. DDP's may share one GPU."""

import contextlib
import functools

import pytest
import torch
from devices.steps import STEPS, assert_waits_a_step, moved
from plugins.distributed.ranks import both, launch, quiet_fit, rank, steps_of
from torch.distributed.fsdp import CPUOffloadPolicy

from hookfit import HookfitWarning, get_weights, init, plugin, snapshot
from hookfit_distributed import FSDP
from reference import StopAt, adam, hand_loop, make_batches, make_model, sgd
from stand_in import distributed

pytestmark = pytest.mark.slow


def on_two_ranks(test):
    @functools.wraps(test)
    def run(**arguments):
        # The processes then talk over gloo, where gathering a DTensor on CUDA crashes torch.
        if torch.cuda.device_count() == 1 and arguments.get("kind", "fsdp") == "fsdp":
            pytest.skip("needs two CUDA devices")
        launch(2, in_a_rank, name=test.__name__, arguments=arguments)

    return run


def in_a_rank(name, arguments):
    if torch.cuda.device_count() == 1:  # NCCL refuses two processes on one GPU.
        torch.distributed.init_process_group("gloo")
    with contextlib.nullcontext() if arguments["device"] == "cuda" else distributed.installed():
        globals()[name].__wrapped__(**arguments)


def assert_close(model, other, atol):
    weights, expected = get_weights(model), get_weights(other)
    torch.testing.assert_close(weights, expected, rtol=0, atol=atol, check_device=False)


@both
@on_two_ranks
def test_the_hand_loops_weights(device, kind):
    batches = make_batches(4, 3, 4, 2, 3)
    batches[2][1].fill_(-100)  # Only the first process has this batch of weight 0.
    expected = hand_loop(make_model(), steps_of(batches, 2))
    for data in (batches, moved(batches, device)):
        state = quiet_fit(make_model(), data, kind, optimizer=sgd, device=device, val=data)
        assert state.device.type == device
        assert_close(state.model, expected, atol=1e-5)


@both
@on_two_ranks
def test_an_exact_resume(device, kind):
    def run(seed, *plugins, **options):
        plugins = kind, plugin("clip", max_norm=0.1), plugin("ema", decay=0.5), *plugins
        model, data = make_model(seed, dropout=0.3), make_batches(4, 4, 4, 4, 3)
        return quiet_fit(model, data, *plugins, optimizer=adam, epochs=2, device=device, **options)

    resumed = run(1, resume=snapshot(run(0, StopAt(4))))
    assert_close(resumed.model, run(0).model, atol=0)


@on_two_ranks
def test_an_exact_resume_from_sharded_files(device):
    def run(seed, run_dir, *plugins, **offload):
        saving = plugin("checkpoint", sharded=True, background=True, monitor="train/loss")
        plugins = FSDP(**offload), saving, *plugins
        model, data = make_model(seed, dropout=0.3), make_batches(4, 4, 4, 4, 3)
        options = {"optimizer": adam, "epochs": 2, "device": device, "run_dir": run_dir}
        return quiet_fit(model, data, *plugins, **options).model

    for name, offload in [("a", {}), ("b", {"offload_policy": CPUOffloadPolicy(False)})]:
        run(0, name, StopAt(4), **offload)
        assert_close(run(1, name, **offload), run(0, f"{name}-unbroken", **offload), atol=0)


@both
@on_two_ranks
def test_waits(device, kind):
    for accumulate, resident, check_finite in [(1, 0, False), (2, 1, False), (2, 1, True)]:
        batches = make_batches(*[2] * (2 * accumulate * STEPS))
        batches = moved(batches, device) if resident else batches
        options = {"accumulate": accumulate, "check_finite": check_finite, "device": device}
        assert_waits_a_step(int(check_finite), make_model(), batches, plugins=[kind], **options)


@both
@on_two_ranks
def test_waits_with_other_plugins_and_batch_norm(device, kind):
    def assert_waits(expected, *plugins, **options):
        model, batches = make_model(norm=True), make_batches(*[4] * (2 * STEPS))
        options |= {"plugins": [kind, *plugins], "device": device, "run_dir": "run"}
        assert_waits_a_step(expected, model, batches, **options)

    clip = plugin("clip", max_norm=1)
    assert_waits(0, "amp", "checkpoint", clip, "csv", "ema", "mixup", check_finite=False)
    assert_waits(1, plugin("amp", dtype="fp16", init_scale=1))


@on_two_ranks
def test_fsdp_with_cpu_offload(device):
    batches, offloading = make_batches(4, 4, 4, 3), FSDP(offload_policy=CPUOffloadPolicy(False))
    state = quiet_fit(make_model(), batches, offloading, optimizer=sgd, device=device)
    assert all(each.to_local().is_cpu for each in state.model.parameters())
    assert_close(state.model, hand_loop(make_model(), steps_of(batches, 2)), atol=1e-5)


@on_two_ranks
def test_a_warning_says_that_a_devices_index_is_overruled(device):
    with pytest.warns(HookfitWarning, match=f"device='{device}:5' is overruled"):
        state = init(make_model(), device=f"{device}:5", plugins=["ddp"])
    assert state.device.index == rank() % torch.accelerator.device_count()
