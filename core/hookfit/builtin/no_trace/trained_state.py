"""Keeping the model, the loss and `forward` as training left them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookfit.toolkit import Change, Journal, Place, as_tensor, count_edits, is_a

_LARGEST_COMPARED = 2**18  # In bytes.


class TrainedState:
    """Learns which values training changes, and undoes what anything else does to those.

    Args:
        roots: The trained parts, by name.
        ways: The path of each value that training changes, with `Change.how`. It is added to.
        say: Prints a line.
    """

    def __init__(
        self,
        roots: dict[str, object],
        skip: list[object],
        ways: set[tuple[str, str]],
        say: Callable[[str], None],
    ) -> None:
        self._roots, self._skip, self._ways, self._say = roots, skip, ways, say
        self._trained = {path for path, _ in ways}
        self._journal = Journal(roots, copies=False, skip=skip)
        self._resets: dict[str, Any] = {}  # To set a value to this again is to reset it.
        self._left_by_validation: dict[str, bool] = {}  # With whether it is worth a line.
        self._set_by_hooks: set[str] = set()
        self._after_pause: list[Change] = []
        self._said: set[str] = set()
        self._has_seen_step = False

    def see_first_step(self, parameters: dict[str, Tensor]) -> None:
        """Call this before the first update. `parameters` are those that its passes wrote to."""
        changes = self._journal.changes(thorough=False, everywhere=True)
        self._learn(changes)
        self._has_seen_step = True
        self._journal = Journal(self._roots | parameters, copies=False, skip=self._skip)
        self._journal.learn(changes)

    def _learn(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self._ways.add((change.path, change.how))
            self._trained.add(change.path)
            self._note_reset(change.path, change.old)

    def _training_pauses(self, copies: bool | Collection[str], thorough: bool) -> None:
        """Training has made what has changed since the last pause, unless a hook has reset it."""
        changes = self._journal.changes(thorough=thorough)
        for change in changes:  # The first change to what validation has left is a hook's reset.
            if self._left_by_validation.pop(change.path, None) is not None:
                self._note_reset(change.path, change.new)
        unknown = [change for change in changes if (change.path, change.how) not in self._ways]
        self._learn([change for change in unknown if not self._is_reset(change)])
        self._journal.renew(changes, copies=copies, thorough=thorough)

    def start_step(self) -> None:
        self._training_pauses(copies=True, thorough=False)

    def undo_step(self) -> None:
        self._undo(self._changes(), "A try that ran out of memory")

    @contextmanager
    def kept_from_hooks(self, weights: Sequence[Tensor], on_purpose: set[str]) -> Iterator[None]:
        """Undo a hook's forward passes, but not what it loads, resets or sets on purpose.

        Args:
            on_purpose: The names that the hooks' own code assigns.
        """
        self._training_pauses(copies=self._trained, thorough=False)
        edits = list(map(count_edits, weights)) if self._ways else []
        try:
            yield
        finally:
            changes = self._journal.changes(thorough=False)
            owners = set()
            for owner, group in _by_owner(changes).items():
                as_in_training = all(
                    (change.path, change.how) in self._ways and change.key not in on_purpose
                    for change in group
                )
                if as_in_training and not all(map(self._is_reset, group)):
                    owners.add(owner)
                else:
                    self._set_by_hooks.update(change.path for change in group)
            self._journal.undo([change for change in changes if change.how == "drawn"])
            if owners and list(map(count_edits, weights)) == edits:
                self._undo([c for c in self._changes() if c.owner in owners], "A record hook")
            self._journal.renew(changes, copies=False)

    @contextmanager
    def kept_from_validation(self, before_training: bool) -> Iterator[Callable[[], None]]:
        """Undo what validation's batches do to buffers. Call the given function after the last.

        Buffers that only validation writes to, such as a count of hits, keep their values until the
        context ends, so that record hooks can read them. Other values do until `end_pause`.

        Args:
            before_training: Then any value may be one that training changes, so all are put back.
        """
        self._training_pauses(copies=True, thorough=True)
        left = [path for path, is_count in self._left_by_validation.items() if is_count]
        if unsaid := [path for path in left if path not in self._said]:
            self._said.update(unsaid)
            self._say(
                f"Validation changes {unsaid[0]}. Training does not, so it is not put back. If "
                "training reads it, validation changes the weights."
            )
        after_record: list[Change] = []

        def end_batches() -> None:
            changes = self._journal.changes()
            at_once = self._sort(self._without_logs(changes), after_record, before_training)
            self._undo(at_once, "Validation")
            self._journal.renew(changes, copies=False)
            self._set_by_hooks.clear()

        try:
            yield end_batches
        finally:
            self._undo_unless_set(after_record)

    def end_pause(self) -> None:
        """Every hook around the validation has had its look at what the batches left."""
        changes, self._after_pause = self._after_pause, []
        self._undo_unless_set(changes)

    def _undo_unless_set(self, changes: list[Change]) -> None:
        if changes:
            since = self._journal.changes()
            self._set_by_hooks.update(change.path for change in since)
            self._undo([c for c in changes if c.path not in self._set_by_hooks], "Validation")
            self._journal.renew([*since, *self._journal.changes()], copies=False)

    def _sort(
        self, changes: list[Change], after_record: list[Change], before_training: bool
    ) -> list[Change]:
        """The changes of validation to undo at once. Others are undone later, or stay."""
        if not changes:  # Then no bytecode need be read.
            return []
        now = [change for change in changes if change.how == "drawn"]
        is_output = self._journal.code.is_output
        resized = [
            change
            for change in changes
            if _is_resized(change)
            if change.is_buffer or (change.path in self._trained and not is_output(change.key))
        ]
        around_resized = {place for change in resized for place in change.owner.lineage()}
        for owner, group in _by_owner(changes).items():
            buffers = [change for change in group if change.is_buffer or _is_weight(change)]
            # Other values often describe a buffer or a table, as its length does.
            if any(change.path in self._trained or change in resized for change in buffers):
                now += group
                continue
            has_table = any(change in resized for change in group)
            for change in group:
                if owner in around_resized and type(change.new) is int and not has_table:
                    now.append(change)
                elif buffers:
                    after_record.append(change)
                elif change.how == "assigned" and is_output(change.key) and not has_table:
                    continue  # Training sets it anew before it looks at it.
                elif has_table or before_training or change.path in self._trained:
                    self._after_pause.append(change)
                else:
                    self._left_by_validation[change.path] = _is_count(change)
        return now

    def _changes(self) -> list[Change]:
        return self._without_logs(self._journal.changes(everywhere=not self._has_seen_step))

    def _without_logs(self, changes: list[Change]) -> list[Change]:
        return [change for change in changes if not self._journal.is_log(change)]

    def _undo(self, changes: list[Change], cause: str) -> None:
        for path in set(self._journal.undo(changes)) - self._said:
            self._said.add(path)
            self._say(f"{cause} has changed {path}, which is too large to be put back.")

    def _note_reset(self, path: str, value: object) -> None:
        tensor = as_tensor(value)
        if path not in self._resets and (tensor is None or tensor.nbytes <= _LARGEST_COMPARED):
            self._resets[path] = value if tensor is None else tensor.clone()

    def _is_reset(self, change: Change) -> bool:
        """Whether the value is now empty or zero, or as it was at first."""
        now, first = change.new, self._resets.get(change.path)
        if (tensor := as_tensor(now)) is not None:
            then = as_tensor(first)
            return not tensor.any() or (then is not None and torch.equal(then.to(tensor), tensor))
        if type(now) in (bool, int, float, str, list, dict, set, tuple):
            return not now or (
                type(now) in (int, float) and type(first) is type(now) and now == first
            )
        return now is None or now is Change.MISSING


def _by_owner(changes: Iterable[Change]) -> dict[Place, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        if change.how != "drawn":
            groups[change.owner].append(change)
    return groups


def _is_weight(change: Change) -> bool:
    return is_a(change.new, nn.Parameter)


def _is_count(change: Change) -> bool:
    """Whether a number or a tensor has moved on. One that is set for the first time is a cache."""
    if change.owner.origin != "program":
        return False  # Such as a metric.
    old = change.old
    if old is Change.MISSING and type(change.key) is str:
        old = getattr(type(change.owner.value), change.key, None)
    return change.how != "assigned" or is_a(old, (int, float, Tensor))


def _is_resized(change: Change) -> bool:
    old, new = as_tensor(change.old), as_tensor(change.new)
    return old is not None and new is not None and old.shape != new.shape
