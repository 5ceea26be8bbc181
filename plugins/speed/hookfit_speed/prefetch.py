"""Copying the next batch to the GPU while the current one is at work."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from hookfit import State, hookimpl, to_device
from hookfit_speed.fast_batches import FastLoader, is_in_memory
from hookfit_speed.relay import Relay, beneath_relays

_DRAW_AT_THE_START = (
    DistributedSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    list,
    range,
)
_END = object()


class Prefetch:
    """Pin each batch and copy it to the GPU on a side stream, a step before it is needed.

    Data that a read ahead could change, such as a dataset that draws random numbers in this
    process, is only pinned. On any device but CUDA the plugin does nothing.

    Example:
        fit(model, DataLoader(images, 256, num_workers=8), device="cuda", plugins=[Prefetch()])
    """

    @hookimpl(trylast=True)  # After plugins that shard or rebuild the loader.
    def transform_data(self, state: State, data: Iterable[Any]) -> Iterable[Any] | None:
        if state.device.type != "cuda":
            return None
        return beneath_relays(data, partial(prefetched, device=state.device))


def prefetched(data: Iterable[Any], device: torch.device) -> Relay:
    pin = _pinned if device.type == "cuda" else lambda batch: batch
    if not _may_read_ahead(data):
        return Relay(data, partial(map, pin))
    # One for all passes: the allocator keeps a pool for each stream.
    stream = torch.get_device_module(device).Stream(device)
    return Relay(data, lambda batches: _ahead(map(pin, batches), device, stream))


def _ahead(batches: Iterator[Any], device: torch.device, side: Any) -> Iterator[Any]:
    streams = torch.get_device_module(device)

    def start_copy() -> Any:
        batch = next(batches, _END)
        # The memory of earlier batches is reused here, so the work on them must be done.
        side.wait_stream(streams.current_stream(device))
        with streams.stream(side):
            return to_device(batch, device)

    following = start_copy()
    while following is not _END:
        batch = following
        streams.current_stream(device).wait_stream(side)
        try:
            following = start_copy()
        except Exception:
            yield batch  # The error belongs to the next step.
            raise
        yield batch


def _may_read_ahead(data: Any) -> bool:
    """Whether taking a batch early is sure to move no random draw and no saved position."""
    if type(data) in (list, tuple):
        return True
    if type(data) not in (DataLoader, FastLoader) or not (data.num_workers or is_in_memory(data)):
        return False
    if isinstance(data.dataset, IterableDataset):
        return True
    sampler = data.sampler if data.batch_sampler is None else data.batch_sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        return sampler.generator is None  # One that is given is drawn from as the pass ends.
    return type(sampler) in _DRAW_AT_THE_START


def _pinned(batch: Any) -> Any:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return tree_map_only(Tensor, pin, batch)
