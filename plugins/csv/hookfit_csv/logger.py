"""The CSV plugin."""

import os
from pathlib import Path
from typing import Any

from hookfit import Record, State, UsageError, hookimpl
from hookfit.toolkit import check_listed_once, claim_path
from hookfit_csv.files import Log


class CSV:
    """Write every record to `run_dir/metrics.csv`, as it happens.

    Args:
        filename: The file's name inside `run_dir`. Two CSV plugins in a run need different names.

    Attributes:
        path: The file of the current or latest run.

    Notes:
        - Appending a row takes the same time however large the file is. A new key rewrites the file
          once, through a temporary file and a rename.
        - While another program keeps the file from being written, rows go to `metrics.pending.csv`.
          If that is blocked too, they wait in memory, and go to the next free numbered file when
          the run ends.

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
        self._log: Log | None = None  # Only rank 0 has one.
        self._latest: dict[str, Any] = {}

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        advice = f"Both would write {self.filename}. List one, or give each its own filename=."
        check_listed_once(state, CSV, advice, where=lambda each: each.filename == self.filename)
        self._latest = {}

    def state_dict(self) -> dict[str, Any]:
        """The latest record. A resumed run looks for it in the file, to know that it is its own."""
        return dict(self._latest)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._latest = saved

    @hookimpl
    def on_fit_start(self, state: State) -> None:
        self.path = (state.run_dir / self.filename).absolute()
        if state.world.rank != 0:
            self._log = None
            return
        try:
            self._claim, self._log = claim_path(state, self.path), None
            self._log = Log(state, self.path, self._latest)
        except OSError as error:
            raise UsageError(
                f"CSV cannot write {self.path}: {error.strerror}. "
                "Pass a run_dir= that you can write to."
            ) from error

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if self._log is not None:
            self._claim.check()
            self._log.add(state, record)
            self._latest = record

    @hookimpl
    def on_fit_end(self, state: State) -> None:
        if self._log is not None and self._claim.is_held_by(state):
            self._log.close(state)
