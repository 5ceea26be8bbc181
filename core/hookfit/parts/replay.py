"""Bringing data back to a saved position, and noticing when it does not come back the same."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from hookfit.parts import rng
from hookfit.parts.data import is_one_shot, length
from hookfit.parts.fingerprint import fingerprint, same_batch
from hookfit.parts.progress import Progress
from hookfit.values.errors import warn_inexact

if TYPE_CHECKING:
    from hookfit.parts.feed import Feed

# The batches "from" and "to" of a pass, and the "marks" of the last of them, "late" if training
# had seen it by then. Where needed, the "rng" and the "loader" state before, and the "rng_after".
Check = dict[str, Any]


class Replay:
    """One return to what `Feed.state_dict` gave.

    Data may talk to the other processes as a pass starts, so how many passes are started depends
    only on what all processes have in common.
    """

    def __init__(self, feed: "Feed", saved: dict[str, Any], epoch: int, progress: Progress) -> None:
        self.feed, self.saved, self.epoch, self.progress = feed, saved, epoch, progress
        self.checks: list[Check] = saved["checks"] or []
        self.batches: Iterator[Any] = iter(())
        self.window: list[Any] = []  # The last batch that was read.
        self._read = 0

    def run(self, in_epoch: bool, standing: bool) -> bool:
        """Leave `batches` at the saved place. False if that was a place in other data.

        Args:
            standing: Whether the data is the very object that the saved run left there.
        """
        feed, saved = self.feed, self.saved
        *earlier, latest = saved["passes"]
        if not all(loader.in_order for loader in feed.with_workers):
            warn_inexact("a loader with in_order=False hands out batches as they happen to come.")
            self.checks = []
        if in_epoch and standing and is_one_shot(feed.data):
            self.batches = iter(feed.data)
            return True
        if not in_epoch:
            needless = standing and not feed.persistent
            if needless or is_one_shot(feed.given) or saved["checks"] is None:
                return True
        before = rng.capture(feed.device, feed.generators), self._kept()
        if feed.persistent:
            self._restart_workers(warm=saved["passes"][0]["warm"])
            for back, start in zip(range(len(earlier), 0, -1), earlier, strict=True):
                self._repeat(start, self.epoch - back, [])
        differs = None
        if not in_epoch and not self._may_carry_state():
            # Its next pass owes nothing to this one, which can only show that the data changed.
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
            if not same_batch(self._kept(), fingerprint(saved["keeper"])):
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
        """Whether a pass may leave more behind than the generators that are saved."""
        feed = self.feed
        # After a later pass, a dataset's hidden generator gives itself away in the first batch.
        unproven = self.epoch == 1 and not feed.with_workers
        return unproven or feed.has_own_order or bool(feed.persistent) or feed.keeper is not None

    def _restart_workers(self, warm: bool) -> None:
        """Workers that served an earlier run have moved on. `warm` ones began before the run."""
        for loader in self.feed.persistent:
            if not warm:
                loader._iterator = None
            elif loader._iterator is None:
                iter(loader)

    def _kept(self) -> Any:
        keeper = self.feed.keeper
        return None if keeper is None else deepcopy(keeper.state_dict())

    def _load(self, state: Any) -> bool:
        if loads := self.feed.keeper is not None and state is not None:
            self.feed.keeper.load_state_dict(deepcopy(state))
        return loads

    def _load_between_passes(self, latest: dict[str, Any]) -> None:
        if self._load(self.saved["keeper"]) and self.feed.may_jump and latest["exhausted"]:
            # One with a position may now owe an empty rest of that pass, which is read off here.
            self._open(latest, self.epoch)
            self._read_to(1)
            self.batches = iter(())
            if self._read:
                self._load(self.saved["keeper"])

    def _open(self, start: dict[str, Any], epoch: int, position: Any = None) -> None:
        feed = self.feed
        feed.set_epoch(epoch)
        if position is not None:
            feed.data.load_state_dict(deepcopy(position))  # type: ignore[attr-defined]
        rng.restore(start["rng"], feed.device, feed.generators)
        self.batches, self.window, self._read = iter(()), [], 0  # The last workers end first.
        self.batches = iter(feed.data)

    def _repeat(self, start: dict[str, Any], epoch: int, checks: list[Check]) -> int | None:
        """Read a pass again as far as it went. Return the number of a batch that differs."""
        # A loader that is given the state in which a pass was left may first finish that pass.
        for _ in range(1 + self._load(start["keeper"])):
            self._open(start, epoch)
            with self.progress.aside(f"Replaying the data of epoch {epoch}", start["taken"]):
                failed = [check["to"] for check in checks if not self._passes(check)]
                self._read_to(start["taken"] + start["exhausted"])
            wrong_pass = self.feed.may_jump and failed and failed[0] == checks[0]["to"]
            if not wrong_pass and (self._read or not start["taken"]):
                break
        if start["exhausted"]:
            self.batches = iter(())
            failed += [self._read] * (bool(checks) and self._read > start["taken"])
        return min(failed, default=None)

    def _passes(self, check: Check) -> bool:
        self._read_to(check["from"])
        if "rng" in check:
            rng.restore(check["rng"], self.feed.device)
        self._read_to(check["to"])
        return self._read == check["to"] and same_batch(
            self.window[0], check["marks"], forgive_edits=check.get("late", False)
        )

    def _read_to(self, count: int) -> None:
        for batch in islice(self.batches, max(count - self._read, 0)):
            self.window, self._read = [batch], self._read + 1
            if perf_counter() > self.progress.due:
                self.progress.show(self._read, None)

    def _jump(self, start: dict[str, Any]) -> bool:
        """Use the loader's own state, if one from earlier in the pass proves to hold a position."""
        feed, position = self.feed, self.saved["loader"]
        trial = next((check for check in self.checks[::-1] if "loader" in check), None)
        if position is None or trial is None or not feed.may_jump:
            return False
        if self.saved["taken"] == length(feed.data) and not isinstance(feed.given, DataLoader):
            return False  # After the last batch, its position may have wrapped around.
        self._open(start, self.epoch, trial["loader"])
        rng.restore_generators(trial["rng"], feed.generators)
        self._read = trial["from"]
        if not self._passes(trial) or rng.moved_since(
            trial["rng_after"], feed.device, feed.generators
        ):
            return False
        self._open(start, self.epoch, position)
        return True
