"""Averaging the gradients of the parameters that every process holds a whole copy of.

This works on the parameters, and the model is not wrapped. So `forward=` gets the caller's own
module, and parameters outside the model are treated like those inside it.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hookfit import State
from hookfit.toolkit import is_sharded
from hookfit_distributed.group import Membership
from hookfit_distributed.reducer import (
    Reducer,
    after_reducer,
    forget_failed_pass,
    has_reentrant_checkpoint,
    is_available,
)


class Gradients:
    """Averages the gradients of every trained parameter, once a step.

    It leaves out parameters that are sharded, or inside the caller's own DistributedDataParallel.
    As in a single process, a parameter that no process used keeps `grad = None`.
    """

    def __init__(self, state: State, members: Membership, bucket_mb: float | None) -> None:
        self._members, self._bucket_mb = members, bucket_mb
        self._optimizer_parameters = state.parameters
        roots = nn.ModuleList([state.model, *state.modules.values()])
        self._module_parameters: list[Tensor] = list(roots.parameters())
        self.wrappers = [m for m in roots.modules() if isinstance(m, DistributedDataParallel)]
        self._left_out = {id(p) for wrapper in self.wrappers for p in wrapper.parameters()}
        for root in roots:
            ignored = getattr(root, "_ddp_params_and_buffers_to_ignore", ())
            self._left_out |= {id(p) for name, p in root.named_parameters() if name in ignored}
        self._sparse = {
            id(module.weight)
            for module in roots.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        self._trainable_ids: list[int] | None = None
        self._trained: list[Tensor] = []
        self._reducer: Reducer | None = None
        self._parameter_hooks: list[RemovableHandle] = []
        self._optimizer_hooks = [
            optimizer.register_step_pre_hook(self._before_update)
            for optimizer in state.optimizers
            if hasattr(optimizer, "_optimizer_step_pre_hooks")
        ]
        # The id of each parameter that a backward pass has reached, once for each time.
        self._reached: list[int] = []
        # Whether the reducer has been started, and no backward pass has reached a parameter yet.
        self._awaits_backward = False
        self._given_zeros: set[int] = set()  # The ids of those that this pass did not reach.
        self._uses_reducer = False
        self._in_last_backward = False
        self._owes_count = False  # Whether this last backward pass has yet to call _clear_unused.
        self.is_averaging = False  # It stays set if the work after the last backward pass fails.

    @property
    def has_parameters(self) -> bool:
        """Whether any parameter's gradient is this object's to average."""
        return any(map(self._is_ours, self._module_parameters + self._optimizer_parameters()))

    def _is_ours(self, parameter: Tensor) -> bool:
        return id(parameter) not in self._left_out and not is_sharded(parameter)

    def before_backward(self, loss: Tensor, last: bool) -> None:
        """`last` says whether this backward pass completes the step's gradients."""
        # Parameters may be thawed, added or given their shapes at any step.
        candidates = self._module_parameters + self._optimizer_parameters()
        trainable = [p for p in candidates if p.requires_grad and not is_lazy(p)]
        if (ids := list(map(id, trainable))) != self._trainable_ids:
            self._trainable_ids = ids
            self._rebuild(trainable, loss)
        self._reached.clear()
        self._awaits_backward, self._given_zeros = False, set()
        self._in_last_backward = self._owes_count = last
        self._start_reducer()

    def _start_reducer(self) -> None:
        """Build the reducer if need be. In the last backward pass, have it average."""
        if self._uses_reducer and self._reducer is None:
            sparse = [id(p) in self._sparse for p in self._trained]
            self._reducer = Reducer(self._trained, sparse, self._members, self._bucket_mb)
        if self._in_last_backward and self._reducer is not None:
            self._reducer.start()
            self._awaits_backward = True

    def finish_failed_backward(self) -> None:
        """Send zeros for the gradients that the other processes still wait for."""
        for wrapper in self.wrappers:
            forget_failed_pass(wrapper)
        if not self._in_last_backward:
            return
        if self._reducer is None:  # There may have been no memory for its buckets.
            self._start_reducer()
        if self._reducer is None:
            self._average(self._trained)
        elif self._owes_count:
            sent = {*self._reached, *self._given_zeros}
            self._add_zeros(self._reducer, [p for p in self._trained if id(p) not in sent])
            self._clear_unused(set())
        self._in_last_backward = False
        self._reached.clear()
        self._close_reducer()  # The failed pass may have left it in any state.

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._awaits_backward and self._reducer is not None:
            # Done at the start of the pass, so that no bucket waits for an unused parameter.
            without_gradient = self._add_zeros(self._reducer, self._reducer.unreached())
            after_reducer(partial(self._clear_unused, without_gradient))
        self._reached.append(id(parameter))

    def after_last_backward(self) -> None:
        self._in_last_backward, self.is_averaging = False, True
        # The reducer averages one backward pass, and a plugin may have made more.
        passes = [*self._reached, *self._given_zeros]
        if self._reducer is None or len(set(passes)) < len(passes):
            self._average(self._trained)
        elif self._awaits_backward:
            # The loss uses no parameter, or a plugin has assigned the gradients itself.
            self._clear_unused(self._add_zeros(self._reducer, self._trained))
        self._reached.clear()
        self.is_averaging = False

    def _add_zeros(self, reducer: Reducer, parameters: list[Tensor]) -> set[int]:
        """Returns the ids of all trained parameters that had no gradient before."""
        without_gradient = {id(p) for p in self._trained if p.grad is None}
        self._awaits_backward = False
        reducer.add_zeros(parameters)
        self._given_zeros = set(map(id, parameters))
        self._reached.clear()  # Adding the zeros has run the parameters' hooks.
        return without_gradient

    def _clear_unused(self, without_gradient: set[int]) -> None:
        """Take the zeros back from parameters that no process used. This reads no device."""
        self._owes_count = False
        unused = without_gradient.difference(self._reached)
        if self._count([bool(unused)]) == [self._members.size]:
            users = self._count([id(p) not in unused for p in self._trained])
            for parameter, count in zip(self._trained, users, strict=True):
                if not count:
                    parameter.grad = None

    def _count(self, flags: list[bool]) -> list[float]:
        """For each flag, the number of processes in which it is set."""
        return self._members.sum(torch.tensor(flags, dtype=torch.float64, device="cpu")).tolist()

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        """Average the gradients that a replaced `run_optimizer` has computed, as for a GAN."""
        if self._reached:
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            if not held.isdisjoint(self._reached):
                self._average([p for p in self._trained if id(p) in held])
                self._reached = [key for key in self._reached if key not in held]

    def _rebuild(self, trainable: list[Tensor], loss: Tensor) -> None:
        self._remove_parameter_hooks()
        kept = {id(p): p for p in trainable if self._is_ours(p)}
        self._trained = trained = list(kept.values())
        self._parameter_hooks = [
            p.register_post_accumulate_grad_hook(self._on_gradient) for p in trained
        ]
        one_device_type = len({p.device.type for p in trained}) == 1
        suits_reducer = one_device_type and not has_reentrant_checkpoint(loss)
        self._uses_reducer = bool(trained) and all(
            self._members.gather(suits_reducer and is_available(self._members))
        )

    def _average(self, parameters: Sequence[Tensor]) -> None:
        """Average the gradients now. Unlike the reducer, this does not overlap with backward."""
        if not parameters:
            return
        members = self._members
        users = self._count([p.grad is not None for p in parameters])
        dense: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for p in (p for p, count in zip(parameters, users, strict=True) if count):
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

    def _close_reducer(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
            self._reducer = None

    def _remove_parameter_hooks(self) -> None:
        self._close_reducer()
        while self._parameter_hooks:
            self._parameter_hooks.pop().remove()

    def close(self) -> None:
        self._remove_parameter_hooks()
        while self._optimizer_hooks:
            self._optimizer_hooks.pop().remove()
        for wrapper in self.wrappers:
            wrapper.require_backward_grad_sync = True
