"""What becomes of each change at a save. `docs/promises.md` has these rules as a table."""

import signal
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import Output, State
from hookfit.builtin.hidden.first_steps import FirstSteps
from hookfit.builtin.hidden.storable import KEEP, Unstorable, size_of, stored_key, to_stored
from hookfit.toolkit import Change, Journal, is_a, leaves, uses_of

_MOST_BYTES = 2**24  # To save of a value in the data, of a kept activation or of a module's log.
_LONGEST_LOG = 256  # A module's list that only grows is saved up to this length, as it may be read.


class Rules:
    """Sorts one journal's changes into those to save, to leave alone and to name.

    Attributes:
        set_up: The paths of the objects that the last `sort` expects a resumed run to build again.
    """

    def __init__(self, journal: Journal, stop_reads: set[str]) -> None:
        self._journal, self._stop_reads = journal, stop_reads
        self.first_steps = FirstSteps(journal)
        self.set_up: list[str] = []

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
        lost, self.set_up = [], []
        for change in (*others, *credentials):
            # A credential's guard, such as the time at which it expires, is the new process's too.
            guards_itself = change not in credentials and self._is_checked(change)
            guards = [] if guards_itself else self._guards(change, stored)
            for guard in guards:
                del stored[guard]
            if change in credentials or not self._matters(change):
                continue
            if not self._is_built_again(change, guards, in_epoch) or self._has_state(change):
                lost.append(change.path)
            elif not self._is_of_epoch(change):
                lost += [guard.path for guard in guards if self._keeps_changing(guard)]
                self.set_up.append(change.path)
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
        in_container = change.owner is not change.place and not self._is_mentioned(change)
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
        if built.path in self.first_steps.every_step or (built.only_grew and not in_data):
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
        return not (self.first_steps.is_set_once(guard) or type(guard.new) is bool)

    def _matters(self, change: Change) -> bool:
        """Whether a resumed run may miss this change, which cannot be saved."""
        if change.place.in_data:  # Anything but a transform is a cache. The batches are compared.
            return callable(change.old) and change.how == "assigned"
        if change.how != "assigned":
            return not self._journal.is_log(change)
        layers = [value for value in (change.old, change.new) if is_a(value, nn.Module)]
        if change.place.in_module and any(list(layer.parameters()) for layer in layers):
            return False  # The weights load only into a model that has been built like this one.
        if str(change.key).startswith("_") and not self._is_mentioned(change):
            return False  # torch's own book-keeping.
        is_item = change.owner is not change.place
        if is_item and change.old is Change.MISSING and not self._is_mentioned(change):
            return False  # A new entry in a cache or a log.
        readers = [uses for uses in self._journal.uses if change.key in uses.read]
        is_conditional = any(uses.conditions.get(change.key) for uses in readers)
        is_renewed = change.path in self.first_steps.every_step or not is_conditional
        return not (self._journal.is_output(change) and is_renewed)

    def _is_built_again(self, change: Change, guards: list[Change], in_epoch: bool) -> bool:
        if change.how != "assigned" or change.path in self.first_steps.every_step:
            return False
        if self._is_of_epoch(change):  # An epoch that is resumed does not start again.
            readers = {uses.function for uses in self._journal.uses if change.key in uses.read}
            is_missed = in_epoch and readers != {"on_epoch_start"}
            return not is_missed and bool(guards or self._is_checked(change))
        if change.path in self.first_steps.once and self.first_steps.has_seen_two:
            return self.first_steps.is_set_once(change)
        return _was_unset(change) and bool(guards or self._is_checked(change))

    def _is_of_epoch(self, change: Change) -> bool:
        return change.path in self.first_steps.before or "on_epoch_start" in self._assigners(change)

    def _has_state(self, built: Change) -> bool:
        """Whether an object would be built again as it was at first, and not as it is now."""
        journal = self.first_steps.inside(built)
        changes = [inner for inner in journal.changes() if not journal.is_log(inner)]
        return bool(journal.walk.generators()) or not all(map(_was_unset, changes))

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
    """A list's items, with `KEEP` for each object that is still there. It has its own changes."""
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
