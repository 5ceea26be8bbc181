"""Waiting until gloo's threads have left the interpreter.

A gloo thread can still hold a collective's tensors after `wait()` has returned, and it takes the
GIL to release them. A DataLoader worker that is forked at that moment can inherit a held lock and
hang, as it does on Python 3.10. If the interpreter is shutting down, the process aborts.
"""

import atexit
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

# Something else may keep a reference, such as a tool that records collectives.
_LONGEST_WAIT_S = 0.5
_EXIT_PAUSE_S = 0.1


@contextmanager
def until_released(tensors: Sequence[Tensor]) -> Iterator[None]:
    """After a collective in the block, wait until gloo has released `tensors`.

    While C++ code holds a tensor, torch keeps one more reference to its Python object. The thread
    drops that reference while it holds the GIL, so the count shows when the thread is done.
    """

    def references() -> int:
        return sum(sys.getrefcount(each) for each in tensors if each.is_cpu)

    before = references()
    yield
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while references() > before and time.monotonic() < deadline:
        time.sleep(0)  # Lets the thread take the GIL.


@functools.cache
def pause_at_exit() -> None:
    """Pause before the process exits, for a script that has a sharded model.

    There is no condition to wait for here. FSDP and DTensor run collectives on tensors that they
    do not expose, also after the run, as in `get_weights`. `destroy_process_group` does not help:
    gloo joins its threads only when the last reference to the group goes, and the model's
    DeviceMesh keeps one.
    """
    atexit.register(time.sleep, _EXIT_PAUSE_S)
