"""Holding a signal back until the run is saved, in this process and in its loaders' workers."""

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
        add_cleanup: The run's. A held signal ends the process, so call this before others add
            theirs.

    Attributes:
        pending: The signal that is held back.
        hurried: Whether a second Ctrl-C has come.
    """

    def __init__(self, add_cleanup: Callable[[Callable[[], object]], None]) -> None:
        self.pending: signal.Signals | None = None
        self.hurried = False
        self._earlier: dict[int, Any] = {}
        self._pid = os.getpid()
        self._announces = self._released = False
        add_cleanup(release := self._release)
        self._run_holds = weakref.ref(release)

    @property
    def _is_over(self) -> bool:
        """True also for a run that was dropped without `finish`."""
        return self._released or self._run_holds() is None

    def hold(self, announce: bool) -> None:
        self._announces = announce
        for number in _HELD if _in_main_thread() else ():
            # None is a handler from outside Python, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._handle)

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
                    os.write(2, _NOTICE)  # print() may be the very call that was interrupted.
        elif number == signal.SIGINT:
            self.hurried = True
            self.pending = None if self.pending == number else self.pending
            self._pass_on(number)

    def _ignore_dead_workers(self) -> None:
        # Workers that the signal has killed make torch's handler raise anywhere, even in a save.
        child = getattr(signal, "SIGCHLD", None)
        if child and getattr(signal.getsignal(child), "__module__", "").startswith("torch."):
            self._earlier[child] = signal.signal(child, self._ignore)

    def _ignore(self, number: int, frame: FrameType | None) -> None:
        pass

    def _put_back(self, number: int) -> None:
        earlier = self._earlier.get(number, signal.SIG_DFL)
        # Runs of one process need not end in the order that they began in.
        while isinstance(other := getattr(earlier, "__self__", None), Signals) and other._is_over:
            earlier = other._earlier[number]
        signal.signal(number, earlier)

    def _pass_on(self, number: int) -> None:
        self._put_back(number)
        signal.raise_signal(number)

    def _release(self) -> None:
        self._released = True
        for number in list(self._earlier) if _in_main_thread() else ():
            if signal.getsignal(number) in (self._handle, self._ignore):
                self._put_back(number)
        pending, self.pending = self.pending, None
        if pending is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            signal.raise_signal(pending)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def shield_workers(data: Any) -> Iterator[Callable[[], object]]:
    """Let the workers of `data` outlast a signal to the whole group. Yields what undoes that.

    The step or the validation that is under way needs their batches to reach a save.
    """
    for loader in find_inside(data, DataLoader).values() if _in_main_thread() else ():
        if loader.num_workers and not isinstance(loader.worker_init_fn, _Shield):
            loader.worker_init_fn = shield = _Shield(loader.worker_init_fn)
            # At exit multiprocessing ends its children with SIGTERM and waits for them, so the
            # shield must drop before that, even in a run that was never finished.
            yield multiprocessing.util.Finalize(None, shield.drop, (loader,), exitpriority=0)


class _Shield:
    """A `worker_init_fn` that ignores the held signals for as long as the run lasts."""

    def __init__(self, original: Callable[[int], None] | None) -> None:
        self.original = original
        self.raised = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()

    def __call__(self, worker_id: int) -> None:
        for number in _HELD:
            signal.signal(number, self._handle)
        if self.original is not None:
            self.original(worker_id)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and not self.raised:
            os._exit(0)  # As torch's own handler does when the parent ends a worker.

    def drop(self, loader: DataLoader[Any]) -> None:
        self.raised.fill_(False)
        if loader.worker_init_fn is self:
            loader.worker_init_fn = self.original
