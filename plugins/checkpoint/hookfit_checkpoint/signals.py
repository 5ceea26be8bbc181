"""Delaying a signal until the run is saved, in this process and in its DataLoader workers."""

import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from hookfit.toolkit import find_inside

_HELD = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)
]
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
        for number in _HELD if _in_main_thread() else ():
            # None means a handler that C code installed, which Python could not restore.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child has inherited the handler.
            if get_worker_info() is None:
                self._pass_on(number)
        elif self._is_over:
            self._pass_on(number)
        elif self.pending is None:
            self.pending = signal.Signals(number)
            self._ignore_dead_workers()
            if number == signal.SIGINT and self._announces:
                with suppress(OSError):
                    os.write(2, _NOTICE)  # Not print(): the signal may have interrupted one.
        elif number == signal.SIGINT:
            self.interrupted_twice = True
            self.pending = None if self.pending == number else self.pending
            self._pass_on(number)

    def _ignore_dead_workers(self) -> None:
        # If the signal killed a worker, torch's SIGCHLD handler would raise, even during the save.
        child = getattr(signal, "SIGCHLD", None)
        if child and getattr(signal.getsignal(child), "__module__", "").startswith("torch."):
            self._previous[child] = signal.signal(child, self._ignore)

    def _ignore(self, number: int, frame: FrameType | None) -> None:
        pass

    def _restore_handler(self, number: int) -> None:
        earlier = self._previous.get(number, signal.SIG_DFL)
        # The earlier handler may be that of another run, which has ended since. Skip those.
        while isinstance(other := getattr(earlier, "__self__", None), Signals) and other._is_over:
            earlier = other._previous[number]
        signal.signal(number, earlier)

    def _pass_on(self, number: int) -> None:
        self._restore_handler(number)
        signal.raise_signal(number)

    def _release(self) -> None:
        self._released = True
        for number in list(self._previous) if _in_main_thread() else ():
            if signal.getsignal(number) in (self._handle, self._ignore):
                self._restore_handler(number)
        pending, self.pending = self.pending, None
        if pending is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            signal.raise_signal(pending)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def make_workers_ignore_signals(data: object) -> Iterator[Callable[[], object]]:
    """Make the DataLoader workers in `data` ignore the held signals. Yields cleanups to undo it.

    Job schedulers signal the whole process group, but the current step or validation still needs
    the workers' batches before the run can be saved.
    """
    for loader in find_inside(data, DataLoader).values() if _in_main_thread() else ():
        if loader.num_workers and not isinstance(loader.worker_init_fn, _IgnoreSignals):
            loader.worker_init_fn = init = _IgnoreSignals(loader.worker_init_fn)
            # At exit, multiprocessing sends its children SIGTERM and waits for them. Finalize
            # undoes this before that happens, even if the run was never finished.
            yield multiprocessing.util.Finalize(None, init.undo, (loader,), exitpriority=0)


class _IgnoreSignals:
    """A `worker_init_fn` that ignores the held signals for as long as the run lasts."""

    def __init__(self, original: Callable[[int], None] | None) -> None:
        self.original = original
        # In shared memory, so that workers that are already running see `undo`.
        self.active = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()

    def __call__(self, worker_id: int) -> None:
        for number in _HELD:
            signal.signal(number, self._handle)
        if self.original is not None:
            self.original(worker_id)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and not self.active:
            os._exit(0)  # As torch's own handler does when the parent ends a worker.

    def undo(self, loader: DataLoader[Any]) -> None:
        self.active.fill_(False)
        if loader.worker_init_fn is self:
            loader.worker_init_fn = self.original
