"""Trying a step again when the model's own forward and backward passes talk to other processes.

A process that has left such a pass cannot take part in the rest of it. So another try is possible
only if every process has left the pass at the same point, as they do when their batches are equal
in shape. They find that out through the store, because their process group may be blocked.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from hookfit import HookfitError, State
from hookfit.toolkit import is_sharded

_LONGEST_WAIT_S = 20.0
_POLL_S = 0.01


def require_all_processes(state: State, cause: str, timeout_s: float) -> None:
    """Return if every process has run out of memory at this point. Otherwise raise an error.

    Args:
        cause: What makes the passes talk to other processes.
    """
    # The number of collectives that a process has started says how far it got.
    started = [group._get_sequence_number_for_group() for group in _groups(state.model)]
    key, size = f"hookfit/out_of_memory/{started}", state.world.size
    store = dist.distributed_c10d._get_default_store()
    complete = math.ceil(store.add(key, 1) / size) * size  # A key may be used again later.
    deadline = time.monotonic() + min(timeout_s, _LONGEST_WAIT_S)
    while store.add(key, 0) < complete:
        if time.monotonic() > deadline:
            store.add(key, -1)
            raise cannot_try_again(state, f"and the other processes wait for it inside {cause}")
        time.sleep(_POLL_S)


@contextmanager
def recovering(state: State) -> Iterator[None]:
    """A context for undoing a failed pass, which takes private names of torch.

    There is no public way. So if one of the names is gone, the run ends with advice.
    """
    try:
        yield
    except AttributeError as error:
        reason = "and hookfit cannot undo a failed pass in this version of torch"
        raise cannot_try_again(state, reason) from error


def cannot_try_again(state: State, reason: str) -> HookfitError:
    return HookfitError(
        f"Rank {state.world.rank} ran out of memory at step {state.step}, {reason}. So the batch "
        "cannot be tried again in smaller pieces. Start with pieces that fit, as with "
        "MicroBatch(size=...), or with smaller batches."
    )


def _groups(model: nn.Module) -> list[Any]:
    sharded: list[Any] = [each for each in model.parameters() if is_sharded(each)]
    groups = [dist.group.WORLD]
    for mesh in dict.fromkeys(each.device_mesh for each in sharded):
        groups += mesh.get_all_groups()
    return groups
