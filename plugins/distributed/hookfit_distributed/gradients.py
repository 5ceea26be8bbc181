"""Averaging the gradients of replicated parameters, with torch's DDP.

DDP is given the parameters and not the model, and is told of each loss just before its backward
pass. So `forward=` gets the caller's own module, and parameters outside it are treated alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from hookfit import State
from hookfit_distributed.group import Membership
from hookfit_distributed.replicas import is_sharded


class Gradients:
    """Averages the gradients of all that a run trains, but for what is sharded or wrapped."""

    def __init__(self, state: State, members: Membership, bucket_mb: float | None) -> None:
        self._members, self._bucket_mb, self._held = members, bucket_mb, state.parameters
        roots = nn.ModuleList([state.model, *state.modules.values()])
        self.wrappers = [m for m in roots.modules() if isinstance(m, DistributedDataParallel)]
        self._left_out = {id(p) for wrapper in self.wrappers for p in wrapper.parameters()}
        for root in roots:
            ignored = getattr(root, "_ddp_params_and_buffers_to_ignore", ())
            self._left_out |= {id(p) for name, p in root.named_parameters() if name in ignored}
        self._owned: list[Tensor] = list(roots.parameters())
        self._sparse = {
            id(module.weight): module
            for module in roots.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        self._seen: list[int] | None = None
        self._trained: list[Tensor] = []
        self._ddp: Any = None
        self._arrived: list[Tensor] = []  # Parameters, as backward passes add to their gradients.
        self._mid_step = False
        self._missed_a_pass = False  # DDP would take what only earlier passes reached for unused.
        self._watches: list[Any] = []
        self._handles = [
            optimizer.register_step_pre_hook(self._before_update)
            for optimizer in state.optimizers
            if hasattr(optimizer, "_optimizer_step_pre_hooks")
        ]

    def before_backward(self, loss: Tensor, last: bool) -> None:
        """`last` says whether this pass completes the step's gradients."""
        # Parameters may be thawed, added or given their shapes at any step.
        wanted = [p for p in self._owned + self._held() if p.requires_grad and not is_lazy(p)]
        if (seen := list(map(id, wanted))) != self._seen:
            self._seen = seen
            self._rebuild(wanted, loss)
            self._missed_a_pass = self._mid_step
        self._mid_step = not last
        self._arrived.clear()
        if last and self._ddp is not None and not self._missed_a_pass:
            self._ddp.reducer.prepare_for_forward()
            self._ddp.reducer.prepare_for_backward([loss])

    def after_last_backward(self) -> None:
        # A plugin that replaces run_backward may make several passes, or assign gradients itself.
        one_pass = 0 < len(self._arrived) == len(set(map(id, self._arrived)))
        if self._ddp is not None and not self._arrived:
            self._release()
        if self._ddp is None or self._missed_a_pass or not one_pass:
            self._average(self._trained)
        self._missed_a_pass = False
        self._arrived.clear()

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        """Average what a replaced `run_optimizer` has computed by itself, as for a GAN."""
        if self._arrived:
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            if any(id(p) in held for p in self._arrived):
                self._average([p for p in self._trained if id(p) in held])
                self._arrived[:] = [p for p in self._arrived if id(p) not in held]

    def _rebuild(self, wanted: list[Tensor], loss: Tensor) -> None:
        self._unwatch()
        distinct = {id(p): p for p in wanted if id(p) not in self._left_out and not is_sharded(p)}
        self._trained = trained = list(distinct.values())
        self._watches = [
            p.register_post_accumulate_grad_hook(self._arrived.append) for p in trained
        ]
        if not trained:
            return
        # DDP takes parameters of one device type, and those that the graph shows.
        devices = {p.device.type for p in trained}
        plain = len(devices) == 1 and all(isinstance(p, nn.Parameter) for p in trained)
        if all(self._members.gather(plain and not _hides_parameters(loss))):
            # DDP warns when its search for unused parameters finds none.
            unused = nn.Parameter(trained[0].new_zeros(1))
            holder = nn.ModuleList(self._sparse[key] for key in distinct if key in self._sparse)
            holder.append(
                nn.ParameterList([*(p for p in trained if id(p) not in self._sparse), unused])
            )
            # That search also fixes the buckets. Buckets that are regrouped after the first step
            # would add in another order after a resume.
            self._ddp = DistributedDataParallel(
                holder,
                process_group=self._members.group_for(trained[0].device),
                init_sync=False,
                find_unused_parameters=True,
                bucket_cap_mb=self._bucket_mb,
            )

    def _average(self, parameters: Sequence[Tensor]) -> None:
        """Without DDP, and so not during the backward pass."""
        if not parameters:
            return
        members = self._members
        users = members.sum(
            torch.tensor([p.grad is not None for p in parameters], device="cpu") * 1
        )
        dense: dict[Any, list[Tensor]] = {}
        for p in (p for p, count in zip(parameters, users.tolist(), strict=True) if count):
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            if id(p) in self._sparse:
                p.grad = (members.sum(p.grad.to_dense()) / members.size).to_sparse(1)
            else:
                dense.setdefault((p.device, p.grad.dtype), []).append(p.grad)
        for gradients in dense.values():
            mean = members.sum(torch.cat([each.flatten() for each in gradients]) / members.size)
            parts = mean.split([each.numel() for each in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.detach().copy_(part.view(gradient.shape))

    def _release(self) -> None:
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()  # Or they stay until the garbage collector comes.
            self._ddp = None

    def _unwatch(self) -> None:
        self._release()
        while self._watches:
            self._watches.pop().remove()

    def close(self) -> None:
        self._unwatch()
        while self._handles:
            self._handles.pop().remove()
        for wrapper in self.wrappers:
            wrapper.require_backward_grad_sync = True


def _hides_parameters(loss: Tensor) -> bool:
    """Whether the graph has a reentrant checkpoint, whose parameters appear only in backward."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return False
