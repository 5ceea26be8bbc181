"""What is noted about a pass, so that a resume can tell whether it gets the same batches."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

from hookfit import Batch
from hookfit.builtin.exact_data.saved import Landmark, RoundStart, States
from hookfit.builtin.exact_data.source import Source
from hookfit.builtin.exact_data.workers import WorkerReports
from hookfit.builtin.fingerprint import Fingerprint, fingerprint
from hookfit.toolkit import Generators

_RECENT = 8
_WIDEST_GAP = 32  # The most windows between two notes of the data's own state.


class Landmarks:
    """Notes a pass's first window, the latest of windows 2, 5, 14, 41 and so on, and the last.

    If the data has a state of its own, it also notes that state every few windows.

    Attributes:
        next_due: The number of the next window that must be read through `read`.
        draws: Whether fetching a batch has been seen to draw random numbers in this process.
        reports: The reports of this pass's workers, if it has any.
    """

    def __init__(self, source: Source, global_ones: Generators, all_ones: Generators) -> None:
        self._source, self._global_generators, self._all_generators = source, global_ones, all_ones
        self.reports: WorkerReports | None = None
        self.draws = False
        self._edited = False  # Whether hooks change batches in place.
        self._rng_before: States | None = None  # Set while a window is being fetched.
        self.start([])

    def start(self, saved: list[Landmark]) -> None:
        """Begin a pass, or go on with one for which these landmarks were saved."""
        self._sparse = saved[:1]
        self._with_state = [landmark for landmark in saved if "loader" in landmark][-2:]
        self._recent = saved[-_WIDEST_GAP:]
        self.next_due = self._next_sparse = self._next_state = 0

    def read(
        self, batches: Iterator[Batch], count: int, number: int, taken: int, latest: list[Batch]
    ) -> list[Batch]:
        """Read window `number` and note it. `latest` is the window before, up to `taken`."""
        source = self._source
        # If hooks edit batches in place, a fingerprint taken at the save would be too late.
        if number == 2 and self._recent and self._recent[-1]["to"] == taken:
            marks = self._recent[-1].get("marks")
            self._edited |= isinstance(marks, Fingerprint) and marks.was_edited(latest[-1])
        is_sparse = number >= self._next_sparse
        landmark: Landmark = {"from": taken}
        if source.within_pass is not None and number >= self._next_state:
            self._next_state = number + min(1 + number // 4, _WIDEST_GAP)
            if taken and (state := source.within_pass.state_dict()) is not None:
                landmark["loader"] = deepcopy(state)
        is_due = is_sparse or "loader" in landmark
        # Data that draws from the global generators shares them with dropout. To load this batch
        # again without running the model, a resume needs their states from just before it.
        # To load it without the batches before it, it needs the data's own generators too.
        can_skip = source.is_indexed and not source.with_workers
        needed = self._all_generators if can_skip else self._global_generators
        if taken and (is_due or self.draws):
            landmark["rng"] = (self._all_generators if "loader" in landmark else needed).capture()
        self._rng_before = landmark.get("rng")
        window = list(islice(batches, count))
        self._rng_before = None
        if not window:
            return window

        landmark["to"] = taken + len(window)
        if "loader" in landmark:
            landmark["rng_after"] = self._all_generators.capture()
            self._with_state = [*self._with_state[-1:], landmark]
        if is_due and taken and not self.draws:
            self.draws = bool(needed.drawn_since(landmark["rng"]))
        # A shuffle buffer that is replayed wrongly may still yield one right batch. Note several.
        several = self.draws and source.has_custom_iter
        if is_due or self._edited or several:
            landmark["marks"] = Fingerprint(window[-1])
        if is_sparse:
            self._next_sparse = 3 * number - 1
            self._sparse = [*self._sparse[:1], self._with_entries(landmark)]
        kept = 1
        if several:
            kept = _RECENT if source.within_pass is None else _WIDEST_GAP
        self._recent = [*self._recent, landmark][-kept:]
        upcoming = self._next_sparse if source.within_pass is None else self._next_state
        self.next_due = 0 if self.draws or self._edited else min(upcoming, self._next_sparse)
        return window

    def undo_failed_read(self) -> None:
        if self._rng_before is not None:
            self._global_generators.restore(self._rng_before)

    def saved(self, data: object, taken: int, latest: list[Batch]) -> list[Landmark]:
        """The landmarks as plain values, in order. The last is of the `latest` window."""
        landmarks = {
            landmark["to"]: landmark
            for landmark in (*self._with_state, *self._recent, *self._sparse)
        }
        if latest:
            last = landmarks.get(taken, {"from": taken - len(latest), "to": taken})
            if "marks" not in last:
                last = {**last, "marks": fingerprint(latest[-1]), "late": True}
            landmarks[taken] = self._with_entries(last)
        found = [_plain(landmarks[end]) for end in sorted(landmarks) if "marks" in landmarks[end]]
        if not isinstance(data, (list, tuple)):
            return found
        return [  # A list keeps in-place edits to its batches, so compare the edited batches.
            {**landmark, "marks": fingerprint(data[landmark["to"] - 1]), "late": False}
            for landmark in found
            if landmark["to"] <= len(data)
        ]

    def _with_entries(self, landmark: Landmark) -> Landmark:
        if self.reports is None or "entries" in landmark or not (stride := self._source.stride):
            return landmark
        return {**landmark, "entries": _entries(self.reports, self._source, landmark["to"], stride)}


def _entries(reports: WorkerReports, source: Source, end: int, stride: int) -> list[RoundStart]:
    """The entries from which batch `end` can be read again."""
    if reports.keeps_samples:
        return []
    if source.is_indexed:
        return [reports.entry(counts) for counts in islice(reports.entries(end), 1)]
    # Start at least one batch per worker short of `end`. A worker whose stream had ended may start
    # it again when it loads its state, and only reading on through its turn reveals that.
    earlier = islice(reports.entries((end - 1) * stride + 1), 1, None)
    usable = (counts for counts in earlier if any(counts) and sum(counts) % stride == 0)
    # Processes that share a stream need the same entry, and one may be a batch behind: keep two.
    found = map(reports.entry, islice(usable, 1 if stride == 1 else 2))
    entries = [entry for entry in found if _has_dataset_states(entry)]
    if source.persistent:  # From the start of this pass, there is no need to repeat earlier ones.
        entries.append(reports.entry([0] * source.workers))
    return entries


def _has_dataset_states(entry: RoundStart) -> bool:
    pairs = zip(entry["counts"], entry["reports"], strict=True)
    return all(not count or (report and report["dataset"] is not None) for count, report in pairs)


def _plain(landmark: Landmark) -> Landmark:
    marks = landmark["marks"]
    return {**landmark, "marks": marks.marks()} if isinstance(marks, Fingerprint) else landmark
