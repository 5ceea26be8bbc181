"""Validating on a loader, sampler or stream that training is in the middle of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader

from hookfit.data.hidden import remember_attributes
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
    put_back = remember_attributes(shared)
    for part in shared:
        if isinstance(part, DataLoader):
            part._iterator = None  # With persistent workers, iter() would restart this iterator.
    try:
        yield
    finally:
        put_back()
