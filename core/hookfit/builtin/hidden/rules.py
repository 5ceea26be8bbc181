"""What becomes of each change at a save. `docs/promises.md` has these rules as a table."""

import signal
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import Output, State
from hookfit.builtin.hidden.storable import KEEP, Unstorable, size_of, stored_key, to_stored
from hookfit.toolkit import Change, Journal, is_a, leaves, uses_of

_MOST_BYTES = 2**24  # To save of a value in the data, of a kept activation or of a module's log.
_LONGEST_LOG = 256  # A module's list that only grows is saved up to this length, as it may be read.


class Rules:
    """Sorts one journal's changes into those to save, to leave alone and to name.

    Attributes:
        first_step: What the first step assigned and the second did not, by path.
        every_step: The paths that both assigned.
    """

    def __init__(self, journal: Journal, stop_reads: set[str]) -> None:
        self._journal, self._stop_reads = journal, stop_reads
        self._built: dict[str, Journal] = {}  # Of the objects that were built on first use.
        self.first_step: dict[str, object] = {}
        self.every_step: set[str] = set()
        self._has_seen_two = False

    def see_step(self, is_first: bool) -> None:
        """Call this after the forward passes of the first step, and of the second."""
        changes = self._journal.changes(thorough=False)
        assigned = {change.path: change.new for change in changes if change.how == "assigned"}
        if is_first:
            self.first_step = assigned
            return
        self._has_seen_two = True
        for path, value in list(self.first_step.items()):
            if assigned.get(path) is not value:
                self.every_step.add(path)
                del self.first_step[path]
        for change in changes:
            if change.path in self.first_step and not is_a(change.new, (Tensor, int, float, str)):
                self._watch(change)

    def sort(self, changes: list[Change], in_epoch: bool) -> tuple[dict[Change, Any], list[str]]:
        """The changes to save, each with its stored value, and the paths that are lost."""
        stored: dict[Change, Any] = {}
        others = []
        for change in changes:
            if not self._is_left_alone(change):
                try:
                    stored[change] = self._stored(change)
                except Unstorable:
                    others.append(change)
        credentials = [change for change in stored if _holds_credential(change, stored[change])]
        lost = []
        for change in (*others, *credentials):
            # A credential's guard, such as the time at which it expires, is the new process's too.
            guards_itself = change not in credentials and self._is_checked(change)
            guards = [] if guards_itself else self._guards(change, stored)
            for guard in guards:
                del stored[guard]
            if change in credentials:
                continue
            # The next `on_epoch_start` builds again what it has built for a stage of training.
            if guards and not in_epoch and "on_epoch_start" in self._assigners(change):
                continue
            lost += [guard.path for guard in guards if self._keeps_changing(guard)]
            if self._is_lost(change):
                lost.append(change.path)
        return stored, lost

    def _is_left_alone(self, change: Change) -> bool:
        value = change.new
        if is_a(value, (State, Output)) or _is_snapshot(value) or self._is_request_to_stop(change):
            return True
        if self._journal.is_log(change):
            return not (change.place.in_module and len(value) <= _LONGEST_LOG)
        if value is True:  # A library that adds a flag from code that is out of sight has set up.
            is_unknown = change.old is Change.MISSING and not self._is_mentioned(change)
            return is_unknown or self._journal.marks_hooks(change)
        return is_a(value, Tensor) and _is_computed_anew(change)

    def _stored(self, change: Change) -> Any:
        value = change.new
        name = str(stored_key(change.key) if change.how == "assigned" else change.key)
        if change.place.in_data and self._fills_cache(change):
            raise Unstorable
        if value is Change.MISSING:  # It was deleted. An object may have been part of some set-up.
            return to_stored(change.old, name)
        if change.how != "assigned" and type(value) in (list, nn.Parameter):
            value = _without_objects(change) if type(value) is list else value.detach()
        stored = to_stored(value, name)
        if (change.place.in_data or change.only_grew) and size_of(stored) > _MOST_BYTES:
            raise Unstorable
        return stored

    def _fills_cache(self, change: Change) -> bool:
        """Whether data has put samples in a container, or has loaded them on first use."""
        if change.how != "assigned":
            old = change.old if type(change.old) is list else []
            return any(item is None for item in old)
        in_container = change.owner is not change.place
        is_number = type(change.new) in (int, float, bool)
        return _was_unset(change) and not is_number and (in_container or self._is_checked(change))

    def _is_request_to_stop(self, change: Change) -> bool:
        """Whether a signal handler sets it, or it is a flag or text that a stop depends on."""
        if change.how != "assigned" or type(change.new) not in (bool, int, str):
            return False
        handlers = map(signal.getsignal, signal.valid_signals())
        if any(change.key in uses.assigned for uses in uses_of(handlers)):
            return True
        return type(change.new) is not int and change.key in self._stop_reads

    def _guards(self, built: Change, saved: Collection[Change]) -> list[Change]:
        """The values that say whether `built` is there, as `self.ready` may.

        Restoring one without that object would keep the resumed run from building it again.
        """
        in_data = built.place.in_data
        if built.path in self.every_step or (built.only_grew and not in_data):
            return []
        conditions, of_callers = set(), set()
        for uses in self._journal.uses:
            if built.key in uses.assigned:
                conditions |= uses.conditions[built.key] & uses.assigned
            else:
                of_callers |= uses.tested
        guards = []
        for change in saved:
            is_guard = change.key in conditions
            if change.owner is built.owner:
                is_guard |= change.key in of_callers
                is_guard |= change.new is True and not self._is_mentioned(change)
                is_guard |= in_data and bool(self._assigners(change))
            if is_guard and change is not built:
                guards.append(change)
        return guards

    def _keeps_changing(self, guard: Change) -> bool:
        is_set_once = self._has_seen_two and self.first_step.get(guard.path) is guard.new
        return not (is_set_once or type(guard.new) is bool or guard.place.in_data)

    def _is_lost(self, change: Change) -> bool:
        """Whether a change that cannot be saved may matter to a resumed run."""
        if change.place.in_data:  # Anything else there is a cache, and the batches are compared.
            return callable(change.old) and change.how == "assigned"
        if change.how != "assigned":
            return not self._journal.is_log(change)
        if change.path in self.every_step:  # An output, unless the next step reads it.
            return any(change.key in uses.read_first for uses in self._journal.uses)
        if type(change.key) is str and change.key.startswith("_") and not self._assigners(change):
            return False  # torch's own book-keeping.
        if change.path in self.first_step and self.first_step[change.path] is not change.new:
            return True
        if not _was_unset(change) and change.path not in self.first_step:
            return True
        journal = self._watch(change)
        changes = [inner for inner in journal.changes() if not journal.is_log(inner)]
        return bool(journal.walk.generators()) or any(not _was_unset(inner) for inner in changes)

    def _watch(self, built: Change) -> Journal:
        """An object that is built on first use is built again. What changes in it is lost."""
        if built.path not in self._built:
            known = [place.value for place in self._journal.walk.places]
            # As an item, since a walk looks deeper into a root.
            self._built[built.path] = Journal({"": [built.new]}, copies=False, skip=known)
        return self._built[built.path]

    def _is_checked(self, change: Change) -> bool:
        """Whether code assigns it only after a look at it, as in `if self.file is None`."""
        return any(change.key in uses.conditions.get(change.key, ()) for uses in self._journal.uses)

    def _is_mentioned(self, change: Change) -> bool:
        return any(change.key in uses.read | uses.assigned for uses in self._journal.uses)

    def _assigners(self, change: Change) -> set[str]:
        return {uses.function for uses in self._journal.uses if change.key in uses.assigned}


