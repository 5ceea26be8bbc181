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
from hookfit.toolkit import data_parts
from hookfit_distributed.checksum import checksum
from hookfit_distributed.dealing import Dealt, DealtList, SizedDealt, Unpadded
from hookfit_distributed.randomness import SeedWorker

_LOOKED_AT = 16
_SIZE_NAMES = ("num_replicas", "world_size")


def share_of(state: State, data: Any, shard: bool | None) -> Any:
    """This process's batches. `shard` is the plugin's argument for this split."""
    world = state.world
    name = "val=" if state.split == "val" and "epochs" in state.settings else "data="
    name += f"{{{state.val_set!r}: ...}}" if state.val_set else ""

    if _has_distributed_sampler(data, world.size):
        if state.split != "predict":
            return _with_sampler(data, Unpadded(_sampler(data)), world.rank)
        # Predictions must come back in the dataset's order, so whole batches are dealt out instead.
        data = _with_sampler(data, SequentialSampler(data.dataset), rank=0)
    elif shard is False or (shard is None and _has_rank_attributes(data, world.size)):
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
    # The run's totals use the dealt length, so sized data cannot switch to keeping every batch.
    if_different = None if sized or shard else tell
    deal = SizedDealt if sized else Dealt
    if not _is_indexed(data):
        return deal(data, world, name, if_different)
    part = "sampler" if data.batch_sampler is None else "batch_sampler"
    dealt = deal(getattr(data, part), world, name, if_different, data.dataset)
    return _copy_loader(data, world.rank, **{part: dealt})


def _is_indexed(data: Any) -> bool:
    """Whether `data` is a loader that loads exactly the indices that its sampler yields."""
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


def _has_rank_attributes(data: Any, size: int) -> bool:
    attributes = (getattr(part, "__dict__", {}) for part in data_parts(data, also=["loader"]))
    return any("rank" in own and size in map(own.get, _SIZE_NAMES) for own in attributes)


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


def _with_sampler(loader: Any, sampler: Any, rank: int) -> Any:
    batches = loader.batch_sampler
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return _copy_loader(loader, rank, sampler=sampler, batch_sampler=batches)


def _copy_loader(loader: Any, rank: int, **parts: Any) -> Any:
    """A copy of `loader` with other parts.

    A DataLoader refuses a new sampler once it is built, and a subclass's constructor may take any
    arguments. So the copy's attributes are set directly.
    """
    new = copy.copy(loader)
    if type(loader).__iter__ is not DataLoader.__iter__:
        new.__class__ = DataLoader  # torchdata's loader cannot save its place in a dealt order.
    if rank and loader.num_workers:
        parts["worker_init_fn"] = SeedWorker(rank, loader.worker_init_fn)
    vars(new).update(parts, _iterator=None)
    return new
