"""The training data, and this process's position in it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import cast
from weakref import WeakValueDictionary

from torch.utils.data import DataLoader, IterableDataset

from hookfit.data.batching import iterate
from hookfit.data.replay import Check, Replay
from hookfit.report.progress import Progress
from hookfit.tensors import rng
from hookfit.tensors.fingerprint import fingerprint, same_batch
from hookfit.tensors.insides import data_parts
from hookfit.values.types import Batch, Batches, StateDict, Stateful, has_state

_RECENT = 8

# The data objects that runs of this process have stopped reading, by the name of the position at
# which they stopped. A resume that is given the very same object may not need to replay it.
_stopped_at: WeakValueDictionary[str, object] = WeakValueDictionary()


class Feed:
    """Hands out batches, and notes what a resume needs to come back to the same position.

    A pass is one iteration over the data. The feed notes the generators' states as each pass
    starts. It also notes checks, by which a replay can tell that it got the same batches: of the
    first window, of the latest of windows 2, 5, 14, 41 and so on, and of the last window.

    Args:
        given: The data before `transform_data`.
        data: The data after it, which is what gets iterated.
        borrowed: Whether the data was given to `train_epoch`, which may get other data next.

    Attributes:
        taken: How many batches this pass has yielded.
        latest: The latest window of this pass.
        has_custom_iter: Whether a part of the data has an `__iter__` that is not torch's.
        stateful: The object whose `state_dict` carries over from one pass to the next, if any.
        may_jump: Whether the data's own `load_state_dict` may stand in for a replay.
    """

    def __init__(self, given: Batches, data: Batches, devices: rng.Devices, borrowed: bool) -> None:
        self.given, self.data, self.devices, self._borrowed = given, data, devices, borrowed
        self.generators = rng.data_generators([given, data])
        self.passes = self.taken = 0
        self.latest: list[Batch] = []
        self._batches: Iterator[Batch] = iter(())
        self._exhausted = False
        self._starts: list[StateDict] = []
        self._sparse_checks: list[Check] = []  # Of the first window, and of 2, 5, 14 or so on.
        self._recent_checks: list[Check] = []
        self._windows = self._next_sparse = 0
        self._draws = False  # Whether fetching a batch draws from the global generators.
        self._edited = False  # Whether hooks change batches in place.
        self._check_each = False
        self._rng_before: StateDict | None = None  # Set while a window is being fetched.
        self._failed = False
        self._pass_name = ""

        iter_methods = (getattr(type(part), "__iter__", None) for part in data_parts(given))
        origins = (getattr(each, "__module__", "torch.") for each in iter_methods)
        self.has_custom_iter = not all(x.startswith(("torch.", "torchdata.")) for x in origins)
        loaders = [part for part in data_parts(data, given) if isinstance(part, DataLoader)]
        self.with_workers = [loader for loader in loaders if loader.num_workers]
        self.persistent = [loader for loader in self.with_workers if loader.persistent_workers]
        self.stateful = next((part for part in (data, given) if has_state(part)), None)
        # No loader's state_dict includes the generators of its workers.
        self.may_jump = has_state(data) and not self.with_workers
        if (loader := next((each for each in loaders if has_state(each)), None)) is not None:
            # A StatefulDataLoader draws random numbers when it loads a state, so ask its dataset.
            dataset = cast(DataLoader[Batch], loader).dataset
            self.stateful = dataset if has_state(dataset) else None
            # On a stream without state, torchdata skips ahead and then counts those batches twice.
            self.may_jump &= self.stateful is not None or not isinstance(dataset, IterableDataset)

    def set_epoch(self, epoch: int) -> None:
        for part in data_parts(self.given, self.data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch - 1)  # From 0, as `for epoch in range(epochs)` counts.

    def open(self) -> None:
        """Start a pass."""
        start = {
            "rng": rng.capture(self.devices, self.generators),
            "warm": any(loader._iterator is not None for loader in self.persistent),
            "keeper": None if self.stateful is None else deepcopy(self.stateful.state_dict()),
        }
        # Persistent workers keep their generators between passes, so a replay repeats every pass.
        self._starts = [*self._passes(), start] if self.persistent else [start]
        self.taken, self.latest, self._exhausted = 0, [], False
        self._sparse_checks, self._recent_checks = [], []
        self._windows = self._next_sparse = 0
        self.passes += 1
        self._forget_stop()
        self._batches = iterate(self.data)

    def _passes(self) -> list[StateDict]:
        progress = {"taken": self.taken, "exhausted": self._exhausted}
        return self._starts[:-1] + [start | progress for start in self._starts[-1:]]

    def _forget_stop(self) -> None:
        self._pass_name = os.urandom(8).hex()
        for place in [place for place, data in _stopped_at.items() if data is self.given]:
            del _stopped_at[place]

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or those that are left."""
        self._windows += 1
        if self._check_each or self._windows >= self._next_sparse:
            window = self._take_with_check(count)
        else:
            window = []
            for batch in self._batches:  # Cheaper than islice, for the usual count of one.
                window.append(batch)
                if len(window) == count:
                    break
        if window:
            self.taken += len(window)
            self.latest = window
        if len(window) < count:
            self._exhausted = True
            self.close()
        return window

    def _take_with_check(self, count: int) -> list[Batch]:
        checks = self._recent_checks
        latest = checks[-1] if checks and checks[-1]["to"] == self.taken and self.latest else {}
        # If hooks edit batches in place, a fingerprint taken at the save would be too late.
        if self._windows == 2 and "marks" in latest:
            self._edited |= not same_batch(self.latest[-1], latest["marks"])
        due = self._windows >= self._next_sparse
        if due:
            self._next_sparse = 3 * self._windows - 1
        is_sparse = due and self.taken > 0
        check: Check = {"from": self.taken}
        if is_sparse and self.may_jump:
            check["loader"] = deepcopy(cast(Stateful, self.data).state_dict())
        # Data that draws from the global generators shares them with dropout. To load this batch
        # again without running the model, a replay needs their states from just before it.
        if is_sparse or (self._draws and self.taken):
            check["rng"] = rng.capture(self.devices, self.generators if "loader" in check else {})
        self._rng_before = check.get("rng")
        window = list(islice(self._batches, count))
        self._rng_before = None
        if not window:
            return window
        check["to"] = self.taken + len(window)
        if "loader" in check:
            check["rng_after"] = rng.capture(self.devices, self.generators)
        if is_sparse:
            self._draws = self._draws or rng.moved_since(check["rng"], self.devices)
        # A shuffle buffer that is replayed wrongly may still yield one right batch. Check several.
        recent = _RECENT if self._draws and self.has_custom_iter else 1
        if due or self._edited or recent > 1:
            check["marks"] = fingerprint(window[-1])
        if due:
            self._sparse_checks = [*self._sparse_checks[:1], check]
        self._recent_checks = [*checks, check][-recent:]
        self._check_each = self._draws or self._edited
        return window

    def undo_failed_take(self) -> bool:
        """After an error in `take`, go back to before it. Return whether a resume can go on."""
        self._failed = True
        if self._rng_before is not None:
            rng.restore(self._rng_before, self.devices)
        return self.taken > 0

    def close(self) -> None:
        self._batches = iter(())
        with suppress(TypeError):  # A list cannot be weakly referenced, and has no position.
            _stopped_at[f"{self._pass_name}/{self.taken}"] = self.given

    def _saved_checks(self) -> list[Check]:
        checks = {check["to"]: check for check in (*self._sparse_checks, *self._recent_checks)}
        if self.latest:
            last = checks.get(self.taken, {"from": self.taken - len(self.latest), "to": self.taken})
            if "marks" not in last:
                checks[self.taken] = {**last, "marks": fingerprint(self.latest[-1]), "late": True}
        found = [checks[end] for end in sorted(checks) if "marks" in checks[end]]
        if not isinstance(self.data, (list, tuple)):
            return found
        return [  # A list keeps in-place edits to its batches, so compare the edited batches.
            {**check, "marks": fingerprint(self.data[check["to"] - 1]), "late": False}
            for check in found
            if check["to"] <= len(self.data)
        ]

    def state_dict(self, in_epoch: bool) -> StateDict:
        jumps = (
            self.may_jump and in_epoch and self._starts and not self._exhausted and not self._failed
        )
        return {
            "taken": self.taken,
            "passes": self._passes(),
            "checks": self._saved_checks(),
            # A fetch that failed has moved the data's generators. A replay brings them here.
            "generators": {} if self._failed else rng.capture(self.devices, self.generators),
            "loader": cast(Stateful, self.data).state_dict() if jumps else None,
            "keeper": self.stateful.state_dict()
            if self.stateful is not None and self._starts
            else None,
            "place": f"{self._pass_name}/{self.taken}",
            "passing": self._borrowed and self.passes == 1,
        }

    def replay(self, saved: StateDict, epoch: int, in_epoch: bool, progress: Progress) -> None:
        """Come back to a saved position, leaving the global generators as they are."""
        if not saved["passes"]:
            return
        same_object = _stopped_at.get(saved["place"]) is self.given
        self._forget_stop()
        with rng.forked(self.devices):
            replay = Replay(self, saved, epoch, progress)
            if not replay.run(in_epoch, same_object):
                return
        rng.restore_generators(saved["generators"], self.generators)
        self._batches, self.latest = replay.batches, replay.latest
        self._starts, self.passes = list(saved["passes"]), 1 if saved["passing"] else 2
        self.taken, self._exhausted = saved["taken"], saved["passes"][-1]["exhausted"]
        checks = saved["checks"] or []
        self._sparse_checks = checks[:1] + [check for check in checks if "loader" in check][-1:]
        self._recent_checks = checks[-_RECENT:]
        self._windows = self._next_sparse = 0


def unverified_position(saved: StateDict, taken: int) -> StateDict:
    """A saved position moved to `taken` batches, for data that is now divided differently."""
    passes = [{**each, "taken": taken, "exhausted": False} for each in saved["passes"][-1:]]
    unknown = dict.fromkeys(("checks", "loader", "keeper"))
    return {**saved, **unknown, "taken": taken, "passes": passes, "place": ""}
