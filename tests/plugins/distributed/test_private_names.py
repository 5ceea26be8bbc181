"""What happens once torch has dropped a private name that the plugin uses."""

import pkgutil

import pytest
import torch.distributed as dist
from plugins.distributed.ranks import (
    EqualReplicas,
    assert_close,
    launch,
    on_ranks,
    quiet_fit,
    rank,
    steps_of,
)
from small_memory import limited_model
from torch import nn

from hookfit import hookimpl
from hookfit_distributed import FSDP
from hookfit_distributed.gradients import Gradients
from hookfit_speed import MicroBatch
from reference import hand_loop, make_batches, make_model, sgd

OF_THE_REDUCER = [
    "torch.distributed:_compute_bucket_assignment_by_size",
    "torch.distributed:Reducer",
    "torch.distributed:_register_comm_hook",
    "torch.distributed:Reducer._reset_state",
    "torch.distributed:Reducer.prepare_for_backward",
    "torch.distributed:Reducer._remove_autograd_hooks",
    "torch:_C._will_engine_execute_node",
]


def take_away(patch, path, raising=True):
    owner, _, name = path.replace(":", ".").rpartition(".")
    patch.delattr(pkgutil.resolve_name(owner), name, raising)


def averages_after_backward(path):
    """Train without the name and compare with a hand loop. Gives whether the slow way was taken."""
    calls, average = [], Gradients._average
    data, model = make_batches(4, 4, 4, 4, 3, 2), make_model(seed=rank())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradients, "_average", lambda *given: calls.append(average(*given)))
        if path:
            take_away(patch, path)
        quiet_fit(model, data, "ddp", EqualReplicas(), optimizer=sgd)
    assert_close(model, hand_loop(make_model(), steps_of(data, 2)))
    return bool(calls)


@on_ranks(2)
def test_ddp_trains_without_any_one_of_the_reducers_names():
    dist.init_process_group("gloo")
    assert not averages_after_backward(None)
    for path in OF_THE_REDUCER:
        assert averages_after_backward(path), path


@on_ranks(2)
def test_weights_and_buffers_are_copied_without_the_private_broadcast():
    del dist._broadcast_coalesced
    model = make_model(seed=rank(), norm=True)
    first = model[0].weight
    first.data = first.data.T.contiguous().T
    quiet_fit(model, make_batches(4, 4, 4, 4), "ddp", EqualReplicas(), optimizer=sgd)


def run_out_under_fsdp(path):
    @hookimpl(tryfirst=True)
    def on_out_of_memory():  # Not earlier, because torch itself still uses some of the names.
        take_away(pytest.MonkeyPatch(), path, raising=False)  # torch 2.11 lacks the first.

    plugins = on_out_of_memory, FSDP(nn.Linear), MicroBatch()
    quiet_fit(limited_model(5, "backward"), make_batches(24, 24), *plugins, optimizer=sgd)


@pytest.mark.parametrize(
    "path",
    [
        "torch.distributed.fsdp:FSDPModule.reset_iter_state",
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.unsharded_param",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
    ],
)
def test_a_failed_pass_that_cannot_be_undone_ends_the_run_with_advice(path):
    codes, errors = launch(2, run_out_under_fsdp, path=path, check=False)
    assert all(codes)  # Rank 1 may fail on the store, which ends with rank 0.
    assert "cannot undo a failed pass" in errors[0] and "MicroBatch(size=...)" in errors[0]
