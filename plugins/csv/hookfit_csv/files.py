"""Keeping a run's rows on disk, whatever was in the file before and whoever has it open."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hookfit import Record, State
from hookfit.toolkit import same_run, unused_name
from hookfit_csv import table
from hookfit_csv.table import NotThisLog, Row

_FIRST_COLUMNS = ["kind", "epoch", "step", "samples", "elapsed_s"]


class Position(NamedTuple):
    """A point in a run."""

    step: int
    history_length: int
    latest: Mapping[str, Any]  # The latest record of any kind. It is empty before the first.


class Log:
    """A run's log. While another program holds its file open, rows go to a second file too.

    The second file, `metrics.pending.csv`, is removed once its rows are in the first. If the run
    ends or is killed before that, a resumed run picks its rows up.

    Args:
        state: The State of `on_fit_start`.
        path: The log's file.
        latest: The latest record of a resumed run.
    """

    def __init__(self, state: State, path: Path, latest: Mapping[str, Any]) -> None:
        self._now = Position(state.step, len(state.history), latest)
        valid_to = self._now if state.resumed else None
        self._main = LogFile(path, valid_to, with_history=True)
        self._pending = LogFile(path.with_stem(f"{path.stem}.pending"), valid_to)
        self._uses_pending = False
        if self._pending.path.exists():
            try:
                self._main.unwritten = self._pending.rewrite(state)
                self._uses_pending = True
            except PermissionError:
                _say(state, f"{self._pending.path} is open in another program, and is left as is.")
                self._pending = LogFile(unused_name(self._pending.path), None)
        if not self._flush(state):
            raise PermissionError(0, "neither it nor a file beside it may be written")

    def add(self, state: State, record: Record) -> None:
        self._now = Position(state.step, len(state.history), record)
        row = table.to_row(record)
        self._main.unwritten.append(row)
        self._pending.unwritten.append(row)
        self._flush(state)

    def close(self, state: State) -> None:
        """Try the file once more, and say where the rows are that it still lacks."""
        if not self._uses_pending:
            return
        path = self._pending.path
        if not self._flush(state):
            path = unused_name(self._main.path)
            table.write(path, _FIRST_COLUMNS, self._main.unwritten)
        if self._main.is_blocked:
            _say(state, f"{self._main.path} is still open. The rows it lacks are in {path.name}.")

    def _flush(self, state: State) -> bool:
        """Write the new rows to the main file, or else to the other. False if neither is free."""
        was_blocked = self._main.is_blocked
        if self._main.flush(state, self._now):
            self._pending.unwritten = []
            if self._uses_pending:
                with suppress(PermissionError):  # The next record tries again.
                    self._pending.path.unlink(missing_ok=True)
                    self._uses_pending = False
            return True
        self._uses_pending = True
        is_written = self._pending.flush(state, self._now)
        if is_written and not was_blocked:
            _say(
                state,
                f"{self._main.path} cannot be written: another program may have it open. "
                f"Until it is free, new rows go to {self._pending.path.name}.",
            )
        return is_written


class LogFile:
    """One CSV file, and the rows that are waiting to be written to it.

    Args:
        path: The file, which need not exist.
        valid_to: Up to where the file's rows can be this run's, or None if none can be.
        with_history: Whether to add the records of `state.history` that the file lacks.
    """

    def __init__(self, path: Path, valid_to: Position | None, with_history: bool = False) -> None:
        self.path = path
        self.unwritten: list[Row] = []
        self.is_blocked = False
        self._valid_to, self._with_history = valid_to, with_history
        self._columns: list[str] = []
        self._inode = self._size = 0

    def flush(self, state: State, now: Position) -> bool:
        """Write the waiting rows. Returns False, and keeps them, if the system denies access."""
        try:
            if self.is_blocked:
                self._check_free()
            columns = set(self._columns)
            if self._is_unchanged() and all(row.keys() <= columns for row in self.unwritten):
                with self.path.open("ab") as file:
                    written = file.write(table.encode(self._columns, self.unwritten))
                self._size += written
            else:
                self.rewrite(state)
        except PermissionError:
            self.is_blocked = True
        else:
            self.is_blocked, self.unwritten, self._valid_to = False, [], now
        return not self.is_blocked

    def rewrite(self, state: State) -> list[Row]:
        """Rewrite the file to hold only this run's rows, and return them. The rest is set aside."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        try:
            columns, rows, surplus = self._read(state)
        except NotThisLog as cause:
            self.path.rename(aside := unused_name(self.path))
            why = f"cannot be continued ({cause})" if self._valid_to else "is from an earlier run"
            _say(state, f"{self.path} {why}, and is kept as {aside.name}.")
            columns, rows, surplus = _FIRST_COLUMNS, [], []

        new = self.unwritten
        if self._with_history:
            new = [row for row in new if row["kind"] == "step"]
            new += map(table.to_row, state.history)
        present = set(map(_place, rows))
        rows += [row for row in new if _place(row) not in present]
        rows.sort(key=lambda row: int(row["step"]))

        aside = unused_name(self.path)
        if surplus:
            table.write(aside, columns, surplus)
        try:
            self._columns = table.write(self.path, columns, rows)
        except PermissionError:
            aside.unlink(missing_ok=True)  # The next try would set the same rows aside again.
            raise
        if surplus and self._valid_to:
            which = f"past step {self._valid_to.step}, or without a record's kind, epoch and step,"
            _say(state, f"Rows of {self.path} {which} are now in {aside.name}.")
        status = self.path.stat()
        self._inode, self._size = status.st_ino, status.st_size
        return rows

    def _read(self, state: State) -> tuple[list[str], list[Row], list[Row]]:
        """The columns, the valid rows and the other rows. Raises NotThisLog for another file."""
        if not os.path.lexists(self.path):
            return _FIRST_COLUMNS, [], []
        if self._valid_to is None or not self.path.exists():
            raise NotThisLog("it is not this run's file")
        columns, rows, surplus = table.read(self.path)
        step, history_length, latest = self._valid_to
        history = set(map(_place, state.history[:history_length]))
        valid: list[Row] = []
        for row in rows:
            is_known = row.get("kind") == "step" or _place(row) in history
            (valid if is_known and int(row["step"]) <= step else surplus).append(row)
        if not same_run(state, valid, also=[latest] if latest else []):
            raise NotThisLog("its elapsed_s values are those of another run")
        return columns, valid, surplus

    def _check_free(self) -> None:
        """Raise if the file is still held. This is far cheaper than a rewrite that fails."""
        with suppress(FileNotFoundError):
            self.path.open("r+b").close()
            self.path.replace(self.path)  # Windows renames no file that is open, even for reading.

    def _is_unchanged(self) -> bool:
        """False if another program, such as a spreadsheet, has saved or removed the file."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return False
        return bool(self._columns) and (found.st_ino, found.st_size) == (self._inode, self._size)


def _place(row: Mapping[str, Any]) -> tuple[str, int, int]:
    """What tells a record from the others of its run."""
    return row.get("kind", ""), int(row["epoch"]), int(row["step"])


def _say(state: State, text: str) -> None:
    state.print(text, file=sys.stderr)
