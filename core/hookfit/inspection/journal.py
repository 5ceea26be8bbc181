"""The one journal: it notes a program's values, says which have changed, and puts them back."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hookfit.inspection.change import Change
from hookfit.inspection.code import Code
from hookfit.inspection.contents import (
    SMALL,
    GeneratorNote,
    Note,
    SequenceNote,
    TensorNote,
    is_array,
    same_items,
    same_value,
    write_contents,
)
from hookfit.inspection.holders import MISSING
from hookfit.inspection.walk import (
    ATOMS,
    SEQUENCES,
    Place,
    Sample,
    Walk,
    builtin_class,
    read_collection,
)
from hookfit.values.attributes import is_a

_FEW = 16  # A longer collection may gain items without causing a new walk.
_LONG = 256  # A longer collection that has never changed is taken for a constant table.


class Journal:
    """Notes every value that some objects hold, as a `Walk` finds them.

    Used as a context, it puts back at the end whatever has changed.

    Args:
        roots: The objects, by the names that begin their paths.
        copies: With False, tensors of over 256 kB are not copied, so their changes are seen and
            cannot be undone. It may also be the paths of those to copy.
        options: Those of `Walk`.

    Of the tensors and arrays of over 16 MB, it copies those that have changed before a `renew`, and
    any whose copy is free. At first, it copies all float buffers.

    Example:
        with Journal({"model": model}), torch.no_grad():
            scores = model(x)  # BatchNorm's statistics and any recurrent state stay as they were.
    """

    def __init__(
        self, roots: Mapping[str, object], *, copies: bool | Container[str] = True, **options: Any
    ) -> None:
        self._written: set[str] = set()
        self._renewals = 0
        self._hot: set[str] = set()  # The paths of the places in which something has changed.
        self._skip = list(options.pop("skip", ()))
        self._walk_again = partial(Walk, roots, skip=self._skip, **options)
        self._start(copies)

    def _start(self, copies: bool | Container[str]) -> None:
        self._notes: dict[Place, Note] = {}  # First, so that there are never two copies.
        self.walk = self._walk_again()
        self._code: Code | None = None
        self._lacks_items = False
        self._tables = _tables_of(self.walk)
        self._cold = set[Place]().union(*self._tables.values())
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
            is_written = place.path in self._written or (is_float and not self._renewals)
            return TensorNote(place, _is_copied(place, copies), is_written)
        can_change = place.items is not None and not is_a(value, (tuple, frozenset))
        return SequenceNote(place) if can_change else None

    def changes(self, *, thorough: bool = True, everywhere: bool | None = None) -> list[Change]:
        """What differs from the notes.

        Args:
            thorough: With False, the host does not wait for a device and reads no large tensor. A
                write to one of those is then seen only if torch has counted it.
            everywhere: With False, a long collection that has not changed before a `renew` is taken
                for a table, and only its length is read. By default it is as `thorough`.
        """
        reads_tables = thorough if everywhere is None else everywhere
        left_out = () if reads_tables else self._in_tables()
        found: dict[object, Change] = {}
        for place in self._holders:
            assert place.holder is not None
            if place in left_out:
                continue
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
            if place not in left_out and (how := note.how_changed(thorough)):
                found[place] = Change(place, how, place.key, note.old, place.value)
        return list(found.values())

    def _in_tables(self) -> set[Place]:
        """The long collections that have never been seen to change, and all that is in them."""
        if self._renewals < 2:  # Only the second `renew` has seen what a step changes.
            return set()
        hot = [table for table in self._tables if table.path in self._hot or _has_grown(table)]
        if hot:
            for table in hot:
                del self._tables[table]
            self._cold = set().union(*self._tables.values())
        return self._cold

    @property
    def code(self) -> Code:
        """What the functions of these objects do with names."""
        if self._code is None:
            self._code = self.walk.code()
        return self._code

    def is_log(self, change: Change) -> bool:
        """Whether this adds to a collection that training does not read."""
        if change.how == "assigned":
            is_item = change.old is MISSING and is_a(change.place.value, dict)
            if not is_item or change.key in self.code.mentioned:
                return False
        elif not change.only_grew:
            return False
        lineage = change.place.lineage()
        containers = lineage[: lineage.index(change.owner)]
        return all(self.code.read_in_training.isdisjoint(place.names) for place in containers)

    def marks_hooks(self, change: Change) -> bool:
        """Whether this is a flag that may say that hooks have been put on modules or weights.

        Those hooks are neither saved nor taken off again, so the flag must not be either.
        """
        if change.new is not True or change.old is True:
            return False
        if change.key in self.code.assigned - self.code.tested:
            return False
        is_of_module = is_a(change.owner.value, nn.Module)
        return any(not is_of_module or change.owner in place.lineage() for place in self.hooked())

    def hooked(self) -> list[Place]:
        """The modules that have gained a hook, or whose weights have."""
        return [p for p in self._holders if _hooks_of(p) > self._hook_counts.get(p, 0)]

    def learn(self, changes: list[Change]) -> None:
        """Expect more such changes, and few others. `renew` calls this."""
        self._written.update(change.path for change in changes)
        self._hot.update(place.path for change in changes for place in change.place.lineage())
        self._renewals += 1

    def renew(
        self, changes: list[Change], *, copies: bool | Container[str] = True, thorough: bool = False
    ) -> None:
        """Note the values as they are now, given what has changed. Logs are no longer watched.

        Args:
            thorough: Whether to look into the items that long collections have gained.
        """
        self.learn(changes)
        logs = [change.place for change in changes if self.is_log(change)]
        self._skip += [log.value for log in logs if not is_a(log.value, dict) or _is_long(log)]
        # To look into each new item of a growing collection would make every step slower.
        with_objects = [change for change in changes if _brings_objects(change)]
        replacing = [change for change in with_objects if not _is_long(change.place, _FEW)]
        self._lacks_items |= len(replacing) < len(with_objects)
        if (thorough and self._lacks_items) or not all(map(self._follow_tensor, replacing)):
            self._start(copies)
            return
        for place in self._stale:
            assert place.holder is not None
            place.items = place.holder.read()
        self._stale.clear()
        changed = {change.place for change in changes}
        changed.update(filter(None, (self.walk.by_path[change.path] for change in replacing)))
        for place in self._notes.keys() - (self._in_tables() - changed):
            # Sums are slow to make, and a write that torch did not count shows in them later.
            is_copied = self._notes[place].old is not MISSING or _is_copied(place, copies)
            if place in changed or (type(self._notes[place]) is TensorNote and is_copied):
                del self._notes[place]
                if place.items is not None:
                    place.items = read_collection(place)
                if note := self._note(place, copies):
                    self._notes[place] = note

    def _follow_tensor(self, change: Change) -> bool:
        """If one tensor has taken another's place, watch the new one. That saves a new walk."""
        place = self.walk.by_path.get(change.path)
        if place is None or place not in self._notes or place.parent is not change.place:
            return False
        if type(change.old) is not Tensor or type(change.new) is not Tensor or len(place.names) > 1:
            return False
        place.value = change.new
        return True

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
        tables = self._in_tables()
        with ExitStack() as stack:
            for place, note in self._notes.items():
                value = place.value
                if place in tables or note.old is MISSING or getattr(value, "requires_grad", False):
                    continue
                if not (is_a(value, Tensor) and place.parent and place.parent.holder):
                    present = self._note(place, copies=True) or note
                    stack.callback(write_contents, value, present.old)
                    write_contents(value, note.old)
                elif value.nbytes <= SMALL or note.how_changed(thorough=value.is_cpu):
                    stand_ins[id(value)] = note.old.to(value.device, copy=True)
            for place in (place for place in self._holders if place not in tables):
                assert place.holder is not None
                stack.callback(place.holder.write, place.holder.read())
                place.holder.write({k: stand_ins.get(id(v), v) for k, v in place.items.items()})
            yield


