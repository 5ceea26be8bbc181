"""A whole copy of the model in each process."""

from collections.abc import Generator
from typing import Any

from torch import nn

from hookfit import State, UsageError, hookimpl
from hookfit_distributed.parallel import Parallel, Session, Shard, positive
from hookfit_distributed.replicas import is_sharded


class DDP(Parallel):
    """Train one model in every process that `torchrun` starts, each on its share of the batches.

    Without `torchrun` or a process group, it does nothing.

    Args:
        shard: Whether to deal the batches out. False where each process already reads only its
            share, None to find out, or a mapping from "train", "val" or "predict" to those.
        timeout_s: How long a process waits for the others.
        bucket_mb: How many MiB of gradients are sent at a time. The default is torch's.

    Example:
        # torchrun --standalone --nproc-per-node 4 train.py
        fit(model, loader, device="auto", plugins=["ddp"])
    """

    def __init__(
        self, *, shard: Shard = None, timeout_s: float = 1800, bucket_mb: float | None = None
    ) -> None:
        super().__init__(shard, timeout_s)
        self.bucket_mb = None if bucket_mb is None else positive("bucket_mb", bucket_mb)

    def _prepare(self, state: State, model: nn.Module, session: Session) -> None:
        if any(map(is_sharded, model.parameters())):
            raise UsageError(
                "DDP got a model that is sharded. Go on with 'fsdp', or copy it into a plain model "
                "with set_weights(plain, get_weights(model))."
            )
        session.replicas.add(model, "the model")

    @hookimpl(wrapper=True, tryfirst=True)
    def run_forward(self, state: State) -> Generator[None, Any, Any]:
        if (session := self._session(state)) and session.gradients:
            for wrapper in session.gradients.wrappers:  # The caller's own, as in their no_sync().
                wrapper.require_backward_grad_sync = not state.accumulating
        return (yield)
