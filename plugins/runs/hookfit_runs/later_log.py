"""Noticing that a later run, which had no `RunInfo`, has used a folder with a `run.json`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hookfit import UsageError
from hookfit.toolkit import read_records
from hookfit_runs.scores import Scores


class LaterLog(NamedTuple):
    scores: Scores
    is_same_run: bool  # Whether it resumed the run that `run.json` describes.


def read_later_log(
    run_file: Path, last: Mapping[str, Any], logs: Sequence[Path]
) -> LaterLog | None:
    """The scores of the CSV files, if those are newer than `run.json` and end elsewhere.

    Args:
        last: The latest values in `run.json`.
    """
    try:
        logs = [log for log in logs if log.exists()]
        if all(log.stat().st_mtime_ns < run_file.stat().st_mtime_ns for log in logs):
            return None
        records = [record for log in logs for record in read_records(log)]
    except (OSError, UsageError):  # Then `run.json` is all that is known.
        return None
    # A copied folder has new times, so the records decide.
    matches = [_is_same_time(record.get("elapsed_s"), last.get("elapsed_s")) for record in records]
    if not records or matches[-1] or "elapsed_s" not in records[-1]:
        return None
    scores = Scores()
    scores.add(records)
    return LaterLog(scores, is_same_run=any(matches))


def _is_same_time(logged: object, known: object) -> bool:
    """The tolerance is for spreadsheets, which round the numbers in a CSV file."""
    if not isinstance(logged, (int, float)) or not isinstance(known, (int, float)):
        return False
    return math.isclose(logged, known, rel_tol=1e-6)
