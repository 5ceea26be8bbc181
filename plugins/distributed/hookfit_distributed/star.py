"""Adding a few numbers over the processes of one machine.

The engine does this two or more times a step. gloo passes each message between threads, which
takes about four times as long as a Unix socket that the calling thread reads itself.
"""

import os
import socket
import struct
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

_COUNT = struct.Struct("q")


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
                if _read(link, _COUNT.size) != count:
                    raise RuntimeError(
                        "The processes called world.sum with tensors of different sizes. Each "
                        "must make the same calls in the same order."
                    )
                theirs = numbers.unpack(_read(link, numbers.size))
                values = [a + b for a, b in zip(values, theirs, strict=True)]
            for link in self._links:
                link.sendall(numbers.pack(*values))
        except OSError as error:
            raise RuntimeError(
                f"Another process has ended or does not answer ({error}). If it failed, its own "
                "error is the cause. If it is only slow, pass a larger timeout_s=."
            ) from None
        return values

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


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionError("connection closed")
        data += more
    return data
