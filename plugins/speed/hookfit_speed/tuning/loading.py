"""The part of the choice that concerns the data. No batch is ever read for a trial."""

import timeit
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import default_collate

from hookfit import Batch
from hookfit_speed.fast_batches import FastLoader, loader_tensors
from hookfit_speed.prefetch import prefetcher
from hookfit_speed.wrapper import DataWrapper


def prefetched_once_chosen(
    data: Iterable[Batch], device: torch.device, is_chosen: Callable[[], bool]
) -> DataWrapper:
    """The search needs the first batch, so prefetching starts in the middle of a pass."""
    prefetch = prefetcher(data, device)

    def change(batches: Iterator[Batch]) -> Iterator[Batch]:
        while not is_chosen():
            try:
                yield next(batches)
            except StopIteration:
                return
        yield from prefetch(map(next, repeat(batches)))  # A loader may restart in `__iter__`.

    return DataWrapper(data, change)


def batching_seconds(loader: FastLoader) -> tuple[float, float]:
    """How long a batch takes sample by sample, and at once. This only reads rows of tensors."""
    found = loader_tensors(loader)
    if found is None or loader.num_workers or not loader.batch_size:
        return 0.0, 0.0
    dataset: Any = loader.dataset
    index = torch.arange(min(loader.batch_size, len(dataset)), device=found[0][0].device)
    ways = (
        lambda: default_collate([dataset[row] for row in range(len(index))]),
        lambda: [column.index_select(0, index) for column in found[0]],
    )
    slow, fast = (min(timeit.repeat(each, number=1, repeat=2)) for each in ways)
    return slow, fast
