"""Saving what has changed in some objects since a run began, and setting it again."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypedDict

from torch import Tensor, nn

from hookfit.builtin.hidden.rules import Rules, name_of
from hookfit.builtin.hidden.storable import Storer, Unstorable, from_stored, write_into
from hookfit.toolkit import Change, Generators, Journal, Place, is_a, is_stateful, warn_inexact

ADVICE = "Give its owner state_dict and load_state_dict, or a module get_extra_state."


class SavedValues(TypedDict):
    """Each dict is by the path of an object."""

    assigned: dict[str, dict[Any, Any]]  # Its attributes, variables or items, by name.
    deleted: dict[str, list[Any]]
    written: dict[str, Any]  # The contents of a tensor, array, list, set or deque.
    states: dict[str, Any]  # Its `state_dict`.
    buffers: list[str]  # The paths of the assigned values that the run has registered as buffers.


def nothing_saved() -> SavedValues:
    return SavedValues(assigned={}, deleted={}, written={}, states={}, buffers=[])


def merged(first: SavedValues, then: SavedValues) -> SavedValues:
    """The values that loading both would set."""
    assigned = {
        path: first["assigned"].get(path, {}) | then["assigned"].get(path, {})
        for path in first["assigned"] | then["assigned"]
    }
    written, deleted = first["written"] | then["written"], first["deleted"] | then["deleted"]
    return {**then, "assigned": assigned, "written": written, "deleted": deleted}


def name_lost(paths: list[str]) -> None:
    """Call this from a `state_dict`."""
    if paths:
        more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
        warn_inexact(
            f"the run changed {', '.join(paths[:4])}{more}, which a snapshot cannot hold. Keep "
            f"such state as numbers or tensors. {ADVICE}"
        )


class Keeper:
    """Only what has changed is saved, so the caller may build a resumed model with other settings.

    Args:
        stop_reads: The names that the `get_stop_reason` hooks read.
        options: Those of `Journal`.
    """

    def __init__(self, roots: Mapping[str, object], stop_reads: set[str], **options: Any) -> None:
        self.journal = Journal(roots, copies=False, **options)
        self.rules = Rules(self.journal, stop_reads)
        # What was loaded or saved once is saved again, even if it is now as this run began.
        self._known: set[tuple[Place, bool, Any]] = set()  # With whether it was assigned, and key.

    def save(self, in_epoch: bool, leave_out: Container[int] = ()) -> tuple[SavedValues, list[str]]:
        """The values, and the paths of those that changed and cannot be saved.

        Args:
            leave_out: The ids of tensors and lists whose contents another keeper saves.
        """
        saved, loose, stateful = nothing_saved(), [], {}
        for change in self._changes():
            if id(change.place.value) in leave_out:
                continue
            if outer := self._saved_as_a_whole(change):
                stateful[outer.path] = outer
            elif not _is_generator_state(change) and not self._is_in_state_of_data(change):
                loose.append(change)
        stored, lost = self.rules.sort(loose, in_epoch)
        for change, value in stored.items():
            self._known.add((change.place, change.how == "assigned", change.key))
            _add(saved, change, change.new, value)
        for path, place in stateful.items():
            try:
                saved["states"][path] = Storer().stored(place.value.state_dict())
            except Unstorable:
                lost.append(path)
        return saved, lost

    def first_values(self, saved: SavedValues) -> SavedValues:
        """What the places in `saved` held as the run began, where that is known."""
        first, storer = nothing_saved(), Storer()
        is_empty = not (saved["assigned"] or saved["written"])
        for change in () if is_empty else self.journal.changes():
            path, old = change.place.path, change.old
            if change.how == "assigned":
                is_saved = change.key in saved["assigned"].get(path, ())
            else:
                is_saved = path in saved["written"] and old is not Change.MISSING
            try:
                if is_saved:
                    stored = (
                        None
                        if old is Change.MISSING
                        else storer.stored(old, name_of(change, storer))
                    )
                    _add(first, change, old, stored)
            except Unstorable:
                continue
        return first

    def load(self, saved: SavedValues, is_wanted: Callable[[str], bool] = bool) -> list[str]:
        """Set the values. Returns the paths that this run's objects do not have."""
        missing = []

        def found(entries: Mapping[str, Any]) -> Iterable[tuple[Place, Any]]:
            for path in filter(is_wanted, entries):
                if place := self.journal.walk.by_path.get(path):
                    yield place, entries[path]
                elif path not in self.journal.walk.by_path:
                    missing.append(path)

        for place, stored in found(saved["written"]):
            write_into(place.value, from_stored(stored, place.value))
            self._known.add((place, False, place.key))
        for place, stored in found(saved["states"]):
            place.value.load_state_dict(from_stored(stored, place.value.state_dict()))
            self._known.add((place, False, place.key))
        for place, keys in found(saved["deleted"]):
            self._assign(place, dict.fromkeys(keys, Change.MISSING), [])
        for place, values in found(saved["assigned"]):
            self._assign(place, values, saved["buffers"])
        return missing

    def _assign(self, place: Place, values: dict[Any, Any], buffers: list[str]) -> None:
        if place.holder is None:
            return
        live = place.holder.read()
        for key, stored in values.items():
            value = from_stored(stored, live.get(key, Change.MISSING))
            if f"{place.path}.{key}" in buffers:
                place.value.register_buffer(key, value, persistent=False)
            elif value is not live.get(key, Change.MISSING):
                place.holder.set(key, value)
            self._known.add((place, True, key))

    def _changes(self) -> list[Change]:
        changes = _one_for_each_cache(self.journal.changes())
        changed = {(change.place, change.how == "assigned", change.key) for change in changes}
        for place, is_assigned, key in self._known - changed:
            if is_assigned:
                value = place.items.get(key, Change.MISSING)
                changes.append(Change(place, "assigned", key, value, value))
            elif type(place.value) is not dict:
                changes.append(Change(place, "edited", key, place.items, place.value))
            else:  # An older snapshot held this dict whole.
                changes += [Change(place, "assigned", k, v, v) for k, v in place.items.items()]
        return changes

    def _saved_as_a_whole(self, change: Change) -> Place | None:
        """The outermost object around a change that has a `state_dict`. Data saves its own."""
        if change.place.in_module or (is_a(change.new, Tensor) and change.new.requires_grad):
            around_modules = [place for place in change.place.lineage() if place.in_module]
            if not any(is_stateful(place.value) for place in around_modules):
                return None  # An optimizer's `state_dict` lacks the weights that it holds.
        around = (place for place in change.place.lineage() if not place.in_data)
        return next(reversed([place for place in around if is_stateful(place.value)]), None)

    def _is_in_state_of_data(self, change: Change) -> bool:
        """Whether data that has a `state_dict` has changed this itself, and not a hook."""
        if not any(p.in_data and is_stateful(p.value) for p in change.place.lineage()):
            return False
        is_own = change.key in self.journal.code.assigned
        return is_own or change.how != "assigned" or str(change.key).startswith("_")


def _one_for_each_cache(changes: list[Change]) -> list[Change]:
    """Of the samples that data has put into a dict by their index, one stands for all."""
    found: dict[object, Change] = {}
    for change in changes:
        is_new = change.place.in_data and change.how == "assigned" and change.old is Change.MISSING
        is_sample = is_new and type(change.key) is int and type(change.new) not in (int, float)
        found.setdefault(change.place if is_sample else change, change)
    return list(found.values())


def _is_generator_state(change: Change) -> bool:
    """Generators are saved apart, by path, whether they were drawn from or replaced."""
    kinds = Generators.kinds()
    return change.how == "drawn" or (is_a(change.old, kinds) and is_a(change.new, kinds))


def _add(saved: SavedValues, change: Change, value: object, stored: Any) -> None:
    place = change.place
    if change.how != "assigned":
        saved["written"][place.path] = stored
    elif value is Change.MISSING:
        saved["deleted"].setdefault(place.path, []).append(change.key)
    else:
        saved["assigned"].setdefault(place.path, {})[change.key] = stored
        if change.is_buffer and change.old is Change.MISSING and is_a(place.value, nn.Module):
            saved["buffers"].append(change.path)
