"""Joining the runs that differ only in some settings, such as the seed, for `--mean-over`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hookfit import UsageError
from hookfit_runs import columns
from hookfit_runs.names import resolve
from hookfit_runs.reading import Run
from hookfit_runs.run_file import identity

Row = dict[str, Any]


def completed(runs: Sequence[Run], note: Callable[[str], None]) -> list[Run]:
    """The scores of a run that has failed or is still training would distort a mean."""
    kept = []
    for run in runs:
        if (status := run.facts.get("status")) in ("finished", "stopped"):
            kept.append(run)
        else:
            note(f"{run.name} is left out of the means: its status is {status or 'unknown'}.")
    if not kept:
        raise UsageError("--mean-over needs runs that had the plugin 'run-info' and have ended.")
    return kept


def settings_to_group_by(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Those that differ, without the given ones and their copies, as `seed` is of `config.seed`."""
    names, left_out = columns.setting_names(runs), set()
    for key in keys:
        meant = [name for name in names if f".{name}".endswith(f".{key}")]
        left_out.update(meant or [resolve(key, names, "setting")])
        ending = key.rpartition(".")[2]
        outside_config = (name for name in names if not name.startswith("config."))
        left_out.update(name for name in outside_config if name.rpartition(".")[2] == ending)
    return [name for name in columns.differing_settings(runs) if name not in left_out]


def mean_rows(
    runs: Sequence[Run], by: Sequence[str], modes: Mapping[str, str], note: Callable[[str], None]
) -> list[Row]:
    """A row for each group of runs with the same values of the settings `by`."""
    groups: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        groups[tuple(identity(run.settings.get(name, ...)) for name in by)].append(run)
    if len(groups) == len(runs) > 1:
        note(f"No runs are joined: they differ in {', '.join(by)}. --mean-over may be repeated.")
    return [_joined(group, modes, note) for group in groups.values()]


def _joined(runs: Sequence[Run], modes: Mapping[str, str], note: Callable[[str], None]) -> Row:
    """What the runs have in common, and for each score its mean and `std/<score>`."""
    label = runs[0].name + (f" +{len(runs) - 1}" if len(runs) > 1 else "")
    rows, joined, incomplete = [run.values(modes) for run in runs], Row(), []
    not_scores = {name for run in runs for name in run.facts | run.settings}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        if name not in not_scores and all(type(value) in (int, float) for value in values):
            joined[name] = mean = sum(values) / len(values)
            if len(values) > 1:
                deviations = (value - mean for value in values)
                joined[f"std/{name}"] = math.hypot(*deviations) / math.sqrt(len(values) - 1)
            if len(values) < len(rows):
                incomplete.append(f"{name} over {len(values)}")
        elif len({identity(row.get(name, ...)) for row in rows}) == 1:
            joined[name] = values[0]
    if incomplete:
        note(f"Of the {len(rows)} runs of {label}, some lack a score: {', '.join(incomplete)}.")
    return {**joined, "run": label, "runs": len(runs)}
