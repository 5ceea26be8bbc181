"""Averaging gradients during the backward pass, with the reducer inside torch's DDP.

`DistributedDataParallel` itself does not fit, for two reasons:

- By default it regroups its buckets after the first step. A resumed run would then add the
  gradients in another order, and round differently.
- `find_unused_parameters=True` keeps the buckets, but sends a map of the used parameters through
  the device in every step, and makes the host wait for that map if any parameter is unused.

So the reducer is built here with fixed buckets, and expects a gradient for every parameter. A
parameter that the backward pass does not reach is given a gradient of zeros.

All of that rests on private names of torch, which stand in this file. `is_available` tries them.
Without them, the gradients are averaged after the backward pass, which is slower.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from hookfit_distributed.group import Membership
from hookfit_distributed.swapping import Swapper, can_swap

_MIB = 2**20
_DEFAULT_BUCKET_BYTES = [_MIB, 25 * _MIB]  # As in torch: the first bucket, and all others.


class Reducer:
    """Averages the gradients of `parameters` over the processes, once for each `start`.

    Args:
        parameters: Leaf tensors on devices of one type.
        sparse: For each parameter, whether its gradient is sparse.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        sparse: list[bool],
        members: Membership,
        bucket_mb: float | None,
    ) -> None:
        self._parameters = parameters
        self._sparse = {id(p) for p, is_sparse in zip(parameters, sparse, strict=True) if is_sparse}
        self._nodes = [get_gradient_edge(p).node for p in parameters]
        sizes = _DEFAULT_BUCKET_BYTES if bucket_mb is None else [int(bucket_mb * _MIB)]
        buckets, limits = dist._compute_bucket_assignment_by_size(parameters, sizes, sparse)  # type: ignore[attr-defined]
        group = members.group_for(parameters[0].device)
        # Reversed, because the last layers get their gradients first.
        self._reducer = dist.Reducer(parameters, buckets[::-1], limits[::-1], group, sparse)  # type: ignore[attr-defined]
        if members.swap and bucket_mb is None and not any(sparse) and can_swap(parameters):
            swapper = Swapper(members.swap, parameters)
            dist._register_comm_hook(self._reducer, swapper, Swapper.average)  # type: ignore[attr-defined]

    def start(self) -> None:
        """Average the gradients in the next backward pass."""
        # torch notes the order of the gradients in every step, to regroup the buckets by it.
        # That never happens here, so the notes must be dropped.
        self._reducer._reset_state()
        self._reducer.prepare_for_backward([])

    def unreached(self) -> list[Tensor]:
        """The parameters that the running backward pass will not reach. Call it from a hook."""
        reaches = torch._C._will_engine_execute_node
        return [
            p for p, node in zip(self._parameters, self._nodes, strict=True) if not reaches(node)
        ]

    def add_zeros(self, parameters: Sequence[Tensor]) -> None:
        """Add zeros to these parameters' gradients, so that the reducer stops waiting for them."""
        if parameters:
            torch.autograd.backward(parameters, [self._zeros(p) for p in parameters])

    def _zeros(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._sparse:
            return torch.zeros_like(parameter)
        no_rows = torch.zeros(1, 0, dtype=torch.int64, device=parameter.device)
        no_values = parameter.new_zeros(0, *parameter.shape[1:])
        return torch.sparse_coo_tensor(no_rows, no_values, parameter.shape, check_invariants=False)

    def close(self) -> None:
        self._reducer._remove_autograd_hooks()


def after_reducer(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, once the gradients are averaged."""
    engine = torch.autograd.Variable._execution_engine
    # The reducer queues its own callback later in this pass. Queueing twice gets behind it.
    engine.queue_callback(lambda: engine.queue_callback(callback))


def is_available(members: Membership) -> bool:
    """Whether this torch has all that `Reducer` and `after_reducer` call. It sends nothing."""
    parameter = torch.zeros(1, device="cpu", requires_grad=True)

    def during_backward(gradient: Tensor) -> None:
        reducer.unreached()
        after_reducer(lambda: None)

    try:
        reducer = Reducer([parameter], [False], members, bucket_mb=None)
        reducer.start()
        reducer.close()
        parameter.register_hook(during_backward)
        parameter.backward()
    except (AttributeError, TypeError):
        return False
    return True


@contextmanager
def compiling_by_buckets(bucket_mb: float | None) -> Iterator[None]:
    """A context in which `torch.compile` makes a graph for each bucket, as inside torch's DDP.

    One graph would give all its gradients at its end, and none could be sent before that. The
    compiler asks the running wrapper only for the size of its buckets, and refuses under 1 MiB.
    """
    size = _DEFAULT_BUCKET_BYTES[-1] if bucket_mb is None else int(bucket_mb * _MIB)
    wrappers: Any = DistributedDataParallel
    before = getattr(wrappers, "_active_ddp_module", None)
    wrappers._active_ddp_module = SimpleNamespace(bucket_bytes_cap=max(size, _MIB))
    try:
        yield
    finally:
        wrappers._active_ddp_module = before


def forget_failed_pass(wrapper: DistributedDataParallel) -> None:
    """Reset a DistributedDataParallel after an error in its forward or backward pass."""
    wrapper.reducer._reset_state()


def has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Whether part of the graph is built only during backward, which hides its parameters."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return False
