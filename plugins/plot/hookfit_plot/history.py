"""Plotting runs that have ended."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hookfit import State, UsageError
from hookfit_plot import curves
from hookfit_plot.drawing import draw
from hookfit_plot.picture import format_of, save


def plot_history(
    runs: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    keys: str | Iterable[str] | None = None,
    monitor: str | None = None,
    mode: str | None = None,
) -> Figure:
    """Draw one run or several, and return the matplotlib Figure.

    Args:
        runs: A run, a list of runs, or a mapping of names to runs. A run is a State, a sequence
            of records such as `state.history`, or a DataFrame of them.
        path: A file to save the picture to.
        keys: The record keys to draw, or patterns such as "val/*". The default is every value
            but `samples_per_s`, `tokens` and `tokens_per_s`.
        monitor: The key whose best value is marked. The default is the validation loss.
        mode: "min" or "max". It may be left out for a key that ends in "loss".

    Example:
        plot_history({"adam": adam_state, "sgd": sgd_state}, "compared.png")
    """
    patterns, watched = curves.checked_keys(keys), curves.checked_monitor(monitor, mode)
    format = None if path is None else format_of(Path(path))
    read = {name: _read(name, run) for name, run in _named(runs).items()}
    found = [key for run in read.values() for key in run.keys]
    if problem := curves.unmatched(patterns, found):
        raise UsageError(problem)
    if watched and not any(watched.key in run.history for run in read.values()):
        raise UsageError(
            f"monitor={monitor!r} is in no val or epoch record. "
            f"The records have: {', '.join(dict.fromkeys(found))}."
        )
    picture = draw(read, patterns, watched)
    if path is not None and format:
        save(Path(path), picture.render(format))
    return picture


def _named(runs: object) -> dict[str, object]:
    """The runs by their names in the legend. A single run has the name ""."""
    if isinstance(runs, Mapping) and runs:
        return {str(name): run for name, run in runs.items()}
    if isinstance(runs, (list, tuple)) and runs and not isinstance(runs[0], Mapping):
        names = [run.run_dir.name if isinstance(run, State) else "" for run in runs]
        if not all(names) or len(set(names)) < len(names):
            names = [f"run {number}" for number in range(1, len(runs) + 1)]
        return dict(zip(names, runs, strict=True))
    return {"": runs}


def _read(name: str, run: object) -> curves.Curves:
    which = f"The run {name!r}" if name else "The run"
    if isinstance(run, State):
        found = curves.of_state(run)
    else:
        if hasattr(run, "columns") and hasattr(run, "to_dict"):
            # In a DataFrame, NaN stands for a key that the record lacked.
            run = [
                {k: v for k, v in row.items() if not (isinstance(v, float) and math.isnan(v))}
                for row in run.to_dict("records")
            ]
        records: list[Any] = list(run) if isinstance(run, Iterable) else [run]
        needed = {"kind", "epoch", "step"}
        if not all(isinstance(each, Mapping) and needed <= each.keys() for each in records):
            raise UsageError(
                f"{which}, a {type(run).__name__}, does not hold records with kind, epoch and "
                "step. Pass a State, its history, or pandas.read_csv('metrics.csv')."
            )
        found = curves.of_records(records)
    if not any(curves.wanted(key, None) for key in found.keys):
        raise UsageError(
            f"{which} has nothing to draw. A history holds only val and epoch records: for a run "
            "with neither, add the 'plot' plugin to fit() and pass the State."
        )
    return found
