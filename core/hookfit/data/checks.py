"""What is noted about a pass, so that a resume can tell whether it gets the same batches."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

from hookfit.data.source import Source
from hookfit.data.workers import Entry, Mailbox
from hookfit.tensors import rng
from hookfit.tensors.fingerprint import Fingerprint, fingerprint
from hookfit.values.types import Batch, StateDict

# What is known of one window of a pass:
#   "from", "to"  how many batches had been read before it and after it
#   "marks"       the fingerprint of its last batch
#   "late"        True if that was taken after the step, when hooks may have edited the batch
#   "rng"         where needed, the generators' states before it
#   "loader"      the data's own state before it; "rng_after" then has the generators after it
#   "entries"     with workers, the starts of rounds from which its last batch can be reached
Check = StateDict

_RECENT = 8
_WIDEST_GAP = 32  # The most windows between two notes of the data's own state.


class Checks:
    """Checks a pass's first window, the latest of windows 2, 5, 14, 41 and so on, and the last.

    If the data has a state of its own, it also notes that state every few windows.

    Attributes:
        next_due: The number of the next window that must be read through `read`.
        draws: Whether fetching a batch has been seen to draw random numbers in this process.
        mailbox: The reports of this pass's workers, if it has any.
    """

    def __init__(self, source: Source, devices: rng.Devices, generators: rng.Generators) -> None:
        self._source, self._devices, self._generators = source, devices, generators
        self.mailbox: Mailbox | None = None
        self.draws = False
        self._edited = False  # Whether hooks change batches in place.
        self._rng_before: StateDict | None = None  # Set while a window is being fetched.
        self.start([])

    def start(self, saved: list[Check]) -> None:
        """Begin a pass, or go on with one for which these checks were saved."""
        self._sparse = saved[:1]
        self._with_state = [check for check in saved if "loader" in check][-2:]
        self._recent = saved[-_WIDEST_GAP:]
        self.next_due = self._next_sparse = self._next_state = 0

    def read(
        self, batches: Iterator[Batch], count: int, number: int, taken: int, latest: list[Batch]
    ) -> list[Batch]:
        """Read window `number` and check it. `latest` is the window before, up to `taken`."""
        source = self._source
        # If hooks edit batches in place, a fingerprint taken at the save would be too late.
        if number == 2 and self._recent and self._recent[-1]["to"] == taken:
            marks = self._recent[-1].get("marks")
            self._edited |= isinstance(marks, Fingerprint) and marks.was_edited(latest[-1])
        is_sparse = number >= self._next_sparse
        check: Check = {"from": taken}
        if source.within_pass is not None and number >= self._next_state:
            self._next_state = number + min(1 + number // 4, _WIDEST_GAP)
            if taken and (state := source.within_pass.state_dict()) is not None:
                check["loader"] = deepcopy(state)
        is_due = is_sparse or "loader" in check
        # Data that draws from the global generators shares them with dropout. To load this batch
        # again without running the model, a resume needs their states from just before it.
        # To load it without the batches before it, it needs the data's own generators too.
        own = self._generators if source.is_indexed and not source.with_workers else {}
        if taken and (is_due or self.draws):
            check["rng"] = rng.capture(
                self._devices, self._generators if "loader" in check else own
            )
        self._rng_before = check.get("rng")
        window = list(islice(batches, count))
        self._rng_before = None
        if not window:
            return window

        check["to"] = taken + len(window)
        if "loader" in check:
            check["rng_after"] = rng.capture(self._devices, self._generators)
            self._with_state = [*self._with_state[-1:], check]
        if is_due and taken and not self.draws:
            self.draws = rng.moved_since(check["rng"], self._devices, own)
        # A shuffle buffer that is replayed wrongly may still yield one right batch. Check several.
        several = self.draws and source.has_custom_iter
        if is_due or self._edited or several:
            check["marks"] = Fingerprint(window[-1])
        if is_sparse:
            self._next_sparse = 3 * number - 1
            self._sparse = [*self._sparse[:1], self._with_entries(check)]
        kept = 1 if not several else _RECENT if source.within_pass is None else _WIDEST_GAP
        self._recent = [*self._recent, check][-kept:]
        upcoming = self._next_sparse if source.within_pass is None else self._next_state
        self.next_due = 0 if self.draws or self._edited else min(upcoming, self._next_sparse)
        return window

    def undo_failed_read(self) -> None:
        if self._rng_before is not None:
            rng.restore(self._rng_before, self._devices)

    def saved(self, data: object, taken: int, latest: list[Batch]) -> list[Check]:
        """The checks as plain values, in order. The last is of the `latest` window."""
        checks = {each["to"]: each for each in (*self._with_state, *self._recent, *self._sparse)}
        if latest:
            last = checks.get(taken, {"from": taken - len(latest), "to": taken})
            if "marks" not in last:
                last = {**last, "marks": fingerprint(latest[-1]), "late": True}
            checks[taken] = self._with_entries(last)
        found = [_plain(checks[end]) for end in sorted(checks) if "marks" in checks[end]]
        if not isinstance(data, (list, tuple)):
            return found
        return [  # A list keeps in-place edits to its batches, so compare the edited batches.
            {**check, "marks": fingerprint(data[check["to"] - 1]), "late": False}
            for check in found
            if check["to"] <= len(data)
        ]

    def _with_entries(self, check: Check) -> Check:
        if self.mailbox is None or "entries" in check or not (stride := self._source.stride):
            return check
        return {**check, "entries": _entries(self.mailbox, self._source, check["to"], stride)}


def _entries(mailbox: Mailbox, source: Source, end: int, stride: int) -> list[Entry]:
    """The entries from which batch `end` can be read again."""
    if mailbox.keeps_samples:
        return []
    if source.is_indexed:
        return [mailbox.entry(counts) for counts in islice(mailbox.entries(end), 1)]
    # Leave a whole round to be read: a worker whose stream has ended may start it again when it
    # loads its state, and that shows only as a shift of the later batches.
    earlier = islice(mailbox.entries((end - 1) * stride + 1), 1, None)
    usable = (counts for counts in earlier if any(counts) and sum(counts) % stride == 0)
    # Processes that share a stream need the same entry, and one may be a batch behind: keep two.
    found = map(mailbox.entry, islice(usable, 1 if stride == 1 else 2))
    entries = [each for each in found if _has_dataset_states(each)]
    if source.persistent:  # From the start of this pass, there is no need to repeat earlier ones.
        entries.append(mailbox.entry([0] * source.workers))
    return entries


def _has_dataset_states(entry: Entry) -> bool:
    pairs = zip(entry["counts"], entry["reports"], strict=True)
    return all(not count or (report and report["dataset"] is not None) for count, report in pairs)


def _plain(check: Check) -> Check:
    marks = check["marks"]
    return {**check, "marks": marks.marks()} if isinstance(marks, Fingerprint) else check
