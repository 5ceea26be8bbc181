"""Validating on a loader, sampler or dataset that training is in the middle of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader, IterableDataset

from hookfit.builtin.program import data_roots
from hookfit.toolkit import Change, Journal, Walk, forget_workers, has_method, is_a


@contextmanager
def data_kept(
    training: list[object], validation: list[object], skip: Iterable[object]
) -> Iterator[None]:
    """Afterwards, put back the generators of validation's data, and what training uses too."""
    skip = list(skip)
    of_training = Walk(data_roots(training), data=training, skip=skip)
    shared = {id(place.value) for place in of_training.places}
    journal = Journal(data_roots(validation), data=validation, skip=skip, copies=False)
    for loader in journal.walk.find(DataLoader).values():
        if id(loader) in shared:
            forget_workers(loader)  # With persistent ones, iter() would restart training's pass.
    try:
        yield
    finally:
        changes = journal.changes()
        in_both = [change for change in changes if id(change.owner.value) in shared]
        # A map-style dataset has no position. An object that it keeps is a cache or an open file.
        caching = {c.owner for c in in_both if not (_has_position(c) or _can_be_taken_back(c))}
        journal.undo(c for c in in_both if c.owner not in caching)
        journal.undo(change for change in changes if change.how == "drawn")


def _has_position(change: Change) -> bool:
    owner = change.owner.value
    is_map_style = has_method(owner, "__getitem__") and not is_a(owner, IterableDataset)
    return has_method(owner, "__iter__") and not is_map_style


def _can_be_taken_back(change: Change) -> bool:
    """Whether a value has given way to another like it, as a count does."""
    if change.how != "assigned":
        is_cache = type(change.old) is list and any(item is None for item in change.old)
        return not (is_cache or change.only_grew or change.old is Change.MISSING)
    is_plain = type(change.old) in (int, float, bool, str, tuple) or hasattr(
        type(change.old), "ndim"
    )
    return is_plain
