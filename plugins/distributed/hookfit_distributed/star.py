"""Exchanging small messages between the processes of one machine.

The engine does this two or more times a step. gloo passes each message between threads, which
takes about four times as long as a Unix socket that the calling thread reads itself.
"""

import os
import select
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

Swap = Callable[[bytearray, bytearray], None]

_COUNT = struct.Struct("q")
_AWAKE_S = 0.005  # How long a process waits for a message before it goes to sleep.
_LONGEST_POLL_MS = 2**31 - 1  # The most that poll takes, which is 24 days.


class Star:
    """Sockets with rank 0 at the centre. Rank 0 has a link to each other rank, in rank order."""

    def __init__(self, rank: int, links: list[socket.socket]) -> None:
        self._rank, self._links = rank, links

    def sum(self, values: list[float]) -> list[float]:
        numbers = struct.Struct(f"{len(values)}d")
        count = _COUNT.pack(len(values))
        try:
            if self._rank:
                self._links[0].sendall(count + numbers.pack(*values))
                return list(numbers.unpack(_read(self._links[0], numbers.size)))
            for link in self._links:
                _expect(link, count)
                theirs = numbers.unpack(_read(link, numbers.size))
                values = [a + b for a, b in zip(values, theirs, strict=True)]
            for link in self._links:
                link.sendall(numbers.pack(*values))
        except OSError as error:
            raise _no_answer(error) from None
        return values

    def swap(self, mine: bytearray, theirs: bytearray) -> None:
        """Between two processes: send `mine`, and fill `theirs` with what the other one sends."""
        (link,) = self._links
        count = _COUNT.pack(-len(mine))  # Negative, so that it cannot be taken for a call of sum.
        unsent, unread = memoryview(mine), memoryview(theirs)
        try:
            link.sendall(count)
            _expect(link, count)
            # Both directions at once, because the socket may not hold a whole message.
            while unsent or unread:
                ready = _wait(link, to_read=bool(unread), to_send=bool(unsent))
                if unsent and ready != select.POLLIN:
                    unsent = unsent[link.send(unsent) :]
                if unread and ready != select.POLLOUT:
                    unread = unread[_receive(link, unread) :]
        except OSError as error:
            raise _no_answer(error) from None

    def close(self) -> None:
        for link in self._links:
            link.close()


def connect(rank: int, gather: Callable[[Any], list[Any]], timeout_s: float) -> Star | None:
    """Connect every process to a socket of rank 0's. If any cannot reach it, all get None."""
    with ExitStack() as setup:
        own = path = None
        with suppress(OSError, AttributeError):  # No folder to write in, or no Unix sockets.
            own = setup.enter_context(socket.socket(socket.AF_UNIX))
            own.settimeout(timeout_s)
            if rank == 0:
                folder = setup.enter_context(tempfile.TemporaryDirectory(prefix="hookfit-"))
                own.bind(name := os.path.join(folder, "sum"))
                own.listen(socket.SOMAXCONN)
                path = name
        path, *others = gather(path)
        reached = rank == 0
        if rank and own and path:
            with suppress(OSError):
                own.connect(path)
                own.sendall(_COUNT.pack(rank))
                reached = True
        if not all(gather(reached)) or own is None:
            return None
        links = [own.dup()] if rank else [own.accept()[0] for _ in others]
        for link in links:
            link.settimeout(timeout_s)
        if rank == 0:  # Sorted by rank, so that sums round the same way in every run.
            links.sort(key=lambda link: _COUNT.unpack(_read(link, _COUNT.size)))
        return Star(rank, links)


def _no_answer(error: OSError) -> RuntimeError:
    return RuntimeError(
        f"Another process has ended or does not answer ({error}). If it failed, its own "
        "error is the cause. If it is only slow, pass a larger timeout_s=."
    )


def _expect(link: socket.socket, count: bytes) -> None:
    if _read(link, _COUNT.size) != count:
        raise RuntimeError(
            "The processes called world.sum with tensors of different sizes. Each must make the "
            "same calls in the same order."
        )


def _read(link: socket.socket, size: int) -> bytearray:
    unread = memoryview(data := bytearray(size))
    while unread:
        _wait(link, to_read=True)
        unread = unread[_receive(link, unread) :]
    return data


def _receive(link: socket.socket, into: memoryview) -> int:
    if not (size := link.recv_into(into)):
        raise ConnectionError("connection closed")
    return size


def _wait(link: socket.socket, *, to_read: bool, to_send: bool = False) -> int:
    """Wait until the link is ready or closed, and return the events of `select.poll`.

    It stays awake at first, since the answer usually comes within microseconds. A process that
    sleeps gives up its core, and getting the core back can take longer than a small model's step.
    """
    poller = select.poll()
    poller.register(link, select.POLLIN * to_read | select.POLLOUT * to_send)
    sleep_at = time.perf_counter() + _AWAKE_S
    while not (ready := poller.poll(0)) and time.perf_counter() < sleep_at:
        os.sched_yield()  # The sender, or a loader's worker, may need this core.
    timeout_ms = min(1000 * (link.gettimeout() or 0), _LONGEST_POLL_MS)
    if not (ready := ready or poller.poll(timeout_ms)):
        raise TimeoutError("timed out")
    return ready[0][1]
