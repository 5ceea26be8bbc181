"""Putting a folder in place so that a reader never finds a part of it."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hookfit import State
from hookfit.toolkit import unused_name

_MARK = "hookfit.json"


@contextmanager
def replace_folder(path: Path, state: State) -> Iterator[Path]:
    """Give an empty folder to fill, and then move it to `path`. If the block raises, it is deleted.

    What was at `path` is deleted only if this run wrote all of it. Anything else is set aside.
    """
    new, old = (path.with_name(f".{path.name}.{age}") for age in ("new", "old"))
    shutil.rmtree(new, ignore_errors=True)  # A run that was killed may have left it.
    new.mkdir(parents=True)
    try:
        yield new
        (new / _MARK).write_bytes(_mark(new, state.run_id))
        for file in _files(new):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        shutil.rmtree(old, ignore_errors=True)
        if _is_own(path, state.run_id):
            path.rename(old)
        elif os.path.lexists(path):
            aside = path.rename(unused_name(path))
            state.print(f"Moved the earlier {path} to {aside.name}.", file=sys.stderr)
        new.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _mark(folder: Path, run_id: str) -> bytes:
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in _files(folder)}
    sizes.pop(_MARK, None)
    return json.dumps({"format": 1, "run_id": run_id, "files": sizes}, indent=2).encode()


def _is_own(folder: Path, run_id: str) -> bool:
    if folder.is_symlink() or not (folder / _MARK).is_file():
        return False
    expected = _mark(folder, run_id)
    with (folder / _MARK).open("rb") as file:
        return file.read(len(expected) + 1) == expected