def _holds_credential(change: Change, stored: Any) -> bool:
    return change.how == "assigned" and any(leaf is KEEP for leaf in leaves(stored))


def _was_unset(change: Change) -> bool:
    """Whether it held what a cache or a flag holds before its first use."""
    old = change.old
    is_empty = type(old) in (list, dict, tuple) and not old
    return change.how == "assigned" and (old is None or old is Change.MISSING or is_empty)


def _without_objects(change: Change) -> list[Any]:
    """A list's items, with `KEEP` for each that is still the same object. Those have own changes."""
    old = dict(enumerate(change.old)) if type(change.old) is list else {}
    plain = (bool, int, float, str, type(None))
    return [
        KEEP if type(item) not in plain and item is old.get(index) else item
        for index, item in enumerate(change.new)
    ]


def _is_snapshot(value: object) -> bool:
    return type(value) is dict and {"version", "progress", "processes"} <= value.keys()


def _is_computed_anew(change: Change) -> bool:
    """Whether this is a large activation, or the weight that pruning computes before each call."""
    if is_a(module := change.owner.value, nn.Module):
        sources = {f"{change.key}_{ending}" for ending in ("orig", "v", "raw")}
        if not sources.isdisjoint(dict(module.named_parameters(recurse=False))):
            return True
    tensor = change.new
    is_activation = tensor.grad_fn is not None and tensor.layout == torch.strided
    return is_activation and tensor.nbytes > _MOST_BYTES
