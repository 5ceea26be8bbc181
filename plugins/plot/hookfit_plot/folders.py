"""Runs that are given as paths: finding their logs, and naming them for the legend."""

import os
from pathlib import Path
from typing import Any

from hookfit import UsageError
from hookfit.toolkit import find_folders, read_records

_LOG = "metrics.csv"
_PENDING = "metrics.pending.csv"  # It has the rows made while another program held the log open.


def runs_at(path: Path) -> list[Path]:
    """The run that `path` names, or else the runs below it."""
    path = path.expanduser()
    if (path / _LOG).exists():
        return [path]
    return find_folders(path, lambda folder, names: _LOG in names or "run.json" in names) or [path]


def read(path: Path) -> list[dict[str, Any]]:
    """The records of a run folder, or of a CSV file."""
    path = path.expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist. Pass a run folder, or its {_LOG}.")
    if not path.is_dir():
        return read_records(path)
    if not (path / _LOG).exists():
        raise UsageError(
            f"{path} has no {_LOG}. Train with the 'csv' plugin, or pass the log's own path if it "
            "has another name."
        )
    logs = [path / name for name in (_LOG, _PENDING) if (path / name).exists()]
    return [record for log in logs for record in read_records(log)]


def short_names(paths: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    names: list[str] = []
    for length in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(each[-length:]) for each in parts]
        if len(set(names)) == len(names):
            break
    return names
