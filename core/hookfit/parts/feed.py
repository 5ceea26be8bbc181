"""The training data, and this process's position in it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from hookfit.parts import rng
from hookfit.parts.data import layers
from hookfit.parts.fingerprint import fingerprint, same_batch
from hookfit.values.errors import warn_inexact


class Feed:
    """Hands out batches, and notes what it takes to come back to the same place.

    Args:
        given: The data before `transform_data`.
        data: The data after it, which is what gets iterated.
    """

    def __init__(self, given: Any, data: Iterable[Any], device: torch.device) -> None:
        self.given, self.data, self.device = given, data, device
        self.generators = rng.find_generators([given, data])
        self.passes = self.taken = 0
        self.window: list[Any] = []  # The latest batches of this pass.
        self._batches: Iterator[Any] = iter(())
        self._starts: list[dict[str, Any]] = []
        self._before_window: dict[str, Any] | None = None
        self._windows = 0
        self._draws = False
        self._stateful: Any = next((part for part in (data, given) if has_state(part)), None)
        self._persistent = [
            part for part in layers(given, data) if getattr(part, "persistent_workers", False)
        ]

    def set_epoch(self, epoch: int) -> None:
        for part in layers(self.given, self.data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch - 1)  # From 0, as `for epoch in range(epochs)` counts.

    def open(self) -> None:
        """Start a pass."""
        start = rng.capture(self.device, self.generators)
        # Persistent workers carry their generators from pass to pass, so every start matters.
        self._starts = [*self._starts, start] if self._persistent else [start]
        self.taken, self.window, self._windows, self._before_window = 0, [], 0, None
        self.passes += 1
        self._batches = iter(self.data)

    def take(self, count: int) -> list[Any]:
        """The next `count` batches, or those that are left."""
        # Data that draws from the global generators shares them with dropout, so its last batch
        # can be replayed only from the states before it. The second window shows whether it draws.
        self._windows += 1
        watched = self._windows == 2 or (self._draws and self._windows > 2)
        before = rng.capture(self.device) if watched else None
        window = list(islice(self._batches, count))
        if window:
            self.taken += len(window)
            self.window, self._before_window = window.copy(), before
            if before is not None and not self._draws:
                self._draws = rng.moved_since(before, self.device)
        if len(window) < count:
            self.close()
        return window

    def close(self) -> None:
        self._batches = iter(())

    def state_dict(self, in_epoch: bool) -> dict[str, Any]:
        return {
            "taken": self.taken,
            "starts": self._starts,
            "generators": rng.capture(self.device, self.generators),
            "window": len(self.window),
            "before_window": self._before_window if in_epoch else None,
            "fingerprint": fingerprint(self.window[-1]) if in_epoch and self.window else None,
            "loader": self._loader_state(),
        }

    def _loader_state(self) -> Any:
        # Asked before its first pass, a loader may start one to have something to report.
        return None if self._stateful is None or not self._starts else self._stateful.state_dict()

    def replay(self, saved: dict[str, Any], epoch: int, in_epoch: bool) -> None:
        """Come back to a saved position, leaving the global generators as they are."""
        starts = saved["starts"]
        with rng.forked(self.device):
            if self._stateful is not None and saved["loader"] is not None:
                self.set_epoch(epoch)
                self._stateful.load_state_dict(saved["loader"])
                if in_epoch:
                    self.open()
                    self.taken = saved["taken"]
            elif starts:
                for loader in self._persistent:
                    loader._iterator = None  # Workers that served an earlier run have moved on.
                whole = starts[:-1] if in_epoch else starts
                for number, start in enumerate(whole if self._persistent else (), 1):
                    self._reopen(epoch - len(starts) + number, start)
                    for _ in self._batches:
                        pass
                if in_epoch:
                    self._reopen(epoch, starts[-1])
                    self._replay_batches(saved)
        rng.restore_generators(saved["generators"], self.generators)
        self._starts = list(starts)

    def _reopen(self, epoch: int, start: dict[str, Any]) -> None:
        self.set_epoch(epoch)
        rng.restore(start, self.device, self.generators)
        self.open()

    def _replay_batches(self, saved: dict[str, Any]) -> None:
        self.taken = sum(1 for _ in islice(self._batches, saved["taken"] - saved["window"]))
        if saved["before_window"] is not None:
            rng.restore(saved["before_window"], self.device)
        self._windows = 1 if self.taken else 0
        self.take(saved["window"])
        if saved["fingerprint"] is not None and not (
            self.taken == saved["taken"] and same_batch(self.window[-1], saved["fingerprint"])
        ):
            warn_inexact(
                f"batch {saved['taken']} of this epoch differs from the one that was trained on. "
                "The data changed, or it keeps state or draws random numbers that cannot be "
                "replayed. Give it its own seeded generator, or state_dict and load_state_dict."
            )


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def unverified_position(saved: dict[str, Any], taken: int) -> dict[str, Any]:
    """A saved position moved to `taken` batches, for data that is now divided differently."""
    unknown = dict.fromkeys(("before_window", "fingerprint", "loader"))
    return {**saved, **unknown, "taken": taken, "window": min(taken, 1)}
