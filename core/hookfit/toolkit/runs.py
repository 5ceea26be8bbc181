"""Telling whether stored output belongs to the run that is being resumed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hookfit.values.state import State

Row = Mapping[str, Any]


def same_run(
    state: State,
    records: Sequence[Row] = (),
    *,
    run_id: str | None = None,
    also: Iterable[Row] = (),
) -> bool:
    """Whether a stored log or checkpoint was written by the run that `state` continues.

    Another `run_id` settles it. But two runs that resume one snapshot share their id, and some
    files hold none. So the latest stored record that this run has also made must show the same
    `elapsed_s`. If nothing speaks against it, the answer is True.

    Args:
        state: A State from `on_fit_start` or later.
        records: The stored records, oldest first. Each needs `kind`, `epoch`, `step` and
            `elapsed_s`, as numbers or as text.
        run_id: The `state.run_id` that was stored, or None if none was.
        also: Records of this run that `state.history` lacks, such as the latest `step` record.

    Example:
        if not (state.resumed and same_run(state, stored["records"], run_id=stored["run_id"])):
            path.rename(path.with_suffix(".old"))
    """
    if run_id is not None and run_id != state.run_id:
        return False
    own = {_place(record): record for record in (*state.history, *also)}
    for stored in reversed(records):
        if record := own.get(_place(stored)):
            try:
                # The tolerance is for spreadsheets, which round the numbers in a CSV file.
                return math.isclose(float(stored["elapsed_s"]), record["elapsed_s"], rel_tol=1e-6)
            except (KeyError, ValueError):
                return False
    return True


def _place(record: Row) -> tuple[str, int, int]:
    return record.get("kind", ""), int(record["epoch"]), int(record["step"])
