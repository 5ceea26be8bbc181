"""Long runs that take turns, so that a machine's drift falls on all of them alike.

Each run has its own process, since threads, precision and the allocator are set for a whole one.
"""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any


class Turns:
    """A run's clock, which stands still while the other runs have their turn."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._began: float | None = None
        self.seconds = 0.0

    def stop_clock(self) -> None:
        if self._began is not None:
            self.seconds += time.perf_counter() - self._began
        self._began = None

    def wait(self) -> None:
        """End this turn, and start the clock when the next one comes."""
        self.stop_clock()
        self._connection.send(None)
        self._connection.recv()
        self._began = time.perf_counter()


def _serve(run: Callable[[Turns], Any], connection: Connection) -> None:
    connection.recv()
    connection.send(run(Turns(connection)))


def take_turns(runs: Mapping[str, Callable[[Turns], Any]]) -> dict[str, Any]:
    """Call each function in a new process, and return their results. Only one runs at a time."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(["torch", "torch._dynamo", "hookfit_speed"])
    connections, processes, results = {}, [], {}
    for name, run in runs.items():
        connections[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(run, theirs), daemon=True))
        processes[-1].start()
        theirs.close()  # If the process dies, reading from it then raises EOFError.
    while waiting := [name for name in runs if name not in results]:
        for name in waiting:
            connections[name].send("go")
            if (result := connections[name].recv()) is not None:
                results[name] = result
    for process in processes:
        process.join()
    return {name: results[name] for name in runs}
