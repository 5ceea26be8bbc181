"""Coming back to a position without loading the batches before it.

A seek reads a few batches for which checks were saved. If any differs, it is undone.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import cast

from torch.utils.data import DataLoader

from hookfit.data.batching import length
from hookfit.data.checks import Check
from hookfit.data.countdown import Countdown
from hookfit.data.feed import Feed
from hookfit.data.hidden import HiddenState
from hookfit.data.reader import Reader, Route, start_workers
from hookfit.data.workers import Entry, jumps_between
from hookfit.tensors import rng
from hookfit.values.types import StateDict, has_state


class Seek:
    """Seeks the position that `Feed.state_dict` saved.

    Attributes:
        starts: The positions, counted in batches, from which the data can be read, each with the
            state to load there. A loader that can skip by index has just `{0: None}`.
        stride: How many batches of the innermost data went into each batch of this process.
    """

    def __init__(self, feed: Feed, saved: StateDict, epoch: int, countdown: Countdown) -> None:
        self._feed, self._source, self._saved, self._epoch = feed, feed.source, saved, epoch
        self._checks: list[Check] = saved["checks"] or []
        self._pass: StateDict = saved["passes"][-1]
        self._countdown = countdown
        self.stride: int = saved.get("seek", {}).get("stride") or 1
        self.starts: dict[int, Check | Entry | None] = self._find_starts()

    def _find_starts(self) -> dict[int, Check | Entry | None]:
        source, saved, checks = self._source, self._saved, self._checks
        noted = [check for check in checks if "loader" in check and source.within_pass is not None]
        by_state: dict[int, Check | Entry | None] = {check["from"]: check for check in noted}
        if "seek" not in saved:  # Release 0.1.0 saved only the state of a loader inside a pass.
            return by_state if saved["loader"] and has_state(self._feed.data) else {}
        if saved["checks"] is None:  # The data is divided anew, so nothing can be compared.
            return {0: None} if source.is_indexed and source.stride == 1 else {}
        last_is_checked = bool(checks) and checks[-1]["to"] == saved["taken"]
        wrappers_allow_it = saved["seek"]["stride"] is not None
        if not (
            last_is_checked and wrappers_allow_it and source.workers == saved["seek"]["workers"]
        ):
            return {}
        if by_state:
            return by_state
        entries = checks[-1].get("entries", [])
        if source.is_indexed:
            return {0: None} if self.stride == 1 and (entries or not source.workers) else {}
        return {sum(entry["counts"]) // self.stride: entry for entry in entries}

    def loads_all(self, start: int) -> bool:
        """Whether this start leaves nothing of the pass out. It still leaves out earlier passes."""
        return start == 0 and not self._source.is_indexed

    def run(self, start: int, hidden: HiddenState) -> tuple[Reader, bool]:
        """Read from one of `starts` to the position. Also return whether all was as saved."""
        feed, source, origin = self._feed, self._source, self.starts[start]
        known = rng.capture(feed.devices, feed.generators)
        if origin is None:
            reader, is_same = self._by_index()
        elif source.with_workers:
            reader, is_same = self._by_entry(start, cast(Entry, origin))
        else:
            reader, is_same = self._by_state(cast(Check, origin))
        if self._pass["exhausted"]:
            is_same &= reader.ends_at(self._saved["taken"])
        if is_same and origin is None and self._checks and not source.with_workers:
            # A generator that no snapshot holds is behind by the batches that were left out, even
            # if it changed none of those that were compared. Rewind the others, to tell them apart.
            with rng.forked(feed.devices, feed.generators):
                rng.restore(known, feed.devices, feed.generators)
                is_same = not hidden.has_drawn()
            # Random samples that a dataset keeps would be missing for the batches left out.
            is_same &= not (self._saved["seek"]["draws"] and hidden.caches.have_grown())
        return reader, is_same

    def _by_index(self) -> tuple[Reader, bool]:
        """Load only the checked windows. The sampler is run, so it draws and counts as before."""
        source, checks = self._source, self._checks
        if not checks:
            route = _route_without_checks(max(self._saved["taken"] - 1, 0), source.workers)
        elif source.with_workers:
            checks = [check for check in checks if check.get("entries")]
            route = _route_by_rounds(checks)
        else:
            ends = [0, *(check["to"] for check in checks)]
            gaps = {end: each["from"] for end, each in zip(ends, checks, strict=False)}
            route = Route(gaps, before_index=self._generator_restorer(checks))
        reader = self._open(route)
        is_same = _all_match(reader, checks)
        reader.read_to(self._saved["taken"])
        return reader, is_same

    def _generator_restorer(self, checks: list[Check]) -> Callable[[int], None]:
        states = {check["from"]: check["rng"] for check in checks if "rng" in check}
        devices, generators = self._feed.devices, self._feed.generators

        def restore(position: int) -> None:
            if position in states:
                rng.restore(states.pop(position), devices, generators)

        return restore

    def _by_entry(self, start: int, entry: Entry) -> tuple[Reader, bool]:
        """Start the workers of a stream from their saved states."""
        reader = self._open(Route({0: start}, jumps_between([(0, entry)])))
        if start:
            return reader, _all_match(reader, [c for c in self._checks if c["to"] > start])
        with self._countdown.following(reader, self._epoch, self._saved["taken"]):
            return reader, _all_match(reader, self._checks)

    def _by_state(self, first: Check) -> tuple[Reader, bool]:
        """Load the state that the data had before a window, and read on from there."""
        feed, source = self._feed, self._source
        checks = [check for check in self._checks if check["from"] >= first["from"]]
        # A dataset's state holds no position, so its loader's sampler must skip.
        if source.is_indexed and not has_state(source.inner):
            route = Route({0: first["from"]}, before_index=self._generator_restorer(checks))
            reader = self._open(route, first["loader"])
            return reader, _all_match(reader, checks)
        reader = self._open(None, first["loader"], gaps={0: first["from"]})
        rng.restore_generators(first["rng"], feed.generators)
        # Unless this window drew from the global generators, leave them as the pass began: a
        # stream may first draw its order again.
        drew = bool(rng.differing(first["rng_after"], first["rng"]) - feed.generators.keys())
        if drew:
            rng.restore(first["rng"], feed.devices)
        is_same = reader.matches(first)
        moved = rng.differing(rng.capture(feed.devices, feed.generators), first["rng_after"])
        is_same &= not (moved if drew else moved & feed.generators.keys())
        # Release 0.1.0 noted this state much earlier in the pass, and saved the last one too.
        if is_same and "seek" not in self._saved and self._may_load_last_state():
            return self._open(None, self._saved["loader"]), True
        for check in checks[1:]:
            is_same &= feed.matches_with_generators(reader, check)
        return reader, is_same

    def _may_load_last_state(self) -> bool:
        """After the last batch, a position may have wrapped around. A DataLoader's has not."""
        feed = self._feed
        return self._saved["taken"] != length(feed.data) or isinstance(feed.given, DataLoader)

    def _open(
        self,
        route: Route | None,
        state: StateDict | None = None,
        gaps: dict[int, int] | None = None,
    ) -> Reader:
        feed, source, passes = self._feed, self._source, self._saved["passes"]
        if route is not None and source.persistent:
            source.persistent[0]._iterator = None
            if self._pass["warm"]:
                # Workers keep the seed, and the copy of the dataset, of the pass that started them.
                feed.set_epoch(self._epoch - len(passes) + 1)
                rng.restore(passes[0]["rng"], feed.devices, feed.generators)
                start_workers(source, route)
        feed.set_epoch(self._epoch)
        if state is not None and source.within_pass is not None:
            source.within_pass.load_state_dict(deepcopy(state))
        if (route.gaps if route else gaps or {}).get(0):
            source.announce_seek(self.stride)
        return feed.reopen(self._pass, route, gaps)


def _all_match(reader: Reader, checks: list[Check]) -> bool:
    """Read through every check, even after one that differs."""
    return sum(map(reader.matches, checks)) == len(checks)


def _route_without_checks(position: int, workers: int) -> Route:
    if not workers:
        return Route({0: position})
    entry: Entry = {"counts": [position // workers] * workers, "reports": [None] * workers}
    return _route_by_rounds([{"entries": [entry]}])


def _route_by_rounds(checks: list[Check]) -> Route:
    """Read the whole round of each check, so that each batch goes to the same worker again."""
    gaps, stops, turn = {}, [], 0
    for check in checks:
        entry: Entry = check["entries"][0]
        workers, wanted = len(entry["counts"]), entry["counts"][0]
        if wanted >= turn:
            gaps[turn * workers] = wanted * workers
            stops.append((turn, entry))
            turn = wanted + 1
    return Route(gaps, jumps_between(stops))
