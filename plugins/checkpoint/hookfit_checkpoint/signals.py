"""Delaying a signal, or torch's error about a dead DataLoader worker, until the run is saved."""

import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

HELD = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
_SIGCHLD = getattr(signal, "SIGCHLD", None)  # Windows has none.
_CHECK_AGAIN_S = 0.5
_NOTICE = b"\nSaving once this step is done. Press Ctrl-C again to stop at once.\n"


class Signals:
    """Notes the first signal that arrives after `hold`, and passes it on when the run ends.

    Args:
        add_cleanup: `state.add_cleanup`. The cleanup that is added passes the signal on, which
            may end the process, so it must run after all others.

    Attributes:
        pending: The signal that is held back.
        interrupted_twice: Whether Ctrl-C was pressed a second time.
    """

    def __init__(self, add_cleanup: Callable[[Callable[[], object]], None]) -> None:
        self.pending: signal.Signals | None = None
        self.interrupted_twice = False
        self._previous: dict[int, Any] = {}
        self._worker_error: str | None = None
        self._pid = os.getpid()
        self._announces = self._released = False
        add_cleanup(release := self._release)
        # Only the run refers to `release`, so this reference dies if the run is dropped.
        self._cleanup = weakref.ref(release)

    @property
    def _is_over(self) -> bool:
        """Whether the run has ended, or was dropped without `finish`."""
        return self._released or self._cleanup() is None

    def hold(self, announce: bool) -> None:
        """Install the handlers. With `announce`, a first Ctrl-C prints what will happen."""
        self._announces = announce
        for number in HELD if in_main_thread() else ():
            # None means a handler that C code installed, which Python could not restore.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        self.hold_worker_errors()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child has inherited the handler.
            if get_worker_info() is None:
                self._pass_on(number)
        elif self._is_over:
            self._pass_on(number)
        elif self.pending is None:
            self.pending = signal.Signals(number)
            self.hold_worker_errors()  # The signal may have killed workers too.
            if number == signal.SIGINT and self._announces:
                with suppress(OSError):
                    os.write(2, _NOTICE)  # Not print(): the signal may have interrupted one.
        elif number == signal.SIGINT:
            self.interrupted_twice = True
            self.pending = None if self.pending == number else self.pending
            self._pass_on(number)

    def hold_worker_errors(self) -> None:
        """Wrap torch's SIGCHLD handler, if torch has installed it by now.

        When a DataLoader worker dies, that handler raises in whatever code is running. In the
        middle of a step or a save, that would lose all work since the last checkpoint.
        """
        if _SIGCHLD is None or _SIGCHLD in self._previous:
            return
        handler = _skip_ended_runs(signal.getsignal(_SIGCHLD), _SIGCHLD)
        if getattr(handler, "__module__", "").startswith("torch.") and in_main_thread():
            self._previous[_SIGCHLD] = handler
            signal.signal(_SIGCHLD, self._handle_child)

    def _handle_child(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except RuntimeError as error:
            if self._is_over:
                raise
            self._worker_error = self._worker_error or str(error)
        if self._worker_error is None or self._is_over or os.getpid() != self._pid:
            return
        if _is_waiting_for_worker(frame):
            self.raise_worker_error()
        # The loader may wait for the dead worker later, and only a signal interrupts that.
        main = threading.main_thread().ident
        timer = threading.Timer(_CHECK_AGAIN_S, signal.pthread_kill, (main, number))
        timer.daemon = True
        timer.start()

    @property
    def reason(self) -> str | None:
        """Why the run should stop, if a signal or a worker's error is being held."""
        if self.pending:
            return self.pending.name
        return "a DataLoader worker died" if self._worker_error else None

    def raise_worker_error(self) -> None:
        """Raise torch's error about a dead worker, if one is being held."""
        message, self._worker_error = self._worker_error, None
        if message is not None:
            raise RuntimeError(message)

    def _restore_handler(self, number: int) -> None:
        signal.signal(number, _skip_ended_runs(self._previous.get(number, signal.SIG_DFL), number))

    def _pass_on(self, number: int) -> None:
        self._restore_handler(number)
        signal.raise_signal(number)

    def _release(self) -> None:
        self._released = True
        for number in list(self._previous) if in_main_thread() else ():
            if signal.getsignal(number) in (self._handle, self._handle_child):
                self._restore_handler(number)
        pending, self.pending = self.pending, None
        if pending is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            signal.raise_signal(pending)


def _skip_ended_runs(handler: Any, number: int) -> Any:
    """`handler`, or if it belongs to a run that has ended, the one that it replaced."""
    while isinstance(owner := getattr(handler, "__self__", None), Signals) and owner._is_over:
        handler = owner._previous[number]
    return handler


def _is_waiting_for_worker(frame: FrameType | None) -> bool:
    """Whether `frame` is inside the call in which a DataLoader waits for a worker's batch."""
    return any(each.f_code.co_name == "_try_get_data" for each, _ in traceback.walk_stack(frame))


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
