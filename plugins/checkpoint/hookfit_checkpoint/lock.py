"""Keeping a second run out of a folder. The operating system frees the lock if a process dies.

It does not use filelock: 3.18 stays locked in forked DataLoader workers, and 4.7 needs Python 3.11.
"""

import errno
import gc
import os
import sys
import warnings
import weakref
from pathlib import Path
from typing import IO

from hookfit import HookfitWarning, UsageError

_NAME = ".checkpoint.lock"
_held: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def acquire(run_dir: Path) -> IO[bytes]:
    """Lock `run_dir` until the returned file is closed."""
    file = (run_dir / _NAME).open("a+b", buffering=0)
    try:
        if not _try_lock(file):
            gc.collect()  # The holder may be a run of this process, dropped without finish().
            if not _try_lock(file):
                file.close()
                raise UsageError(
                    f"Another live run is saving checkpoints in {run_dir}. Give each run its own "
                    "run_dir=, or end the other one: finish(state) if it is in this process."
                )
    except OSError as error:
        warnings.warn(
            f"{run_dir} cannot be locked ({error.strerror}), so a second run there would not be "
            "refused. Give each run its own run_dir=.",
            HookfitWarning,
            stacklevel=2,
        )
    _held.add(file)
    return file


def _try_lock(file: IO[bytes]) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


def _close_inherited_locks() -> None:
    for file in list(_held):
        file.close()


if hasattr(os, "register_at_fork"):
    # Forked DataLoader workers inherit the lock, and would keep it after the run is killed.
    os.register_at_fork(after_in_child=_close_inherited_locks)
