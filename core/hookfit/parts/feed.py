"""The training data, and this process's position in it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.data import DataLoader, IterableDataset

from hookfit.parts import rng
from hookfit.parts.fingerprint import fingerprint, same_batch
from hookfit.parts.insides import data_parts
from hookfit.parts.progress import Progress
from hookfit.parts.replay import Check, Replay

_RECENT = 8

# Data that still stands where a run of this process left it, by the name of that place.
_standing: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Feed:
    """Hands out batches, and notes what it takes to come back to the same place.

    It notes how each pass started, and checks for a replay to be held to: the first window, a
    sample (the latest of windows 2, 5, 14, 41 and so on), and the last window.

    Args:
        given: The data before `transform_data`.
        data: The data after it, which is what gets iterated.
    """

    def __init__(self, given: Any, data: Iterable[Any], device: torch.device) -> None:
        self.given, self.data, self.device = given, data, device
        self.generators = rng.data_generators([given, data])
        self.borrowed = False  # Whether it came to train_epoch, which may get other data next.
        self.passes = self.taken = 0
        self.window: list[Any] = []  # The latest batches of this pass.
        self._batches: Iterator[Any] = iter(())
        self._exhausted = False
        self._starts: list[dict[str, Any]] = []
        self._samples: list[Check] = []
        self._checks: list[Check] = []  # Of the latest windows that were watched.
        self._windows = self._next_sample = 0
        self._draws = self._edited = self._watch_each = False
        self._pass_name = ""

        walkers = (getattr(type(part), "__iter__", None) for part in data_parts(given))
        origins = (getattr(each, "__module__", "torch.") for each in walkers)
        self.has_own_order = not all(name.startswith(("torch.", "torchdata.")) for name in origins)
        loaders = [part for part in data_parts(data, given) if isinstance(part, DataLoader)]
        self.with_workers = [loader for loader in loaders if loader.num_workers]
        self.persistent = [loader for loader in self.with_workers if loader.persistent_workers]
        # What holds state from pass to pass. A stateful DataLoader would spend random numbers on
        # loading it, so its dataset is asked.
        self.keeper: Any = next((part for part in (data, given) if has_state(part)), None)
        self.may_jump = has_state(data) and not self.with_workers  # No state has their generators.
        if (loader := next(filter(has_state, loaders), None)) is not None:
            self.keeper = loader.dataset if has_state(loader.dataset) else None
            # torchdata skips ahead in a stream without state, and then counts those batches twice.
            self.may_jump &= self.keeper is not None or not isinstance(
                loader.dataset, IterableDataset
            )

    def set_epoch(self, epoch: int) -> None:
        for part in data_parts(self.given, self.data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch - 1)  # From 0, as `for epoch in range(epochs)` counts.

    def open(self) -> None:
        """Start a pass."""
        start = {
            "rng": rng.capture(self.device, self.generators),
            "warm": any(loader._iterator is not None for loader in self.persistent),
            "keeper": None if self.keeper is None else deepcopy(self.keeper.state_dict()),
        }
        # Persistent workers carry their generators from pass to pass, so every pass matters.
        self._starts = [*self._passes(), start] if self.persistent else [start]
        self.taken, self.window, self._exhausted = 0, [], False
        self._samples, self._checks = [], []
        self._windows = self._next_sample = 0
        self.passes += 1
        self._leave_place()
        self._batches = iter(self.data)

    def _passes(self) -> list[dict[str, Any]]:
        progress = {"taken": self.taken, "exhausted": self._exhausted}
        return self._starts[:-1] + [start | progress for start in self._starts[-1:]]

    def _leave_place(self) -> None:
        self._pass_name = os.urandom(8).hex()
        for place in [place for place, data in _standing.items() if data is self.given]:
            del _standing[place]

    def take(self, count: int) -> list[Any]:
        """The next `count` batches, or those that are left."""
        self._windows += 1
        if self._watch_each or self._windows >= self._next_sample:
            window = self._take_watched(count)
        else:
            window = []
            for batch in self._batches:  # Cheaper than islice, for the usual count of one.
                window.append(batch)
                if len(window) == count:
                    break
        if window:
            self.taken += len(window)
            self.window = window
        if len(window) < count:
            self._exhausted = True
            self.close()
        return window

    def _take_watched(self, count: int) -> list[Any]:
        checks = self._checks
        latest = checks[-1] if checks and checks[-1]["to"] == self.taken and self.window else {}
        # Hooks that edit batches in place leave nothing to take a fingerprint of at a save.
        if self._windows == 2 and "marks" in latest:
            self._edited |= not same_batch(self.window[-1], latest["marks"])
        due = self._windows >= self._next_sample
        if due:
            self._next_sample = 3 * self._windows - 1
        is_sample = due and self.taken > 0
        check: Check = {"from": self.taken}
        if is_sample and self.may_jump:
            check["loader"] = deepcopy(self.data.state_dict())  # type: ignore[attr-defined]
        # Data that draws from the global generators shares them with dropout, so a batch can be
        # replayed only from their states before it.
        if is_sample or (self._draws and self.taken):
            check["rng"] = rng.capture(self.device, self.generators if "loader" in check else {})
        window = list(islice(self._batches, count))
        if not window:
            return window
        check["to"] = self.taken + len(window)
        if "loader" in check:
            check["rng_after"] = rng.capture(self.device, self.generators)
        if is_sample:
            self._draws = self._draws or rng.moved_since(check["rng"], self.device)
        # A shuffle buffer that was replayed with other draws need not show it in the next batch.
        recent = _RECENT if self._draws and self.has_own_order else 1
        if due or self._edited or recent > 1:
            check["marks"] = fingerprint(window[-1])
        if due:
            self._samples = [*self._samples[:1], check]
        self._checks = [*checks, check][-recent:]
        self._watch_each = self._draws or self._edited
        return window

    def close(self) -> None:
        self._batches = iter(())
        with suppress(TypeError):  # A list has no weak reference, and no place to stand at.
            _standing[f"{self._pass_name}/{self.taken}"] = self.given

    def _saved_checks(self) -> list[Check]:
        checks = {check["to"]: check for check in (*self._samples, *self._checks)}
        if self.window:
            last = checks.get(self.taken, {"from": self.taken - len(self.window), "to": self.taken})
            if "marks" not in last:
                checks[self.taken] = {**last, "marks": fingerprint(self.window[-1]), "late": True}
        found = [checks[end] for end in sorted(checks) if "marks" in checks[end]]
        if not isinstance(self.data, (list, tuple)):
            return found
        return [  # Edits to the batches of a list last, so they must match as well.
            {**check, "marks": fingerprint(self.data[check["to"] - 1]), "late": False}
            for check in found
            if check["to"] <= len(self.data)
        ]

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        jumps = self.may_jump and in_epoch and self._starts and not self._exhausted
        return {
            "taken": self.taken,
            "passes": self._passes(),
            "checks": self._saved_checks(),
            "generators": rng.capture(self.device, self.generators),
            "loader": self.data.state_dict() if jumps else None,  # type: ignore[attr-defined]
            "keeper": self.keeper.state_dict()
            if self.keeper is not None and self._starts
            else None,
            "place": f"{self._pass_name}/{self.taken}",
            "passing": self.borrowed and self.passes == 1,
        }

    def replay(
        self, saved: dict[str, Any], epoch: int, in_epoch: bool, progress: Progress | None = None
    ) -> None:
        """Come back to a saved position, leaving the global generators as they are."""
        if not saved["passes"]:
            return
        standing = _standing.get(saved["place"]) is self.given
        self._leave_place()
        with rng.forked(self.device):
            replay = Replay(self, saved, epoch, progress or Progress(False))
            if not replay.run(in_epoch, standing):
                return
        rng.restore_generators(saved["generators"], self.generators)
        self._batches, self.window = replay.batches, replay.window
        self._starts, self.passes = list(saved["passes"]), 1 if saved["passing"] else 2
        self.taken, self._exhausted = saved["taken"], saved["passes"][-1]["exhausted"]
        checks = saved["checks"] or []
        self._samples = checks[:1] + [check for check in checks if "loader" in check][-1:]
        self._checks = checks[-_RECENT:]
        self._windows = self._next_sample = 0


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def unverified_position(saved: dict[str, Any], taken: int) -> dict[str, Any]:
    """A saved position moved to `taken` batches, for data that is now divided differently."""
    passes = [{**each, "taken": taken, "exhausted": False} for each in saved["passes"][-1:]]
    unknown = dict.fromkeys(("checks", "loader", "keeper"))
    return {**saved, **unknown, "taken": taken, "passes": passes, "place": ""}
