"""Letting only one live run write a file or a folder.

The operating system holds each lock, so it ends with the process. `filelock` would do the same,
but the core depends only on torch, pluggy and tqdm.
"""

import errno
import gc
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from hookfit.values.errors import UsageError
from hookfit.values.state import State


@dataclass
class Claim:
    """A run's right to write at `path`. `claim_path` returns one.

    Attributes:
        is_released: True once the run has ended, or a run that resumed it has taken over.
    """

    path: Path
    run_id: str
    is_released: bool = False

    def is_held_by(self, state: State) -> bool:
        return self.run_id == state.run_id and not self.is_released

    def check(self) -> None:
        """Raise if another run has taken over although this one goes on."""
        if self.is_released:
            raise UsageError(
                f"A run that was resumed from this one now writes {self.path}. "
                "To train both, give the resumed one its own run_dir=."
            )


# Only a run's cleanups refer to its lock file, so dropping a run without finish() unlocks it.
_LOCKED: WeakKeyDictionary[IO[bytes], Claim | None] = WeakKeyDictionary()


def claim_path(state: State, path: Path) -> Claim:
    """Reserve `path` until the run ends, or raise a `UsageError` if another live run has it.

    Call it from `on_fit_start`, on rank 0. The lock is a hidden file beside `path`, and is removed
    at the end. On a file system without locks, the run goes on without one.

    Example:
        self.claim = claim_path(state, state.run_dir / "samples.txt")
    """
    path = path.parent.resolve() / path.name
    _take_over(path, state.run_id)
    claim = Claim(path, state.run_id)
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        locked = try_lock(_lock_file(path))
        if locked is None:
            raise UsageError(
                f"Another live run is writing {path}. Give each run its own run_dir=, or end the "
                "other one: finish(state) if it is in this process."
            )
        _LOCKED[locked] = claim
        state.add_cleanup(partial(_release, locked))
    return claim


def is_claimed(path: Path) -> bool:
    """Whether a live run, in any process, holds `claim_path` on `path`. It writes nothing.

    Where the file system has no locks, this raises an `OSError`.

    Example:
        print("running" if is_claimed(run_dir / "samples.txt") else "ended")
    """
    try:
        file = _lock_file(path).open("rb", buffering=0)
    except FileNotFoundError:
        return False
    with file:
        try:
            _lock(file, shared=True)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _lock_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def try_lock(path: Path) -> IO[bytes] | None:
    """Lock the file at `path`, creating it if need be. Return None if another live run has it.

    Closing the returned file unlocks it. A DataLoader's workers do not inherit the lock. Where
    the file system has no locks, this raises an `OSError`.

    Example:
        if (lock := try_lock(state.run_dir / ".upload.lock")) is not None:
            state.add_cleanup(lock.close)
    """
    for attempt in range(2):
        if attempt:
            gc.collect()  # The holder may be a run of this process that was dropped unfinished.
        file = path.open("a+b", buffering=0)
        try:
            _lock(file)
            # The holder may have removed the file since it was opened here.
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                _LOCKED[file] = None
                return file
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                file.close()
                raise
        file.close()
    return None


def _take_over(path: Path, run_id: str) -> None:
    """A State may be resumed without being finished, so the resumed run takes its lock."""
    for file, earlier in list(_LOCKED.items()):
        if earlier and (earlier.path, earlier.run_id) == (path, run_id):
            _release(file)


def _lock(file: IO[bytes], shared: bool = False) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def _release(file: IO[bytes]) -> None:
    if claim := _LOCKED.pop(file, None):
        claim.is_released = True
    if not file.closed:
        # Remove the file while it is locked, so that it cannot be another run's by now.
        with suppress(OSError):  # Windows refuses, and the empty file stays.
            os.unlink(file.name)
        file.close()


def _close_in_child() -> None:
    for file in list(_LOCKED):
        file.close()


if hasattr(os, "register_at_fork"):
    # A loader's workers would share the lock, and they outlive a run that is killed.
    os.register_at_fork(after_in_child=_close_in_child)
