"""The training data, and this process's position in it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from weakref import WeakValueDictionary

from hookfit.data.checks import Check, Checks
from hookfit.data.reader import Reader, Route, open_pass
from hookfit.data.source import Source
from hookfit.tensors import rng
from hookfit.tensors.insides import data_parts
from hookfit.values.types import Batch, Batches, StateDict

# The data objects that runs of this process have stopped reading, by the name of the position at
# which they stopped. A resume that is given the very same object may not need to replay it.
_stopped_at: WeakValueDictionary[str, object] = WeakValueDictionary()


class Feed:
    """Hands out batches, and notes what a resume needs to come back to the same position.

    A pass is one iteration over the data. The feed notes the generators' states as each pass
    starts, and keeps `Checks` of some of its windows.

    Args:
        given: The data before `transform_data`.
        data: The data after it, which is what gets iterated.
        borrowed: Whether the data was given to `train_epoch`, which may get other data next.

    Attributes:
        taken: How many batches this pass has yielded.
        latest: The latest window of this pass.
    """

    def __init__(self, given: Batches, data: Batches, devices: rng.Devices, borrowed: bool) -> None:
        self.given, self.data, self.devices, self._borrowed = given, data, devices, borrowed
        self.source = Source(given, data)
        self.generators = rng.data_generators([given, data])
        self.passes = self.taken = self._windows = 0
        self.latest: list[Batch] = []
        self._checks = Checks(self.source, devices, self.generators)
        self._batches: Iterator[Batch] = iter(())
        self._starts: list[StateDict] = []
        self._exhausted = self._failed = False
        self._pass_name = ""

    def set_epoch(self, epoch: int) -> None:
        for part in data_parts(self.given, self.data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch - 1)  # From 0, as `for epoch in range(epochs)` counts.

    def open(self) -> None:
        """Start a pass."""
        persistent = self.source.persistent
        start = {
            "rng": rng.capture(self.devices, self.generators),
            "warm": any(loader._iterator is not None for loader in persistent),
            "keeper": self.source.state_between_passes(),
        }
        # Persistent workers keep their generators between passes, so a replay repeats every pass.
        self._starts = [*self._passes(), start] if persistent else [start]
        self.taken, self._windows, self.latest, self._exhausted = 0, 0, [], False
        self._checks.start([])
        self.passes += 1
        self._forget_stop()
        self._batches, self._checks.mailbox = open_pass(self.data, self.source)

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
        if self._windows >= self._checks.next_due:
            window = self._checks.read(self._batches, count, self._windows, self.taken, self.latest)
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

    def undo_failed_take(self) -> bool:
        """After an error in `take`, go back to before it. Return whether a resume can go on."""
        self._failed = True
        self._checks.undo_failed_read()
        return self.taken > 0

    def close(self) -> None:
        self._batches = iter(())
        with suppress(TypeError):  # A list cannot be weakly referenced, and has no position.
            _stopped_at[f"{self._pass_name}/{self.taken}"] = self.given

    def state_dict(self) -> StateDict:
        source = self.source
        return {
            "taken": self.taken,
            "passes": self._passes(),
            "checks": self._checks.saved(self.data, self.taken, self.latest),
            "seek": {
                "stride": source.stride,
                "workers": source.workers,
                "draws": self._checks.draws,
            },
            # A fetch that failed has moved the data's generators. A resume brings them here.
            "generators": {} if self._failed else rng.capture(self.devices, self.generators),
            "keeper": source.state_between_passes() if self._starts else None,
            "place": f"{self._pass_name}/{self.taken}",
            "passing": self._borrowed and self.passes == 1,
        }

    def load(self, saved: StateDict, catch_up: Callable[[bool], Reader | None]) -> None:
        """Come back to a saved position, leaving the global generators as they are.

        Args:
            catch_up: Reads the data. It is told whether the saved run read this very object.
        """
        same_object = _stopped_at.get(saved["place"]) is self.given
        self._forget_stop()
        with rng.forked(self.devices):
            if (reader := catch_up(same_object)) is None:
                return
        rng.restore_generators(saved["generators"], self.generators)
        self._batches, self.latest = reader.batches, reader.latest
        self._starts, self.passes = list(saved["passes"]), 1 if saved["passing"] else 2
        self.taken, self._exhausted = saved["taken"], saved["passes"][-1]["exhausted"]
        self._windows, self._checks.mailbox = 0, reader.mailbox
        self._checks.start(saved["checks"] or [])

    def reopen(
        self, start: StateDict, route: Route | None = None, gaps: dict[int, int] | None = None
    ) -> Reader:
        """Start a saved pass again, with the generators as they were then."""
        rng.restore(start["rng"], self.devices, self.generators)
        return Reader(*open_pass(self.data, self.source, route), route.gaps if route else gaps)

    def matches_with_generators(self, reader: Reader, check: Check) -> bool:
        """`reader.matches`, with the global generators as they were before that window."""
        reader.read_to(check["from"])
        if "rng" in check:
            rng.restore(check["rng"], self.devices)
        return reader.matches(check)


def unverified_position(saved: StateDict, taken: int) -> StateDict:
    """A saved position moved to `taken` batches, for data that is now divided differently."""
    passes = [{**each, "taken": taken, "exhausted": False} for each in saved["passes"][-1:]]
    unknown = dict.fromkeys(("checks", "loader", "keeper"))
    return {**saved, **unknown, "taken": taken, "passes": passes, "place": ""}
