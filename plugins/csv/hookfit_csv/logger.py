"""The plugin."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookfit import Record, State, UsageError, hookimpl
from hookfit.toolkit import same_run
from hookfit_csv import table
from hookfit_csv.table import Row

_FIRST_COLUMNS = ["kind", "epoch", "step", "samples", "elapsed_s"]


class CSV:
    """Write every record to `run_dir/metrics.csv`, as it happens.

    Args:
        filename: The file's name inside `run_dir`.

    Attributes:
        path: The file of the current or latest run.

    Example:
        fit(model, data, run_dir="runs/first", plugins=["csv"])
        pandas.read_csv("runs/first/metrics.csv")
    """

    path: Path
    reports_only = True

    def __init__(self, filename: str | os.PathLike[str] = "metrics.csv") -> None:
        self.filename = Path(filename)
        if len(self.filename.parts) != 1 or self.filename.name in ("", ".."):
            raise UsageError(
                f"CSV(filename={str(filename)!r}) is not a plain file name. "
                "Choose the folder with fit(run_dir=...)."
            )
        self._columns: list[str] = []
        self._inode = self._size = 0
        self._latest: dict[str, Any] = {}

    @hookimpl
    def on_fit_setup(self) -> None:
        self._latest = {}

    def state_dict(self) -> dict[str, Any]:
        """The latest record, by which a resumed run knows its own file."""
        return dict(self._latest)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._latest = saved

    @hookimpl
    def on_fit_start(self, state: State) -> None:
        self.path = (state.run_dir / self.filename).absolute()
        if state.world.rank != 0:
            return
        try:
            self._take_over(state, continuing=state.resumed)
        except OSError as error:
            raise UsageError(
                f"CSV cannot write {self.path}: {error.strerror}. "
                "Pass a run_dir= that you can write to."
            ) from error

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if state.world.rank != 0:
            return
        row = table.to_row(record)
        if row.keys() <= set(self._columns) and self._is_as_left():
            with self.path.open("ab") as file:
                self._size += file.write(table.encode(self._columns, [row]))
        else:
            self._take_over(state, continuing=True, new=[row] if record["kind"] == "step" else [])
        self._latest = record

    def _is_as_left(self) -> bool:
        """False after a spreadsheet has saved over the file in the middle of the run."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return False
        return (found.st_ino, found.st_size) == (self._inode, self._size)

    def _take_over(self, state: State, continuing: bool, new: list[Row] | None = None) -> None:
        """Rewrite the file to hold this run so far, and set aside whatever else it held."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        history = {_place(record): record for record in state.history}
        columns = _FIRST_COLUMNS
        kept: list[Row] = []
        found = table.read(self.path) if continuing and self.path.exists() else None
        latest = [self._latest] if self._latest else []
        if found is not None and same_run(state, found[1], also=latest):
            columns, rows, surplus = found
            for row in rows:
                stands = row.get("kind") == "step" or _place(row) in history
                (kept if stands and int(row["step"]) <= state.step else surplus).append(row)
            if surplus:
                table.write(aside := table.unused_name(self.path), columns, surplus)
                _say(state, f"Rows of {self.path} past step {state.step} are now in {aside.name}.")
        elif os.path.lexists(self.path):
            if self.path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            self.path.rename(aside := table.unused_name(self.path))
            cause = "cannot be continued" if continuing else "is from an earlier run"
            _say(state, f"{self.path} {cause}, and is kept as {aside.name}.")

        present = set(map(_place, kept))
        kept += new or []
        kept += [table.to_row(record) for place, record in history.items() if place not in present]
        kept.sort(key=lambda row: int(row["step"]))
        self._columns = list(dict.fromkeys([*columns, *(name for row in kept for name in row)]))
        table.write(self.path, self._columns, kept)
        written = self.path.stat()
        self._inode, self._size = written.st_ino, written.st_size


def _place(row: Mapping[str, Any]) -> tuple[str, int, int]:
    return row.get("kind", ""), int(row["epoch"]), int(row["step"])


def _say(state: State, text: str) -> None:
    state.print(text, file=sys.stderr)
