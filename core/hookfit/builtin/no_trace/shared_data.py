"""Validating on a loader, sampler or stream that training is in the middle of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader, IterableDataset

from hookfit.builtin.program import remember_attributes
from hookfit.toolkit import data_parts, forget_workers


@contextmanager
def position_kept(training: Iterable[object], validation: Iterable[object]) -> Iterator[None]:
    """Afterwards, put back the attributes of every iterable that both kinds of data contain."""
    in_validation = set(map(id, data_parts(*validation)))
    parts = data_parts(*training)
    # A map-style dataset has no position. What it keeps is a cache or an open file.
    datasets = data_parts(*(part.dataset for part in parts if isinstance(part, DataLoader)))
    in_validation -= set(map(id, filter(_is_map_style, datasets)))
    shared = [
        part
        for part in parts
        if id(part) in in_validation and isinstance(part, Iterable) and hasattr(part, "__dict__")
    ]
    put_back = remember_attributes(shared)
    for part in shared:
        if isinstance(part, DataLoader):
            forget_workers(part)  # With persistent ones, iter() would restart training's pass.
    try:
        yield
    finally:
        put_back()


def _is_map_style(dataset: object) -> bool:
    return hasattr(type(dataset), "__getitem__") and not isinstance(dataset, IterableDataset)
