"""The one journal: it notes a program's values, says which have changed, and puts them back."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from hookfit.inspection.code import Uses
from hookfit.inspection.contents import (
    SMALL,
    GeneratorNote,
    How,
    Note,
    SequenceNote,
    TensorNote,
    is_array,
    same_items,
    same_value,
    write_contents,
)
from hookfit.inspection.holders import MISSING
from hookfit.inspection.walk import ATOMS, SEQUENCES, Place, Sample, Walk, read_collection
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
        """Whether this is a list or a set to which items were added, and nothing else was done."""
        if self.how != "edited" or not is_a(self.new, (list, set)):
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


class Journal:
    """Notes every value that some objects hold, as a `Walk` finds them.

    Used as a context, it puts back at the end whatever has changed.

    Args:
        roots: The objects, by the names that begin their paths.
        copies: With False, tensors of over 256 kB are not copied, so their changes are seen and
            cannot be undone. It may also be the paths of those to copy.
        options: Those of `Walk`.

    Attributes:
        written: The paths that have changed before a `renew`. Of the tensors and arrays of over
            16 MB, only these are copied, unless that is free. At first, all float buffers are.

    Example:
        with Journal({"model": model}), torch.no_grad():
            scores = model(x)  # BatchNorm's statistics and any recurrent state stay as they were.
    """

    def __init__(
        self, roots: Mapping[str, object], *, copies: bool | Container[str] = True, **options: Any
    ) -> None:
        self.written: set[str] = set()
        self._knows_writes = False
        self._skip = list(options.pop("skip", ()))
        self._walk_again = partial(Walk, roots, skip=self._skip, **options)
        self._start(copies)

    def _start(self, copies: bool | Container[str]) -> None:
        self._notes: dict[Place, Note] = {}  # First, so that there are never two copies.
        self.walk = self._walk_again()
        self._uses: list[Uses] | None = None
        self._stale: set[Place] = set()  # Several functions may share a variable that has changed.
        self._holders = [place for place in self.walk.places if place.holder is not None]
        self._hook_counts = {place: count for place in self._holders if (count := _hooks_of(place))}
        self._generators = set(map(id, self.walk.generators().values()))
        others = (place for place in self.walk.places if place.holder is None)
        self._notes = {place: note for place in others if (note := self._note(place, copies))}

    def _note(self, place: Place, copies: bool | Container[str]) -> Note | None:
        value = place.value
        if id(value) in self._generators:
            return GeneratorNote(place)
        if is_a(value, Tensor) or is_array(value):
            # Large integer buffers are quantized weights or masks.
            is_float = place.in_module and getattr(value.dtype, "is_floating_point", False)
            is_written = place.path in self.written or (is_float and not self._knows_writes)
            return TensorNote(place, _is_copied(place, copies), is_written)
        can_change = place.items is not None and not is_a(value, (tuple, frozenset))
        return SequenceNote(place) if can_change else None

    def changes(self, *, thorough: bool = True) -> list[Change]:
        """What differs from the notes.

        Args:
            thorough: With False, the host does not wait for a device and reads no large tensor. A
                write to one of those is then seen only if torch has counted it.
        """
        found: dict[object, Change] = {}
        for place in self._holders:
            assert place.holder is not None
            then, now = place.items, place.holder.read()
            if same_items((*then, *then.values()), (*now, *now.values())):
                continue
            self._stale.add(place)
            for key in then | now:
                old, new = then.get(key, MISSING), now.get(key, MISSING)
                if not same_value(old, new):
                    change = Change(place, "assigned", key, old, new)
                    found.setdefault(place.holder.address(key), change)
        for place, note in self._notes.items():
            if how := note.how_changed(thorough):
                found[place] = Change(place, how, place.key, note.old, place.value)
        return list(found.values())

    @property
    def uses(self) -> list[Uses]:
        """What the functions of these objects do with names."""
        if self._uses is None:
            self._uses = self.walk.uses()
        return self._uses

    def is_log(self, change: Change) -> bool:
        """Whether this is a list that only grows, and is not read where it is appended to."""
        if not change.only_grew:
            return False
        return not any(change.key in uses.appended & uses.read for uses in self.uses)

    def is_output(self, change: Change) -> bool:
        """Whether the code assigns this value, and reads it only after it has done so."""
        readers = [uses for uses in self.uses if change.key in uses.read]
        is_assigned = any(change.key in uses.assigned for uses in self.uses)
        is_local = all(change.key in uses.assigned - uses.read_first for uses in readers)
        return change.how == "assigned" and is_assigned and is_local

    def marks_hooks(self, change: Change) -> bool:
        """Whether this is a flag that may say that hooks have been put on modules.

        Those hooks are neither saved nor taken off again, so the flag must not be either.
        """
        if change.new is not True or change.old is True:
            return False
        is_set = any(change.key in uses.assigned for uses in self.uses)
        if is_set and not any(change.key in uses.tested for uses in self.uses):
            return False
        hooked = (p for p in self._holders if _hooks_of(p) > self._hook_counts.get(p, 0))
        is_of_module = is_a(change.owner.value, nn.Module)
        return any(not is_of_module or change.owner in place.lineage() for place in hooked)

    def renew(self, changes: list[Change], *, copies: bool | Container[str] = True) -> None:
        """Note the values as they are now, given what has changed. Logs are no longer watched."""
        self.written.update(change.path for change in changes)
        self._knows_writes = True
        self._skip += [change.new for change in changes if self.is_log(change)]
        if any(map(_brings_objects, changes)):
            self._start(copies)
            return
        for place in self._stale:
            assert place.holder is not None
            place.items = place.holder.read()
        self._stale.clear()
        changed = {change.place for change in changes}
        for place in list(self._notes):
            # Sums are slow to make, and a write that torch did not count shows in them later.
            is_copied = self._notes[place].old is not MISSING or _is_copied(place, copies)
            if place in changed or (type(self._notes[place]) is TensorNote and is_copied):
                del self._notes[place]
                if note := self._note(place, copies):
                    self._notes[place] = note

    def undo(self, changes: Iterable[Change] | None = None) -> list[str]:
        """Put back these changes, or all. Returns the paths of those that had no copy."""
        chosen = self.changes() if changes is None else changes
        return [change.path for change in chosen if not (self.marks_hooks(change) or change.undo())]

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    @contextmanager
    def as_noted(self) -> Iterator[None]:
        """A context in which the objects hold the noted values, to repeat what followed the notes.

        They get copies of the tensors, since a graph may still need the tensors themselves.
        """
        stand_ins: dict[int, Tensor] = {}
        with ExitStack() as stack:
            for place, note in self._notes.items():
                value = place.value
                if note.old is MISSING or getattr(value, "requires_grad", False):
                    continue
                if not (is_a(value, Tensor) and place.parent and place.parent.holder):
                    present = self._note(place, copies=True) or note
                    stack.callback(write_contents, value, present.old)
                    write_contents(value, note.old)
                elif value.nbytes <= SMALL or note.how_changed(thorough=value.is_cpu):
                    stand_ins[id(value)] = note.old.to(value.device, copy=True)
            for place in self._holders:
                assert place.holder is not None
                stack.callback(place.holder.write, place.holder.read())
                place.holder.write({k: stand_ins.get(id(v), v) for k, v in place.items.items()})
            yield


def _hooks_of(place: Place) -> int:
    if not is_a(place.value, nn.Module):
        return 0
    own = vars(place.value)  # torch has no public way to list a module's hooks.
    return len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]) + len(own["_backward_hooks"])


def _is_copied(place: Place, copies: bool | Container[str]) -> bool:
    return copies if isinstance(copies, bool) else place.path in copies


def _brings_objects(change: Change) -> bool:
    if change.how == "assigned":
        return not {type(change.old), type(change.new)} <= ATOMS | {type(MISSING)}
    return is_a(change.new, (dict, *SEQUENCES))


def _reorder(place: Place) -> None:
    """A key that is put back lands at the end of its dict, which may be a queue."""
    assert place.holder is not None
    now = place.holder.read()
    for key in place.items:
        if key in now:
            place.holder.set(key, MISSING)
            place.holder.set(key, now[key])
