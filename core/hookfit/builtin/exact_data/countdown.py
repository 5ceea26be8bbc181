"""Showing how far a replay has come, and saying how long it will take."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from hookfit import State
from hookfit.builtin.exact_data.reader import Reader

_MEASURED_S = 2.0  # How long to watch a replay before saying how long it will take.
_WORTH_SAYING_S = 5.0


class Countdown:
    """Follows the replay of `total` batches, over one pass or several."""

    def __init__(self, state: State, total: int) -> None:
        self._state, self._total = state, total
        self._done, self._began, self._owes_estimate = 0, 0.0, True

    @contextmanager
    def following(self, reader: Reader, epoch: int, batches: int) -> Iterator[None]:
        with self._state.progress_bar(f"Replaying the data of epoch {epoch}", batches) as show:
            reader.on_batch = partial(self._count, show)
            yield
        reader.on_batch = None

    def _count(self, show: Callable[[int], None], read: int) -> None:
        show(read)
        now = perf_counter()
        self._done += 1
        if self._done == 1:  # The first batch's time includes the start of any workers.
            self._began = now
        elif self._owes_estimate and now - self._began >= _MEASURED_S:
            self._owes_estimate = False
            left_s = (now - self._began) / (self._done - 1) * (self._total - self._done)
            if left_s >= _WORTH_SAYING_S:
                left = f"{left_s:.0f} seconds" if left_s < 120 else f"{left_s / 60:.0f} minutes"
                self._state.print(
                    f"To resume exactly, {self._total:,} batches are loaded again, which will take "
                    f"about {left} more. To go on at once, but not exactly, pass "
                    "restore=Restore(replay=False).",
                    file=sys.stderr,
                )
