"""The scores that `evaluate` adds to a run. Each call has its own file, so several may overlap."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookfit import UsageError
from hookfit.toolkit import read_json
from hookfit_runs import run_file

PATTERN = "evaluations/*.json"
PREFIX = "test/"

_FORMAT = 1
_FIELDS = {
    "format": lambda version: version == _FORMAT,
    "run": (str, None),
    "step": (int, None),
    "scores": {str: run_file.VALUE},
}


def write(folder: Path, run: str | None, step: int | None, scores: Mapping[str, Any]) -> None:
    """Store the numbers among `scores`, with the run that is in `folder` and its latest step."""
    numbers = {
        PREFIX + key.removeprefix(PREFIX): run_file.as_json(value)
        for key, value in scores.items()
        if isinstance(value, float)
    }
    path = folder / PATTERN.replace("*", f"{time.time_ns()}-{os.urandom(2).hex()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    run_file.write_json(path, {"format": _FORMAT, "run": run, "step": step, "scores": numbers})


def read(folder: Path, run: str | None, step: int | None) -> tuple[dict[str, Any], list[str]]:
    """The latest value of each score of this run at this step, and a note on what is left out."""
    scores: dict[str, Any] = {}
    outdated: dict[str, int] = {}
    problems = []
    for path in sorted(folder.glob(PATTERN)):
        try:
            stored = read_json(path, _FIELDS)
        except (OSError, UsageError) as problem:
            problems.append(str(problem))
            continue
        if (stored.get("run"), stored.get("step")) == (run, step):
            scores |= {key: run_file.from_json(value) for key, value in stored["scores"].items()}
        elif stored.get("run") == run:
            outdated |= dict.fromkeys(stored["scores"], stored.get("step"))
    if key := min(outdated.keys() - scores.keys(), default=None):
        problems.append(
            f"{key} of {folder} is left out: it was scored at step {outdated[key]}, and the run "
            f"is now at step {step}. Evaluate it again."
        )
    return scores, problems
