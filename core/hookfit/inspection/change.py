"""One change that a journal has found, and how to undo it."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from hookfit.inspection.contents import How, same_items, write_contents
from hookfit.inspection.holders import MISSING
from hookfit.inspection.walk import ATOMS, SEQUENCES, Place, Sample, read_collection
from hookfit.values.attributes import is_a


@dataclass(eq=False)
class Change:
    """A value that has been assigned, or one whose contents have changed.

    Attributes:
        place: What holds the assigned value. For any other change, the value's own place.
        key: The value's name in what holds it.
        old, new: `Change.MISSING` if there was or is none, or if the contents were not copied.
    """

    place: Place
    how: How
    key: Any
    old: Any
    new: Any

    MISSING = MISSING

    @property
    def path(self) -> str:
        if self.how != "assigned":
            return self.place.path
        return f"{self.place.path}.{self.key if type(self.key) in ATOMS else '#'}"

    @cached_property
    def owner(self) -> Place:
        """The nearest module, object or function that holds the value, through any containers."""
        lineage = self.place.lineage()
        outer = lineage if self.how == "assigned" else lineage[1:]
        owners = (place for place in outer if not is_a(place.value, (dict, *SEQUENCES)))
        return next(owners, lineage[-1])

    @property
    def is_buffer(self) -> bool:
        module = self.owner.value
        return is_a(module, nn.Module) and self.key in vars(module)["_buffers"]

    @property
    def only_grew(self) -> bool:
        """Whether items were added to this list, set or unbounded deque, and nothing else."""
        if self.how != "edited" or not is_a(self.new, (list, set, deque)):
            return False
        if type(self.new) is deque and self.new.maxlen:
            return False
        then, now = self.place.items, read_collection(self.place)
        if type(now) is Sample:
            return now.length > (then.length if type(then) is Sample else len(then))
        if is_a(self.new, set):
            return set(map(id, then)) < set(map(id, now))
        return len(now) > len(then) and same_items(then, now[: len(then)])

    def undo(self) -> bool:
        """Put the old value back. Returns False if there is no copy of it."""
        if self.how == "assigned":
            assert self.place.holder is not None
            self.place.holder.set(self.key, self.old)
            if self.new is MISSING and is_a(self.place.value, dict):
                _reorder(self.place)
        elif self.old is MISSING:
            return False
        else:
            write_contents(self.new, self.old)
        return True


def _reorder(place: Place) -> None:
    """A key that is put back lands at the end of its dict, which may be a queue."""
    assert place.holder is not None
    now = place.holder.read()
    for key in place.items:
        if key in now:
            place.holder.set(key, MISSING)
            place.holder.set(key, now[key])
