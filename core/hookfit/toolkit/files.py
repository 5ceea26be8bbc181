"""Writing a plugin's files safely."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to, and then move it onto `path` atomically.

    A crash or a reader finds the old file or the new one, never a part of it. If the block
    raises, `path` is left as it was.

    Example:
        with replace_file(state.run_dir / "scores.json") as temporary:
            temporary.write_text(json.dumps(scores))
    """
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """The first free name of the form `metrics.1.csv`, for setting a file or folder aside.

    Example:
        path.rename(unused_name(path))
    """
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
