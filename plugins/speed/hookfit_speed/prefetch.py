"""Copying the next batch to the accelerator while it computes on the current one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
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

from hookfit import Batch, State, hookimpl, to_device
from hookfit_speed.fast_batches import FastLoader, is_in_memory
from hookfit_speed.pinning import can_pin, pinned
from hookfit_speed.wrapper import DataWrapper, change_wrapped_data

# These samplers draw no random numbers after their first index.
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
    """Pin each batch and copy it to the device on a side stream, a step before it is needed.

    Some data is only pinned, because reading it early could change the run: for example, a dataset
    that draws random numbers in this process. On the CPU and on MPS the plugin does nothing.

    Example:
        fit(model, DataLoader(images, 256, num_workers=8), device="cuda", plugins=[Prefetch()])
    """

    # Last, so that plugins that divide or rebuild the loader get a plain DataLoader.
    @hookimpl(trylast=True)
    def transform_data(self, state: State, data: Iterable[Batch]) -> Iterable[Batch] | None:
        if not can_pin(state.device):
            return None
        return change_wrapped_data(data, partial(prefetched, device=state.device))


def prefetched(data: Iterable[Batch], device: torch.device) -> DataWrapper:
    return DataWrapper(data, prefetcher(data, device))


def prefetcher(
    data: Iterable[Batch], device: torch.device
) -> Callable[[Iterator[Batch]], Iterator[Batch]]:
    """A function that prefetches from an iterator over `data`."""
    pin = pinned if can_pin(device) else lambda batch: batch
    if not may_read_ahead(data):
        return partial(map, pin)
    # One stream serves all epochs, because the allocator keeps a memory pool for each stream.
    stream = _streams(device).Stream(device)
    return lambda batches: _read_ahead(map(pin, batches), device, stream)


def _streams(device: torch.device) -> ModuleType:
    """The device's own module. For one without streams, `torch.cpu`, whose streams do nothing."""
    module: ModuleType = torch.get_device_module(device)
    return module if hasattr(module, "Stream") else torch.cpu


def _read_ahead(
    batches: Iterator[Batch], device: torch.device, side: torch.Stream
) -> Iterator[Batch]:
    streams = _streams(device)

    def start_copy() -> Batch:
        batch = next(batches, _END)
        # The copy may reuse the memory of earlier batches, so it waits for the work on them.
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


def may_read_ahead(data: Any) -> bool:
    """Whether reading a batch early cannot reorder random draws or change a saved position."""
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
        return sampler.generator is None  # It draws from a given generator as the epoch ends.
    return type(sampler) in _DRAW_AT_THE_START
