"""Runs as a pandas DataFrame."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookfit import HookfitWarning, UsageError
from hookfit_runs.reading import FACTS, choose_modes, find_runs

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]

_NOT_UNICODE = re.compile(r"[\ud800-\udfff]")  # Python's stand-ins for a file name's stray bytes.


def load_runs(
    folder: PathLike | Iterable[PathLike] = "runs", *, modes: Mapping[str, str] | None = None
) -> "pandas.DataFrame":
    """A DataFrame with a row for each run in `folder`, at any depth, indexed by the run's name.

    Its columns are `folder` and `status`; the settings, such as `config.lr`; each record key, such
    as `val/loss`, with its last value; and `best/val/loss` and `best_step/val/loss`. A file that
    cannot be read gives a warning, and its run has the status "unreadable".

    Args:
        folder: A folder that holds runs, a run folder, or a list of either.
        modes: "min" or "max" by record key, for the `best/` columns. It is known already for a key
            that ends in "loss" or that a run's plugin monitored. `frame.attrs["modes"]` has all.

    Example:
        frame = load_runs("runs/sweep", modes={"val/acc": "max"})
        print(frame.groupby("config.lr")["best/val/acc"].mean())
    """
    import pandas  # Slow to import, and neither training nor the commands need it.

    if not isinstance(modes, Mapping | None):
        raise UsageError(f"modes={modes!r} is not a mapping. Pass one like {{'val/acc': 'max'}}.")
    folders = [folder] if isinstance(folder, (str, os.PathLike)) else folder
    runs = find_runs([Path(each) for each in folders])
    for problem in (each for run in runs for each in run.problems):
        warnings.warn(problem, HookfitWarning, stacklevel=2)
    chosen = choose_modes(runs, modes or {})
    rows = [{"folder": str(run.folder), **run.values(chosen)} for run in runs]
    settings = (name for run in runs for name in run.settings)
    names = dict.fromkeys(["folder", *FACTS, *settings, *(name for row in rows for name in row)])
    labels = [run.name for run in runs]
    index = pandas.Index(labels, dtype=_dtype(labels), name="run")
    columns = {name: [row.get(name) for row in rows] for name in names}
    frame = pandas.DataFrame(
        {name: pandas.Series(each, index, _dtype(each)) for name, each in columns.items()}
    )
    frame.attrs["modes"] = chosen
    return frame


def _dtype(values: list[Any]) -> str | None:
    """None lets pandas choose, which it may unless that would change or refuse a value."""
    for value in values:
        if type(value) is int and abs(value) > 2**53:  # Beside a missing seed it would be rounded.
            return "object"
        if isinstance(value, str) and _NOT_UNICODE.search(value):
            return "object"
    return None
