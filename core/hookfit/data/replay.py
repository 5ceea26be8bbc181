"""Bringing data back to a saved position, and noticing when it does not come back the same."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, cast

from torch.utils.data import DataLoader

from hookfit.data.batching import is_one_shot, iterate, length
from hookfit.report.progress import Progress
from hookfit.tensors import rng
from hookfit.tensors.fingerprint import fingerprint, same_batch
from hookfit.values.errors import warn_inexact
from hookfit.values.types import Batch, StateDict, Stateful

if TYPE_CHECKING:
    from hookfit.data.feed import Feed

# What is known of one window of a pass:
#   "from", "to"  how many batches had been read before it and after it
#   "marks"       the fingerprint of its last batch
#   "late"        True if that was taken after the step, when hooks may have edited the batch
#   "rng", "rng_after", "loader"   where needed: the generators' and the loader's states
Check = StateDict


class Replay:
    """Reads the data again up to the position that `Feed.state_dict` saved.

    Starting a pass may exchange values with the other processes. So the number of passes that are
    started here must depend only on what all processes have in common.
    """

    def __init__(self, feed: "Feed", saved: StateDict, epoch: int, progress: Progress) -> None:
        self.feed, self.saved, self.epoch, self.progress = feed, saved, epoch, progress
        self.checks: list[Check] = saved["checks"] or []
        self.batches: Iterator[Batch] = iter(())
        self.latest: list[Batch] = []  # The last batch that was read.
        self._read = 0

    def run(self, in_epoch: bool, same_object: bool) -> bool:
        """Bring `batches` to the saved position. Return False if that belongs to other data.

        Args:
            same_object: Whether the data is the very object that the saved run was reading.
        """
        feed, saved = self.feed, self.saved
        *earlier, latest = saved["passes"]
        if not all(loader.in_order for loader in feed.with_workers):
            warn_inexact("a loader with in_order=False hands out batches as they happen to come.")
            self.checks = []
        if in_epoch and same_object and is_one_shot(feed.data):
            self.batches = iterate(feed.data)
            return True
        if not in_epoch:
            needless = same_object and not feed.persistent
            if needless or is_one_shot(feed.given) or saved["checks"] is None:
                return True
        before = rng.capture(feed.devices, feed.generators), self._own_state()
        if feed.persistent:
            self._restart_workers(warm=saved["passes"][0]["warm"])
            for back, start in zip(range(len(earlier), 0, -1), earlier, strict=True):
                self._repeat(start, self.epoch - back, [])
        differs = None
        if not in_epoch and not self._may_carry_state():
            # This loader keeps no state between epochs. Read just one window, to see whether the
            # data has changed.
            first = {"taken": self.checks[0]["to"] if self.checks else 1, "exhausted": False}
            differs = self._repeat(latest | first, self.epoch, self.checks[:1])
        elif not (in_epoch and self._jump(latest)):
            differs = self._repeat(latest, self.epoch, self.checks)
        if not in_epoch:
            self.batches = iter(())
            if differs and saved["passing"]:
                self._restart_workers(warm=False)
                rng.restore_generators(before[0], feed.generators)
                self._load(before[1])
                return False
            if not same_batch(self._own_state(), fingerprint(saved["keeper"])):
                self._load_between_passes(latest)  # A hook changed it after the pass.
        if differs:
            warn_inexact(
                f"batch {differs} of {'this' if in_epoch else 'the last'} epoch differs from the "
                "one that was trained on. The data changed, or it keeps state or draws random "
                "numbers that cannot be replayed. Give it set_epoch, its own seeded generator, or "
                "state_dict and load_state_dict."
            )
        return True

    def _may_carry_state(self) -> bool:
        """Whether the data may keep state between epochs, apart from the saved generators."""
        feed = self.feed
        # From the second epoch on, a generator hidden in the dataset makes the first batch differ,
        # which is noticed. In the first epoch it does not, so that epoch is read in full.
        unproven = self.epoch == 1 and not feed.with_workers
        return (
            unproven or feed.has_custom_iter or bool(feed.persistent) or feed.stateful is not None
        )

    def _restart_workers(self, warm: bool) -> None:
        """Reset persistent workers. `warm` says that they were already running as the run began."""
        for loader in self.feed.persistent:
            if not warm:
                loader._iterator = None
            elif loader._iterator is None:
                iter(loader)

    def _own_state(self) -> StateDict | None:
        stateful = self.feed.stateful
        return None if stateful is None else deepcopy(stateful.state_dict())

    def _load(self, state: StateDict | None) -> bool:
        if self.feed.stateful is None or state is None:
            return False
        self.feed.stateful.load_state_dict(deepcopy(state))
        return True

    def _load_between_passes(self, latest: StateDict) -> None:
        if self._load(self.saved["keeper"]) and self.feed.may_jump and latest["exhausted"]:
            # A loader restored at an epoch's end may yield one empty epoch. Consume it.
            self._open(latest, self.epoch)
            self._read_to(1)
            self.batches = iter(())
            if self._read:
                self._load(self.saved["keeper"])

    def _open(self, start: StateDict, epoch: int, position: StateDict | None = None) -> None:
        feed = self.feed
        feed.set_epoch(epoch)
        if position is not None:
            cast(Stateful, feed.data).load_state_dict(deepcopy(position))
        rng.restore(start["rng"], feed.devices, feed.generators)
        self.batches, self.latest, self._read = iter(()), [], 0  # End the old workers first.
        self.batches = iterate(feed.data)

    def _repeat(self, start: StateDict, epoch: int, checks: list[Check]) -> int | None:
        """Read a pass again as far as it went. Return the number of a batch that differs."""
        # A loader that has loaded a state may first finish the previous pass, so try twice.
        for _ in range(1 + self._load(start["keeper"])):
            self._open(start, epoch)
            with self.progress.aside(f"Replaying the data of epoch {epoch}", start["taken"]):
                failed = [check["to"] for check in checks if not self._matches(check)]
                self._read_to(start["taken"] + start["exhausted"])
            wrong_pass = self.feed.may_jump and failed and failed[0] == checks[0]["to"]
            if not wrong_pass and (self._read or not start["taken"]):
                break
        if start["exhausted"]:
            self.batches = iter(())
            failed += [self._read] * (bool(checks) and self._read > start["taken"])
        return min(failed, default=None)

    def _matches(self, check: Check) -> bool:
        self._read_to(check["from"])
        if "rng" in check:
            rng.restore(check["rng"], self.feed.devices)
        self._read_to(check["to"])
        return self._read == check["to"] and same_batch(
            self.latest[0], check["marks"], forgive_edits=check.get("late", False)
        )

    def _read_to(self, count: int) -> None:
        for batch in islice(self.batches, max(count - self._read, 0)):
            self.latest, self._read = [batch], self._read + 1
            if perf_counter() > self.progress.next_redraw:
                self.progress.show(self._read, None)

    def _jump(self, start: StateDict) -> bool:
        """Load the loader's own state, if a trial with an earlier one gives the right batch."""
        feed, position = self.feed, self.saved["loader"]
        trial = next((check for check in self.checks[::-1] if "loader" in check), None)
        if position is None or trial is None or not feed.may_jump:
            return False
        if self.saved["taken"] == length(feed.data) and not isinstance(feed.given, DataLoader):
            return False  # After the last batch, its position may have wrapped around.
        self._open(start, self.epoch, trial["loader"])
        rng.restore_generators(trial["rng"], feed.generators)
        self._read = trial["from"]
        if not self._matches(trial) or rng.moved_since(
            trial["rng_after"], feed.devices, feed.generators
        ):
            return False
        self._open(start, self.epoch, position)
        return True
