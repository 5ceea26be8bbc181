"""Coming back to a position without loading the batches before it.

A seek reads a few batches for which landmarks were saved. If any differs, it is undone.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import cast

from torch.utils.data import DataLoader

from hookfit.builtin.exact_data.countdown import Countdown
from hookfit.builtin.exact_data.reader import Reader, ReadPlan, start_workers
from hookfit.builtin.exact_data.recording import RecordingFeed
from hookfit.builtin.exact_data.saved import Landmark, RoundStart, SavedPass, SavedPlace, States
from hookfit.builtin.exact_data.workers import jumps_between, keeps_samples
from hookfit.builtin.fingerprint import fingerprint, same_batch
from hookfit.toolkit import Generators, Journal, forget_workers, has_state, length


class Seek:
    """Seeks the position that `RecordingFeed.state_dict` saved.

    Attributes:
        starts: The positions, counted in batches, from which the data can be read, each with the
            state to load there. A loader that can skip by index has just `{0: None}`.
        stride: How many batches of the innermost data went into each batch of this process.
    """

    def __init__(
        self, feed: RecordingFeed, saved: SavedPlace, epoch: int, countdown: Countdown
    ) -> None:
        self._feed, self._source, self._saved, self._epoch = feed, feed.source, saved, epoch
        self._landmarks: list[Landmark] = saved["checks"] or []
        self._pass: SavedPass = saved["passes"][-1]
        self._countdown = countdown
        self.stride = (saved["seek"]["stride"] if "seek" in saved else None) or 1
        # Only release 0.1.0 saved this: the state of a loader inside a pass, at the save.
        self._last_state = cast(States | None, saved.get("loader"))
        self.starts: dict[int, Landmark | RoundStart | None] = self._find_starts()

    def _find_starts(self) -> dict[int, Landmark | RoundStart | None]:
        source, saved, landmarks = self._source, self._saved, self._landmarks
        noted = [
            landmark
            for landmark in landmarks
            if "loader" in landmark and source.within_pass is not None
        ]
        by_state: dict[int, Landmark | RoundStart | None] = {
            landmark["from"]: landmark for landmark in noted
        }
        if "seek" not in saved:  # Release 0.1.0 saved only the state of a loader inside a pass.
            return by_state if self._last_state and has_state(self._feed.data) else {}
        if saved["checks"] is None:  # The data is divided anew, so nothing can be compared.
            return {0: None} if source.is_indexed and source.stride == 1 else {}
        last_is_checked = bool(landmarks) and landmarks[-1]["to"] == saved["taken"]
        wrappers_allow_it = saved["seek"]["stride"] is not None
        if not (
            last_is_checked and wrappers_allow_it and source.workers == saved["seek"]["workers"]
        ):
            return {}
        if by_state:
            return by_state
        entries = landmarks[-1].get("entries", [])
        if source.is_indexed:
            return {0: None} if self.stride == 1 and (entries or not source.workers) else {}
        return {sum(entry["counts"]) // self.stride: entry for entry in entries}

    def loads_all(self, start: int) -> bool:
        """Whether this start leaves nothing of the pass out. It still leaves out earlier passes."""
        return start == 0 and not self._source.is_indexed

    def run(self, start: int, journal: Journal) -> tuple[Reader, bool]:
        """Read from one of `starts` to the position. Also return whether all was as saved."""
        source, origin = self._source, self.starts[start]
        if origin is None:
            reader, is_same = self._by_index()
        elif source.with_workers:
            reader, is_same = self._by_entry(start, cast(RoundStart, origin))
        else:
            reader, is_same = self._by_state(cast(Landmark, origin))
        if self._pass["exhausted"]:
            is_same &= reader.ends_at(self._saved["taken"])
        if origin is None and self._landmarks and not source.with_workers:
            # Random samples that a dataset keeps would be missing for the batches left out.
            is_same &= not (self._saved["seek"]["draws"] and keeps_samples(journal))
        return reader, is_same

    def _by_index(self) -> tuple[Reader, bool]:
        """Load only the checked windows. The sampler is run, so it draws and counts as before."""
        source, landmarks = self._source, self._landmarks
        if not landmarks:
            plan = _plan_without_landmarks(max(self._saved["taken"] - 1, 0), source.workers)
        elif source.with_workers:
            landmarks = [landmark for landmark in landmarks if landmark.get("entries")]
            plan = _plan_by_rounds(landmarks)
        else:
            ends = [0, *(landmark["to"] for landmark in landmarks)]
            gaps = {end: landmark["from"] for end, landmark in zip(ends, landmarks, strict=False)}
            plan = ReadPlan(gaps, before_index=self._generator_restorer(landmarks))
        reader = self._open(plan)
        # If the data's values changed during the pass, only its first batch can be made again.
        # The saved values are set afterwards, so the batches to come are right.
        is_same = _all_match(reader, landmarks[:1] if self._values_have_changed() else landmarks)
        reader.read_to(self._saved["taken"])
        return reader, is_same

    def _values_have_changed(self) -> bool:
        if self._source.with_workers or "values" not in self._saved:
            return False
        return not same_batch(self._saved["values"], fingerprint(self._pass["values"]), True)

    def _generator_restorer(self, landmarks: list[Landmark]) -> Callable[[int], None]:
        states = {landmark["from"]: landmark["rng"] for landmark in landmarks if "rng" in landmark}

        def restore(position: int) -> None:
            if position in states:
                self._feed.all_generators.restore(states.pop(position))

        return restore

    def _by_entry(self, start: int, entry: RoundStart) -> tuple[Reader, bool]:
        """Start the workers of a stream from their saved states."""
        reader = self._open(ReadPlan({0: start}, jumps_between([(0, entry)])))
        if start:
            return reader, _all_match(reader, [c for c in self._landmarks if c["to"] > start])
        with self._countdown.following(reader, self._epoch, self._saved["taken"]):
            return reader, _all_match(reader, self._landmarks)

    def _by_state(self, first: Landmark) -> tuple[Reader, bool]:
        """Load the state that the data had before a window, and read on from there."""
        feed, source = self._feed, self._source
        landmarks = [landmark for landmark in self._landmarks if landmark["from"] >= first["from"]]
        # A dataset's state holds no position, so its loader's sampler must skip.
        if source.is_indexed and not has_state(source.inner):
            plan = ReadPlan({0: first["from"]}, before_index=self._generator_restorer(landmarks))
            reader = self._open(plan, first["loader"])
            return reader, _all_match(reader, landmarks)
        reader = self._open(None, first["loader"], gaps={0: first["from"]})
        feed.own_generators.restore(first["rng"])
        # Unless this window drew from the global generators, leave them as the pass began: a
        # stream may first draw its order again.
        drew = bool(
            Generators.differing(first["rng_after"], first["rng"])
            - feed.own_generators.named.keys()
        )
        if drew:
            feed.global_generators.restore(first["rng"])
        is_same = reader.matches(first)
        moved = feed.all_generators.drawn_since(first["rng_after"])
        is_same &= not (moved if drew else moved & feed.own_generators.named.keys())
        # Release 0.1.0 noted this state much earlier in the pass, and saved the last one too.
        if is_same and "seek" not in self._saved and self._may_load_last_state():
            return self._open(None, self._last_state), True
        for landmark in landmarks[1:]:
            is_same &= feed.matches_with_generators(reader, landmark)
        return reader, is_same

    def _may_load_last_state(self) -> bool:
        """After the last batch, a position may have wrapped around. A DataLoader's has not."""
        feed = self._feed
        return self._saved["taken"] != length(feed.data) or isinstance(feed.given, DataLoader)

    def _open(
        self,
        plan: ReadPlan | None,
        state: States | None = None,
        gaps: dict[int, int] | None = None,
    ) -> Reader:
        feed, source, passes = self._feed, self._source, self._saved["passes"]
        if plan is not None and source.persistent:
            forget_workers(source.persistent[0])
            if self._pass["warm"]:
                # Workers keep the seed, and the copy of the dataset, of the pass that started them.
                feed.set_epoch(self._epoch - len(passes) + 1)
                feed.go_back_to(passes[0])
                start_workers(source, plan)
        feed.set_epoch(self._epoch)
        if state is not None and source.within_pass is not None:
            source.within_pass.load_state_dict(deepcopy(state))
        if (plan.gaps if plan else gaps or {}).get(0):
            source.announce_seek(self.stride)
        return feed.reopen(self._pass, plan, gaps)


def _all_match(reader: Reader, landmarks: list[Landmark]) -> bool:
    """Read through every landmark, even after one that differs."""
    return sum(map(reader.matches, landmarks)) == len(landmarks)


def _plan_without_landmarks(position: int, workers: int) -> ReadPlan:
    if not workers:
        return ReadPlan({0: position})
    entry: RoundStart = {"counts": [position // workers] * workers, "reports": [None] * workers}
    return _plan_by_rounds([{"entries": [entry]}])


def _plan_by_rounds(landmarks: list[Landmark]) -> ReadPlan:
    """Read the whole round of each landmark, so that each batch goes to the same worker again."""
    gaps, stops, turn = {}, [], 0
    for landmark in landmarks:
        entry: RoundStart = landmark["entries"][0]
        workers, wanted = len(entry["counts"]), entry["counts"][0]
        if wanted >= turn:
            gaps[turn * workers] = wanted * workers
            stops.append((turn, entry))
            turn = wanted + 1
    return ReadPlan(gaps, jumps_between(stops))
