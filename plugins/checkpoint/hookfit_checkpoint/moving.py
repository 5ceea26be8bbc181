"""Giving a finished file or folder its name, also if another program has it open.

Windows refuses to rename, replace or delete an open file or the folder around it, and raises
PermissionError. `toolkit.replace_file` would then discard what was written, so it is not used here.
"""

import os
import shutil
from contextlib import suppress
from itertools import chain, count
from pathlib import Path


def move(source: Path, target: Path) -> None:
    """Rename `source` to `target`, which does not exist. If that is refused, copy it."""
    try:
        source.rename(target)
    except PermissionError:  # A virus scanner opens each new file for a moment.
        try:
            _copy(source, target)
        except BaseException:
            remove(target)
            raise
    sync(target.parent)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            _copy(path, target / path.name)
        sync(target)
    else:
        with source.open("rb") as original, target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())


def remove(path: Path) -> None:
    """Delete a file or a folder, as far as that is possible now."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def hidden_name(path: Path, stage: str) -> Path:
    """An unused name beside `path`, such as `.step-00000100.writing`."""
    endings = chain([""], (f"-{number}" for number in count(2)))
    names = (path.with_name(f".{path.name}.{stage}{ending}") for ending in endings)
    return next(name for name in names if not os.path.lexists(name))


def sync(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
