"""The private parts of a DataLoader's iterator, which persistent workers keep from pass to pass.

Without them, such workers send no reports and cannot skip, so a resume replays their batches.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from hookfit.toolkit import kept_iterator


@functools.cache
def can_steer_persistent_workers() -> bool:
    """Whether torch's iterators have all that the functions below use."""
    no_samples: Any = []
    with torch.device("cpu"):  # With a generator of its own, the loader draws from no other.
        iterator = iter(DataLoader(no_samples, generator=torch.Generator()))
    return all(hasattr(iterator, name) for name in ("_index_sampler", "_collate_fn", "_next_index"))


def give_sampler(loader: DataLoader[Any], sampler: Iterable[object]) -> None:
    """The iterator of persistent workers keeps the sampler that it was made with."""
    if (iterator := kept_iterator(loader)) is not None:
        iterator._index_sampler = sampler


def collate_function(iterator: Any) -> object:
    """The `collate_fn` that the iterator's workers were started with."""
    return iterator._collate_fn


@contextmanager
def before_first_index(iterator: Any, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` once torch has collected what the workers still owed from the pass before."""

    def first_index() -> object:
        del iterator._next_index
        action()
        return iterator._next_index()

    with replaced(iterator, _next_index=first_index):
        yield


@contextmanager
def replaced(holder: object, **attributes: object) -> Iterator[None]:
    """Set attributes for a while. A DataLoader's iterator copies them as it is made."""
    live = vars(holder)  # A DataLoader refuses some of them through setattr.
    before = {name: live[name] for name in attributes if name in live}
    live.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            live.pop(name, None)
        live.update(before)
