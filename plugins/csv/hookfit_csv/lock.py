"""Letting only one live run write a log."""

import gc
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import BaseFileLock, FileLock, Timeout

from hookfit import State, UsageError


@dataclass
class Claim:
    """A run's right to write the log at `path`."""

    path: Path
    run_id: str
    is_released: bool = False

    def is_held_by(self, state: State) -> bool:
        return self.run_id == state.run_id and not self.is_released

    def check(self) -> None:
        """Raise if the lock was released although this run goes on."""
        if self.is_released:
            raise UsageError(
                f"A run that was resumed from this one now writes {self.path}. "
                "To train both, give the resumed one its own run_dir=."
            )


# Only a run's cleanups refer to its lock, so a run that is dropped without finish() releases it.
_CLAIMS: WeakKeyDictionary[BaseFileLock, Claim] = WeakKeyDictionary()


def claim(state: State, path: Path) -> Claim:
    """Lock the log at `path` until the run ends, or raise a UsageError if another run has it."""
    path = path.parent.resolve() / path.name
    for lock, earlier in list(_CLAIMS.items()):
        # Resuming a State does not require finishing it first, so the resumed run takes its lock.
        if (earlier.path, earlier.run_id) == (path, state.run_id):
            _release(lock)

    # A soft lock would outlive a killed job, and then refuse to let that job resume.
    name = path.with_name(f".{path.name}.lock")
    lock = FileLock(name, blocking=False, thread_local=False, fallback_to_soft=False)
    if _is_taken(lock):
        gc.collect()  # The holder may be a dropped run that only a reference cycle keeps alive.
        if _is_taken(lock):
            raise UsageError(
                f"Another live run is writing {path}. Give each run its own run_dir=, or end the "
                "other one: finish(state) if it is in this process."
            )
    state.add_cleanup(partial(_release, lock))
    _CLAIMS[lock] = Claim(path, state.run_id)
    return _CLAIMS[lock]


def _is_taken(lock: BaseFileLock) -> bool:
    """Try to acquire the lock. On a file system without locks, the run goes on without one."""
    try:
        lock.acquire()
    except OSError as error:
        return isinstance(error, Timeout)
    return False


def _release(lock: BaseFileLock) -> None:
    if released := _CLAIMS.pop(lock, None):
        released.is_released = True
    if lock.is_locked:
        # Remove the file while it is still locked, so that it cannot be another run's by now.
        with suppress(OSError):  # Windows refuses, and there release() removes it.
            Path(lock.lock_file).unlink()
        lock.release()
