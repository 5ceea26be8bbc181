"""Showing how far a replay has come, and saying how long it will take."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from hookfit.data.reader import Reader
from hookfit.report.progress import Progress, duration

_MEASURED_S = 2.0  # How long to watch a replay before saying how long it will take.
_WORTH_SAYING_S = 5.0


class Countdown:
    """Follows the replay of `total` batches, over one pass or several.

    Args:
        speaks: Whether this process prints the estimate, which it does even without a bar.
    """

    def __init__(self, progress: Progress, total: int, speaks: bool) -> None:
        self._progress, self._total, self._owes_estimate = progress, total, speaks
        self._done, self._began = 0, 0.0

    @contextmanager
    def following(self, reader: Reader, epoch: int, batches: int) -> Iterator[None]:
        reader.on_batch = self._show
        with self._progress.aside(f"Replaying the data of epoch {epoch}", batches):
            yield
        reader.on_batch = None

    def _show(self, read: int) -> None:
        now = perf_counter()
        if now > self._progress.next_redraw:
            self._progress.show(read, None)
        self._done += 1
        if self._done == 1:  # The first batch's time includes the start of any workers.
            self._began = now
        elif self._owes_estimate and now - self._began >= _MEASURED_S:
            self._owes_estimate = False
            left = (now - self._began) / (self._done - 1) * (self._total - self._done)
            if left >= _WORTH_SAYING_S:
                self._progress.write(
                    f"To resume exactly, {self._total:,} batches are loaded again, which will take "
                    f"about {duration(left)} more. To go on at once, but not exactly, pass "
                    "restore=Restore(replay=False)."
                )
