"""Validating on a loader, sampler or stream that training is in the middle of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader

from hookfit.tensors.insides import data_parts


@contextmanager
def position_kept(training: Iterable[object], validation: Iterable[object]) -> Iterator[None]:
    """Afterwards, put back the attributes of every iterable that both kinds of data contain."""
    in_validation = set(map(id, data_parts(*validation)))
    shared = [
        part
        for part in data_parts(*training)
        if id(part) in in_validation and isinstance(part, Iterable) and hasattr(part, "__dict__")
    ]
    attributes = [(vars(part), dict(vars(part))) for part in shared]
    # A list among them may be an order that `__iter__` shuffles in place.
    lists = [(v, v.copy()) for _, kept in attributes for v in kept.values() if type(v) is list]
    for part in shared:
        if isinstance(part, DataLoader):
            part._iterator = None  # With persistent workers, iter() would restart this iterator.
    try:
        yield
    finally:
        for live, kept in attributes:
            live.update(kept)
        for live_list, kept_list in lists:
            live_list[:] = kept_list
