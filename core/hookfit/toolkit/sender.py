"""Sending things in order from a thread, to a service that may be slow or down."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 15.0


class Sender(Generic[T]):
    """Hands items to `send` in a background thread, in order, and tries again until it succeeds.

    Args:
        send: Gets every waiting item, oldest first, and returns how many of the first it has sent.
            If it raises, it gets the same items again after a pause.
        every_seconds: How long to collect items before the next call.
        slow_seconds: A call that takes longer than this counts as trouble.

    Example:
        def send(lines):
            requests.post(url, json=lines, timeout=10).raise_for_status()
            return len(lines)

        sender = Sender(send, every_seconds=5)
        sender.put("step 1 is done")
        unsent = sender.close(seconds=30)
    """

    def __init__(
        self, send: Callable[[list[T]], int], every_seconds: float = 0, slow_seconds: float = 30
    ) -> None:
        self._send, self._every_seconds, self._slow_seconds = send, every_seconds, slow_seconds
        self._items: list[T] = []
        self._changed = threading.Condition()
        self._is_hurried = self._is_closed = False
        self._error: str | None = None
        self._began: float | None = None
        # A daemon, so that a call which never returns cannot keep the process alive.
        threading.Thread(target=self._work, name="hookfit-sender", daemon=True).start()

    def put(self, *items: T) -> None:
        """Add items. This never waits for `send`."""
        with self._changed:
            self._items += items
            self._changed.notify_all()

    @property
    def waiting(self) -> int:
        """How many items have not been sent yet."""
        return len(self._items)

    @property
    def trouble(self) -> str | None:
        """Why sending is held up, or None if it is not."""
        began = self._began
        if began is not None and (seconds := time.monotonic() - began) > self._slow_seconds:
            return f"no answer for {seconds:.0f} seconds"
        return self._error

    def flush(self, seconds: float) -> None:
        """Send without further pause, and wait at most `seconds` until nothing is waiting."""
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._items, seconds)
            finally:
                self._is_hurried = False

    def close(self, seconds: float) -> list[T]:
        """Wait at most `seconds` for the waiting items, and return those that were not sent."""
        try:
            self.flush(seconds)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        return list(self._items)

    def _work(self) -> None:
        pause = retry_pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_hurried or self._is_closed, pause)
                self._changed.wait_for(lambda: self._items or self._is_closed)
                count = len(self._items)
            if self._is_closed:
                return
            if self._try_to_send(count):
                pause, retry_pause = self._every_seconds, 0.0
            else:
                # The pause has no jitter: drawing from `random` would change the training run.
                time.sleep(_SHORTEST_PAUSE_S)
                pause = retry_pause = min(2 * retry_pause + _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S)

    def _try_to_send(self, count: int) -> bool:
        while count > 0 and not self._is_closed:
            self._began = time.monotonic()
            try:
                done = self._send(self._items[:count])
            except Exception as error:
                self._error = str(error) or type(error).__name__
                return False
            finally:
                self._began = None
            self._error, count = None, count - done
            with self._changed:
                del self._items[:done]
                self._changed.notify_all()
        return True
