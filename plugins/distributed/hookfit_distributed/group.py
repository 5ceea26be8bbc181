"""Joining the other processes. torch has one default group, so this module has state."""

import atexit
import functools
import os
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hookfit import UsageError, World
from hookfit_distributed import settling, star

_TORCHRUN = "torchrun --standalone --nproc-per-node N script.py"
_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_POLL_S = 0.005
_FEW = 256


class _Opened:
    """A default group that this module made, and so must close."""

    def __init__(self) -> None:
        self.group = dist.group.WORLD
        self.users = 0
        self.kept = False  # A sharded model lives on it.
        self.failed = False


_opened: _Opened | None = None
_after_failure: list[star.Star] = []


class Membership:
    """One run's use of the default group."""

    def __init__(self, timeout: timedelta) -> None:
        while _after_failure:
            _after_failure.pop().close()
        if _opened and _opened.failed and not (_opened.users or _opened.kept):
            _close()
        if not dist.is_initialized():
            _open(timeout)
        self._opened = _opened if _opened and _opened.group is dist.group.WORLD else None
        if self._opened:
            self._opened.users += 1
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # The engine's small CPU tensors must not wait for an accelerator's queue.
        self._beside = "gloo" not in dist.get_backend_config()
        self._host: Any = (
            dist.new_group(backend="gloo", timeout=timeout) if self._beside else dist.group.WORLD
        )
        self._star = star.connect(self.rank, self.gather, timeout.total_seconds())

    def world(self, close: Any) -> World:
        return World(self.rank, self.size, self.sum, self.gather, _local_device(), close)

    @property
    def host(self) -> Any:
        """The group for tensors on the CPU."""
        if self._host is None:
            raise UsageError(
                "This run has ended, and its processes have parted. Use state.world.sum and "
                "state.world.gather in a hook, or call init_process_group and use torch's own."
            )
        return self._host

    def group_for(self, device: torch.device) -> Any:
        return self.host if device.type == "cpu" else dist.group.WORLD

    def sum(self, tensor: Tensor) -> Tensor:
        few = tensor.ndim == 1 and 0 < len(tensor) <= _FEW
        if self._star and few and tensor.is_cpu and tensor.dtype is torch.float64:
            return tensor.new_tensor(self._star.sum(tensor.tolist()))
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.group_for(total.device).allreduce([total]).wait()
        settling.note_exchange()
        return total

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host)
        settling.note_exchange()
        return values

    def keep_open(self) -> None:
        if self._opened:
            self._opened.kept = True

    def leave(self, failed: bool) -> None:
        # After an error the connections stay until the process ends or the next run starts.
        # Were they closed now, another process would fail first, and the launcher would end
        # this one before it has shown the real error.
        if self._beside and not failed:
            dist.destroy_process_group(self._host)
        if self._star and failed:
            _after_failure.append(self._star)
        elif self._star:
            self._star.close()
        self._host = self._star = None
        if opened := self._opened:
            self._opened = None
            opened.users -= 1
            opened.failed = failed
            if not (opened.users or opened.kept or failed):
                del opened
                _close()


def is_one_of_several() -> bool:
    """Whether a launcher, or the caller's own process group, has more than this process."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    size = os.environ.get("WORLD_SIZE")
    if size is None:
        for name in _OTHER_LAUNCHERS:
            if os.environ.get(name, "1") not in ("", "1"):
                raise UsageError(
                    f"This is one of {os.environ[name]} processes ({name}), but nothing says how "
                    "they meet, so each would train its own copy. Have the launcher start one "
                    f"torchrun on each machine, or set {', '.join(_NEEDED)} and LOCAL_RANK."
                )
    if size in (None, "", "1"):
        return False
    if missing := [name for name in _NEEDED if not os.environ.get(name)]:
        raise UsageError(
            f"WORLD_SIZE is {size}, but {', '.join(missing)} is not set, so the processes cannot "
            f"meet. Start the script with: {_TORCHRUN}"
        )
    rank = os.environ["RANK"]
    if not (rank.isdigit() and str(size).isdigit() and int(rank) < int(str(size))):
        raise UsageError(
            f"RANK={rank} and WORLD_SIZE={size} do not fit: ranks count from 0 to below the size. "
            f"Start the script with: {_TORCHRUN}"
        )
    return True


def _accelerator() -> tuple[str, str] | None:
    """The accelerator's type and its backend, if it has one of its own."""
    device = torch.accelerator.current_accelerator(True)
    backend = device and dist.Backend.default_device_backend_map.get(device.type)
    if device and backend and backend != "gloo" and dist.is_backend_available(backend):
        return device.type, backend
    return None


def _local_device() -> torch.device | None:
    if (found := _accelerator()) is None:
        return None
    if "LOCAL_RANK" not in os.environ:
        return torch.device(found[0], torch.accelerator.current_device_index())
    # A scheduler may show each process only its own device.
    return torch.device(found[0], int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def _open(timeout: timedelta) -> None:
    global _opened
    store, rank, size = _store()
    prefix, found = _fresh_prefix(store, rank, size, timeout), _accelerator()
    excepthook = sys.excepthook
    dist.init_process_group(
        "gloo" if found is None else "cpu:gloo,{}:{}".format(*found),
        store=dist.PrefixStore(prefix, store),  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    if "_distributed_excepthook" in getattr(excepthook, "__name__", ""):
        sys.excepthook = excepthook  # Each group would add "[rank0]:" to every line once more.
    _opened = _Opened()


def _close() -> None:
    global _opened
    ours = _opened is not None and _opened.group is dist.group.WORLD
    _opened = None
    if ours:
        dist.destroy_process_group()


@atexit.register
def _close_at_exit() -> None:
    if _opened and not (_opened.failed or _opened.users):
        _close()


@functools.cache
def _store() -> tuple[Any, int, int]:
    # Kept for the life of the process: without torchrun, rank 0 is its server.
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined,no-any-return]


def _fresh_prefix(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A name that all ranks agree on and that no earlier group has used.

    The store outlives groups and restarts, and holds the addresses of dead processes. A count
    would not do, as torchrun's agents count restarts separately.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"hookfit/asks/{rank}", mine)
        store.wait([f"hookfit/answers/{mine}"], timeout)
        prefix: str = store.get(f"hookfit/answers/{mine}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    prefix, waiting = f"hookfit/{mine}", list(range(1, size))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [each for each in waiting if not store.check([f"{prefix}/heard/{each}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Ranks {waiting} did not join within {timeout.total_seconds():g} seconds. Every "
                "process must call fit, evaluate and predict alike; or pass a larger timeout_s=."
            )
        for each in waiting:
            if store.check([f"hookfit/asks/{each}"]):
                store.set(f"hookfit/answers/{store.get(f'hookfit/asks/{each}').decode()}", prefix)
        time.sleep(_POLL_S)
    return prefix
