"""Deciding whether data is already divided among the processes, and dividing it if not."""

import copy
import sys
from typing import Any

from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from hookfit import State, UsageError
from hookfit_distributed.checksum import checksum
from hookfit_distributed.dealing import Dealt, DealtList, SizedDealt, Unpadded
from hookfit_distributed.randomness import WorkerStart

_LOOKED_AT = 16
_SIZE_NAMES = ("num_replicas", "world_size")


def share_of(state: State, data: Any, shard: bool | None) -> Any:
    """This process's batches. `shard` is the caller's word, or None to find out."""
    world = state.world
    name = "val=" if state.split == "val" and "epochs" in state.settings else "data="
    name += f"{{{state.val_set!r}: ...}}" if state.val_set else ""

    if _has_distributed_sampler(data, world.size):
        if state.split != "predict":
            return _resampled(data, Unpadded(_sampler(data)), world.rank)
        data = _resampled(data, SequentialSampler(data.dataset), rank=0)  # Its order interleaves.
    elif shard is False or (shard is None and _knows_its_rank(data, world.size)):
        return data

    def tell() -> None:
        text = f"{name} differs between the processes, so each uses all of its own as its share."
        state.print(text, file=sys.stderr)

    if len(set(world.gather(_outline(data)))) > 1:
        if shard:
            raise UsageError(
                f"shard=True, but {name} differs between the processes. Build it alike in all of "
                "them, with one seed for a random split; or pass shard=False."
            )
        tell()
        return data
    if isinstance(data, (list, tuple)):
        return DealtList(data, world)
    sized = _length(data) is not None
    # A length that has gone into the run's totals cannot be taken back.
    if_different = None if sized or shard else tell
    deal = SizedDealt if sized else Dealt
    if not _is_indexed(data):
        return deal(data, world, name, if_different)
    part = "sampler" if data.batch_sampler is None else "batch_sampler"
    dealt = deal(getattr(data, part), world, name, if_different, data.dataset)
    return _changed(data, world.rank, **{part: dealt})


def _is_indexed(data: Any) -> bool:
    """Whether `data` loads just what its sampler names."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    iterate = type(data).__iter__
    return iterate is DataLoader.__iter__ or iterate.__module__.startswith("torchdata.")


def _sampler(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _has_distributed_sampler(data: Any, size: int) -> bool:
    return (
        _is_indexed(data)
        and type(data).__iter__ is DataLoader.__iter__
        and (data.batch_sampler is None or type(data.batch_sampler) is BatchSampler)
        and getattr(type(_sampler(data)), "__iter__", None) is DistributedSampler.__iter__
        and _sampler(data).num_replicas == size
    )


def _knows_its_rank(data: Any, size: int) -> bool:
    parts = [data]
    for part in parts:
        own = getattr(part, "__dict__", {})
        if "rank" in own and any(own.get(name) == size for name in _SIZE_NAMES):
            return True
        inner = (own.get(name) for name in ("batch_sampler", "sampler", "dataset", "loader"))
        parts += [each for each in inner if not any(each is seen for seen in (None, *parts))]
    return False


def _outline(data: Any) -> int:
    """A checksum of what can be seen without loading a sample."""
    seen: list[Any] = [_length(data)]
    if isinstance(data, DataLoader):
        seen += [data.batch_size, _outline(data.dataset), _outline(_sampler(data))]
    elif isinstance(data, Subset):
        seen += [data.indices, _outline(data.dataset)]
    elif isinstance(data, SubsetRandomSampler):
        seen.append(data.indices)
    elif isinstance(data, ConcatDataset):
        seen += map(_outline, data.datasets)
    elif isinstance(data, TensorDataset):
        seen += [_some(tensor) for tensor in data.tensors]
    elif isinstance(data, (list, tuple, range)):
        seen.append(_some(data))
    return checksum(seen)


def _some(rows: Any) -> Any:
    return rows[:: max(len(rows) // _LOOKED_AT, 1)]


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _resampled(loader: Any, sampler: Any, rank: int) -> Any:
    batches = loader.batch_sampler
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return _changed(loader, rank, sampler=sampler, batch_sampler=batches)


def _changed(loader: Any, rank: int, **parts: Any) -> Any:
    """A copy, since a loader's parts cannot be assigned and a subclass may take any arguments."""
    new = copy.copy(loader)
    if type(loader).__iter__ is not DataLoader.__iter__:
        new.__class__ = DataLoader  # torchdata's saved position says nothing of a dealt order.
    if rank and loader.num_workers:
        parts["worker_init_fn"] = WorkerStart(rank, loader.worker_init_fn)
    vars(new).update(parts, _iterator=None)
    return new
