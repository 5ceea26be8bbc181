"""Telling whether data has changed, by reading a pass's first batch again and leaving no trace.

This finds what `describe` cannot see in memory: other files, transforms or generated samples.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypedDict

from torch.utils.data import DataLoader

from hookfit import Batch, State
from hookfit.builtin.exact_data.saved import States
from hookfit.builtin.fingerprint import Fingerprint, Marks, fingerprint, same_batch
from hookfit.builtin.program import data_roots
from hookfit.toolkit import (
    Generators,
    Journal,
    data_parts,
    forget_workers,
    has_method,
    has_state,
    is_a,
    iterate,
    length,
)


def has_changed(
    state: State, data: Iterable[Batch], saved: Marks, *readings: Callable[[], list[Batch]]
) -> bool:
    """Whether the readings agree with each other, and not with the saved batch.

    If they disagree, the data draws random numbers or keeps a position that cannot be set. Then
    another batch is no sign of other data. Only after a mismatch is there a second reading.
    """
    journal = _note(state, data)
    if any(_is_used_up_by_reading(place.value) for place in journal.walk.places):
        return False
    found: list[Marks] = []
    try:
        with journal, Generators(devices=state.devices).kept():
            for read in readings:
                batches = read()
                if not batches or same_batch(batches[0], saved):
                    return False
                found.append([marks[:1] for marks in fingerprint(batches[0])])
    finally:
        for loader in journal.walk.find(DataLoader).values():
            forget_workers(loader)
    return all(marks == found[0] for marks in found)


def _note(state: State, data: Iterable[Batch]) -> Journal:
    return Journal(data_roots([data]), data=[data], skip=[state.model, *state.optimizers])


def _is_used_up_by_reading(value: object) -> bool:
    """Whether this is an iterator, an open file, a queue or a connection."""
    return is_a(value, Iterator) or has_method(value, "get_nowait") or has_method(value, "recv")


class SavedFirstBatch(TypedDict):
    rng: States  # The generators as the pass started.
    marks: Marks
    batching: list[int | None]  # The batch size and the number of batches.


class WatchedSet:
    """A validation set that notes the first batch of its first pass."""

    def __init__(self, state: State, data: Iterable[Batch]) -> None:
        self.dataset = data
        self._journal = _note(state, data)
        self._generators = Generators(self._journal.walk.generators(), devices=state.devices)
        self._first: tuple[States, Fingerprint] | None = None
        self._loaded: SavedFirstBatch | None = None

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.dataset) if self._first else self._first_pass()

    def _first_pass(self) -> Iterator[Batch]:
        rng = self._generators.capture()
        batches = iterate(self.dataset)
        for batch in islice(batches, 1):
            self._first = rng, Fingerprint(batch)
            yield batch
            yield from batches

    def _batching(self) -> list[int | None]:
        sizes = (getattr(part, "batch_size", None) for part in data_parts(self.dataset))
        return [next((size for size in sizes if type(size) is int), None), length(self.dataset)]

    def state_dict(self) -> SavedFirstBatch | None:
        """None if the run changes the data: the same script may then get another first batch."""
        changes = (c for c in self._journal.changes(thorough=False) if c.how != "drawn")
        if any(changes) or any(map(has_state, data_parts(self.dataset))):
            return None
        if self._first is None:
            return self._loaded
        rng, first = self._first
        return {"rng": rng, "marks": first.marks(), "batching": self._batching()}

    def differs_from(self, state: State, saved: SavedFirstBatch) -> bool:
        def read() -> list[Batch]:
            return list(islice(iterate(self.dataset), 1))

        def read_as_saved() -> list[Batch]:
            self._generators.restore(saved["rng"])
            return read()

        if saved["batching"] != self._batching():
            return False
        if has_changed(state, self.dataset, saved["marks"], read_as_saved, read):
            return True
        self._loaded = saved
        return False