def _is_long(place: Place, most: int = _LONG) -> bool:
    is_collection = is_a(place.value, (dict, *SEQUENCES))
    return is_collection and (type(place.items) is Sample or len(place.items) > most)


def _tables_of(walk: Walk) -> dict[Place, list[Place]]:
    """Each outermost long collection, with itself and the places in it."""
    tables: dict[Place, list[Place]] = {}
    table_of: dict[Place | None, Place] = {}
    for place in walk.places:
        if table := table_of.get(place.parent) or (place if _is_long(place) else None):
            table_of[place] = table
            tables.setdefault(table, []).append(place)
    return tables


def _has_grown(table: Place) -> bool:
    noted = table.items.length if type(table.items) is Sample else len(table.items)
    return bool(builtin_class(table.value).__len__(table.value) != noted)


def _hooks_of(place: Place) -> int:
    if not is_a(place.value, nn.Module):
        return 0
    own = vars(place.value)  # torch has no public way to list hooks.
    count = (
        len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]) + len(own["_backward_hooks"])
    )
    for weight in own["_parameters"].values():
        count += len(getattr(weight, "_backward_hooks", None) or ())
    return count


def _is_copied(place: Place, copies: bool | Container[str]) -> bool:
    return copies if isinstance(copies, bool) else place.path in copies


def _brings_objects(change: Change) -> bool:
    if change.how == "assigned":
        return not {type(change.old), type(change.new)} <= ATOMS | {type(MISSING)}
    return is_a(change.new, (dict, *SEQUENCES))
