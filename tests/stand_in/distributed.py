"""What DDP and FSDP need to run on the stand-in. The tensors are exchanged over gloo."""

import contextlib
from functools import partial

import torch
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from stand_in import NAME, backend
from stand_in.memory import as_cpu_tensor

_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "broadcast_",
)


@contextlib.contextmanager
def installed():
    """Install the stand-in in one process of a group. Train inside the block."""
    backend.install()
    module = torch.get_device_module(NAME)
    for name in ("Event", "Stream", "current_stream", "set_device", "stream"):
        setattr(module, name, getattr(torch.cpu, name))  # They do nothing.
    torch.accelerator.set_device_index = lambda index: None
    torch.UntypedStorage.resize_ = _resize_storage
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        library.impl(name, partial(_exchange, getattr(torch.ops.c10d, name).default), "PrivateUse1")
    with _WithoutPinning():
        yield


def _resize_storage(storage, size):
    """FSDP frees gathered parameters by resizing their storage. The stand-in keeps the memory."""
    return storage if storage.device.type == NAME else torch._C.StorageBase.resize_(storage, size)


def _exchange(op, outputs, *others):
    """Run a collective on CPU views, and finish it before those views are dropped."""
    result = op(*tree_map_only(torch.Tensor, as_cpu_tensor, (outputs, *others)))
    returns_outputs = isinstance(result, tuple)
    work = result[1] if returns_outputs else result
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    # DDP reads the outputs from the work's future, and gloo's future holds the CPU views.
    finished = torch.futures.Future()
    finished.set_result(outputs)
    work = _create_work_from_future(finished).boxed()
    return (outputs, work) if returns_outputs else work


class _WithoutPinning(TorchDispatchMode):
    """Answers requests for pinned memory, which DDP makes from C++, with ordinary memory."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.is_pinned.default:
            return True
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        return op(*args, **kwargs)
