"""What matters on GPUs and shows on the CPU too: memory, overlap, and mistakes in launching."""

import gc
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from plugins.distributed.noted import EVENTS, Noted
from plugins.distributed.ranks import assert_close, on_ranks, quiet_fit, rank, steps_of
from torch import nn

from hookfit import HookfitError, UsageError, hookimpl
from hookfit_distributed import DDP, FSDP
from hookfit_distributed.group import Membership
from hookfit_speed import Compile, MicroBatch, Recompute
from reference import hand_loop, make_batches, make_model, sgd

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("in_pieces", [False, True])
@on_ranks(2)
def test_fsdp_holds_no_whole_gradient_between_a_steps_batches(in_pieces):
    @hookimpl
    def on_batch_end(state):
        gathered = [each for each in gc.get_objects() if type(each) is nn.Parameter]
        held.append(sum(each.grad.numel() for each in gathered if each.grad is not None))

    held, batches, model = [], make_batches(4, 4, 4, 4), make_model()
    plugins, accumulate = ([MicroBatch(2)], 1) if in_pieces else ([], 2)
    quiet_fit(
        model,
        batches,
        FSDP(nn.Linear),
        on_batch_end,
        *plugins,
        optimizer=sgd,
        accumulate=accumulate,
    )
    assert held == [0] * (4 // accumulate)
    assert_close(model, hand_loop(make_model(), steps_of(batches, 2 * accumulate)))


def deep():
    torch.manual_seed(0)
    middle = [nn.Sequential(nn.Linear(600, 600), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Linear(6, 600), Noted(), *middle, nn.Linear(600, 3))


@pytest.mark.parametrize("recomputes", [False, True])
@on_ranks(2)
def test_a_compiled_model_gives_gradients_before_its_backward_pass_has_ended(recomputes):
    batches, model = make_batches(4, 4, 3, 2, 5, 5), deep()
    model[-1].weight.register_post_accumulate_grad_hook(lambda _: EVENTS.append("gradient"))
    plugins = [DDP(bucket_mb=0.5), Compile(backend="aot_eager", fullgraph=True)]
    plugins += [Recompute(["2", "3"])] if recomputes else []
    quiet_fit(model, batches, *plugins, optimizer=sgd, val=batches)
    assert [each for each in EVENTS if each != "forward"] == ["gradient", "backward"] * 3
    assert nn.parallel.DistributedDataParallel._active_ddp_module is None
    assert_close(model, hand_loop(deep(), steps_of(batches, 2)))


@on_ranks(2)
def test_processes_that_share_a_gpu_are_refused():
    members = Membership(dist.default_pg_timeout)
    with pytest.raises(UsageError, match=r"a Mac has one GPU.*device='cpu'"):
        members.check_devices(torch.device("mps"))
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(
        uuid=0, pci_bus_id=device.index
    )
    members.check_devices(torch.device("cuda", 0))  # gloo lets them share.
    dist.get_backend_config = lambda: "cpu:gloo,cuda:nccl"
    members.check_devices(torch.device("cuda", rank()))
    members.check_devices(torch.device("cpu"))
    with pytest.raises(UsageError, match=r"Ranks 0 and 1 have the same GPU.*--nproc-per-node gpu"):
        members.check_devices(torch.device("cuda", 0))
    members.leave(failed=False)


@on_ranks(2)
def test_an_error_of_gloos_network_names_the_variable():
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(HookfitError, match=r"set GLOO_SOCKET_IFNAME to .* It is now missing0"):
        quiet_fit(make_model(), make_batches(4, 4), "ddp")
