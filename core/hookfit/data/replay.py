"""Coming back to a position by loading every batch before it again, without the model."""

from collections.abc import Callable
from copy import deepcopy
from time import perf_counter
from typing import TYPE_CHECKING

from hookfit.data.checks import Check
from hookfit.data.reader import Reader
from hookfit.report.progress import Progress, duration
from hookfit.values.types import StateDict

if TYPE_CHECKING:
    from hookfit.data.feed import Feed

_MEASURED_S = 2.0  # How long to watch a replay before saying how long it will take.
_WORTH_SAYING_S = 5.0


class Replay:
    """Reads the data again up to the position that `Feed.state_dict` saved.

    Starting a pass may exchange values with the other processes. So the number of passes that are
    started here must depend only on what all processes have in common.

    Args:
        anywhere: Tells whether a condition holds in any process whose passes start with ours.
        speaks: Whether this process prints.
    """

    def __init__(
        self,
        feed: "Feed",
        saved: StateDict,
        epoch: int,
        progress: Progress,
        anywhere: Callable[[bool], bool],
        speaks: bool,
    ) -> None:
        self._feed, self._saved, self._epoch = feed, saved, epoch
        self._progress, self._anywhere = progress, anywhere
        self._passes = saved["passes"] if feed.source.persistent else saved["passes"][-1:]
        self._total, self._done = sum(each["taken"] for each in self._passes), 0
        self._began: float | None = None
        self._owes_estimate = speaks
        self.reader = Reader()

    def run(self, checks: list[Check]) -> int | None:
        """Read up to the position. Return the number of a batch that differs."""
        *earlier, latest = self._passes
        # Persistent workers keep their generators between passes, so every pass is repeated.
        self.restart_workers(warm=self._passes[0]["warm"])
        for back, start in zip(range(len(earlier), 0, -1), earlier, strict=True):
            self._repeat(start, self._epoch - back, [])
        return self._repeat(latest, self._epoch, checks)

    def first_window(self, checks: list[Check]) -> int | None:
        """Read just one window, to see whether the data has changed."""
        self._total = checks[0]["to"] if checks else 1
        start = self._passes[-1] | {"taken": self._total, "exhausted": False}
        return self._repeat(start, self._epoch, checks[:1])

    def restart_workers(self, warm: bool) -> None:
        """Reset persistent workers. `warm` says that they were already running as the run began."""
        for loader in self._feed.source.persistent:
            if not warm:
                loader._iterator = None
            elif loader._iterator is None:
                iter(loader)

    def load(self, state: StateDict | None) -> bool:
        """Give the data a state from between two passes, if it takes one."""
        stateful = self._feed.source.between_passes
        if stateful is None or state is None:
            return False
        stateful.load_state_dict(deepcopy(state))
        return True

    def load_final_state(self) -> None:
        """Give the data the state that it had at the save, after its last pass."""
        latest, state = self._passes[-1], self._saved["keeper"]
        if self.load(state) and self._feed.source.within_pass is not None and latest["exhausted"]:
            # A loader restored at an epoch's end may yield one empty epoch. Consume it.
            if not self._open(latest, self._epoch).ends_at(0):
                self.load(state)

    def _open(self, start: StateDict, epoch: int) -> Reader:
        self.reader = Reader()  # End the old workers first.
        self._feed.set_epoch(epoch)
        self.reader = self._feed.reopen(start)
        return self.reader

    def _repeat(self, start: StateDict, epoch: int, checks: list[Check]) -> int | None:
        """Read a pass again as far as it went. Return the number of a batch that differs."""
        feed, taken = self._feed, start["taken"]
        # A loader that has loaded a state may first finish the previous pass, so try twice.
        for tries_left in reversed(range(1 + self.load(start["keeper"]))):
            reader = self._open(start, epoch)
            reader.on_batch = self._show
            with self._progress.aside(f"Replaying the data of epoch {epoch}", taken):
                failed = [c["to"] for c in checks if not feed.matches_with_generators(reader, c)]
                reader.read_to(taken)
                if start["exhausted"] and not reader.ends_at(taken) and checks:
                    failed.append(reader.read)
            first_failed = bool(checks) and checks[0]["to"] in failed
            is_wrong = (first_failed and feed.source.within_pass is not None) or (
                taken and not reader.read
            )
            if not (tries_left and self._anywhere(bool(is_wrong))):
                break
        self._done += taken
        return min(failed, default=None)

    def _show(self, read: int) -> None:
        now = perf_counter()
        if now > self._progress.next_redraw:
            self._progress.show(read, None)
        if self._began is None:  # The first batch includes the start of any workers.
            self._began = now
        elif self._owes_estimate and now - self._began >= _MEASURED_S:
            self._owes_estimate, done = False, self._done + read
            left = (now - self._began) / max(done - 1, 1) * (self._total - done)
            if left >= _WORTH_SAYING_S:
                self._progress.write(
                    f"To resume exactly, {self._total:,} batches are loaded again, which will take "
                    f"about {duration(left)} more. To go on at once, but not exactly, pass "
                    "restore=Restore(replay=False)."
                )
