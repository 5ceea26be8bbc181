"""The hooks of a tracker plugin."""

import itertools
import json
import signal
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hookfit.api.training import describe
from hookfit.hooks.hookspecs import hookimpl
from hookfit.toolkit.sender import Sender
from hookfit.toolkit.tracking.connection import Choice, TrackerConnection, TrackerNote, choose_run
from hookfit.toolkit.tracking.rows import Rows, TrackerRow
from hookfit.values.arguments import check_flag, check_number
from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import ResumeError, UsageError, warn
from hookfit.values.record import Record
from hookfit.values.state import State

_VERSION = 1
_ROWS_A_CALL = 100
_OPENING_S = 10
_BEST = "best.safetensors"

Job = TrackerRow | Callable[[], object]


class Tracker(ABC):
    """The base of a plugin that sends a run to a tracking service. Subclasses add `connect`.

    It sends from a thread on rank 0, keeps what is unsent in the snapshot, and decides whether a
    resume continues the tracker's run or starts a linked one.

    Args:
        best_weights: Upload `run_dir/best.safetensors` when the run ends.
        wait_seconds: How long the end of the run waits for what is not sent yet.

    Example:
        class Acme(Tracker):
            def connect(self, state):
                return AcmeConnection(describe(state))  # A subclass of TrackerConnection.
    """

    reports_only = True
    _every_seconds = 2.0

    def __init__(self, *, best_weights: bool = False, wait_seconds: float = 60) -> None:
        owner = type(self).__name__
        self.best_weights = check_flag("best_weights", best_weights, owner=owner)
        self.wait_seconds = check_number("wait_seconds", wait_seconds, above=0, owner=owner)
        self._saved: dict[str, Any] = {}
        self._link: _Link | None = None  # Only rank 0 has one.

    @abstractmethod
    def connect(self, state: State) -> TrackerConnection:
        """Make this fit's connection, without calling the service yet."""

    @property
    def run_id(self) -> str | None:
        """The tracker's id for the current or latest run. None before that, and on other ranks."""
        return self._link.run if self._link else None

    @hookimpl
    def on_fit_setup(self) -> None:
        self._saved, self._link = {}, None

    def state_dict(self) -> dict[str, Any]:
        saved = self._link.state_dict() if self._link else self._saved
        return {"version": _VERSION, "json": json.dumps(saved)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["version"] > _VERSION:
            raise ResumeError(
                f"The snapshot's state of {type(self).__name__} has version {saved['version']}, "
                f"and this hookfit reads up to {_VERSION}. Upgrade hookfit."
            )
        self._saved = json.loads(saved["json"])

    @hookimpl(tryfirst=True)  # So that other on_fit_start hooks find the run open.
    def on_fit_start(self, state: State) -> None:
        if state.world.rank != 0:
            return
        name = type(self).__name__
        try:
            connection = self.connect(state)
        except ImportError as error:
            raise UsageError(
                f"{name} cannot import its client: {error}. Install this plugin again with pip, "
                "and without --no-deps."
            ) from error
        self._link = _Link(name, connection, state, self._saved, self._every_seconds)

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if self._link:
            self._link.add(state, record)

    @hookimpl(tryfirst=True)  # Before any plugin takes a snapshot.
    def on_save_point(self, state: State) -> None:
        if self._link:
            self._link.leave_if_inexact(state)

    @hookimpl(trylast=True)  # The last checkpoint must not wait for the tracker.
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        if not self._link:
            return
        status, path = _status(state, error), state.run_dir.absolute() / _BEST
        weights = path if self.best_weights and path.is_file() else None
        self._link.close(state, status, weights, self.wait_seconds)
        if self.best_weights and not weights and status == "finished":
            warn(
                f"{type(self).__name__}(best_weights=True) found no {path} to upload. Add a plugin "
                "that keeps the best weights there, such as plugin('checkpoint', monitor=...)."
            )


class _Link:
    """Joins one fit to its run in the tracker. A thread that outlives the fit sees only this."""

    def __init__(
        self,
        name: str,
        connection: TrackerConnection,
        state: State,
        saved: dict[str, Any],
        every_seconds: float,
    ) -> None:
        self._name, self._connection = name, connection
        self.run: str | None = saved.get("run")
        config = json.dumps(describe(state)["config"], sort_keys=True).encode()
        folder, checksum = state.run_dir.absolute().name, f"{zlib.crc32(config):08x}"
        self._note = TrackerNote(
            state.run_id, folder, checksum, step=state.step, inexact=" ".join(state.inexact)
        )
        self._resumed, self._has_warned = state.resumed, False
        self._is_exact = not state.inexact and not saved.get("must_leave")
        # Whether `run` must not be continued, and no linked run has taken its place yet.
        self._must_leave = not self._is_exact
        self._choice: Choice | None = None
        self._rows = Rows()
        self._backlog = self._rows.replay(saved.get("records", ()), state.history)
        jobs: list[Job] = [*self._backlog]
        try:
            connection.check()
            self._open()
        except Exception as error:
            # This run has reached that place before, so the address is right.
            if not (isinstance(error, ConnectionError) and saved.get("place") == connection.place):
                raise UsageError(
                    f"{name} cannot write to {connection.place}: {_brief(error)}. "
                    f"{connection.advice(error)}"
                ) from None  # A traceback would print the client's message, with any password.
            jobs.insert(0, self._open)
        self._sender = Sender(self._send, every_seconds)
        self._sender.put(*jobs)
        if self._choice and self._choice.reason:
            state.print(
                f"{name} starts the run {self.run}. It links to {self._choice.origin} and does "
                f"not continue it, because {self._choice.reason}.",
                file=sys.stderr,
            )

    def _open(self) -> None:
        is_exact = self._is_exact
        choice = choose_run(self._connection, self._note, self.run, self._resumed, is_exact)
        self.run = self._connection.open(choice.run, self._note, choice.origin)
        self._choice = choice
        if not is_exact:
            self._must_leave = False

    def leave_if_inexact(self, state: State) -> None:
        """The data shows only at the first step that a resume is not exact."""
        if self._is_exact and state.inexact:
            self._is_exact, self._must_leave = False, True
            self._note = self._note._replace(inexact=" ".join(state.inexact))
            self._sender.put(self._move_to_linked_run, *self._backlog)
            # Like the opening of a run, this is waited for, so that snapshots name the new run.
            self._sender.flush(0 if self._sender.trouble else _OPENING_S)

    def _move_to_linked_run(self) -> None:
        assert self._choice is not None
        if before := self._choice.status_before:
            self._connection.finish("killed" if before == "running" else before, None)
            self._open()
        self._must_leave = False

    def add(self, state: State, record: Record) -> None:
        self.leave_if_inexact(state)
        if (row := self._rows.add(record)).values:
            self._sender.put(row)
        self._rows.trim(self._sender.waiting)
        if not self._has_warned and (trouble := self._sender.trouble):
            self._has_warned = True
            warn(
                f"{self._name} cannot send to {self._connection.place}: {_brief(trouble)}. "
                "Training goes on, and the records are sent when that works again."
            )

    def _send(self, jobs: list[Job]) -> int:
        if not isinstance(jobs[0], TrackerRow):
            jobs[0]()
            return 1
        first = itertools.takewhile(lambda job: isinstance(job, TrackerRow), jobs[:_ROWS_A_CALL])
        rows = [job for job in first if isinstance(job, TrackerRow)]
        self._connection.send(rows)
        return len(rows)

    def close(self, state: State, status: str, weights: Path | None, seconds: float) -> None:
        self.leave_if_inexact(state)
        self._sender.put(partial(self._connection.finish, status, weights))
        if not (unsent := self._sender.close(seconds)):
            return
        steps = [job.step for job in unsent if isinstance(job, TrackerRow)]
        lacking = [f"the records of steps {steps[0]} to {steps[-1]}"] if steps else []
        lacking += ["its final status", *(["the best weights"] if weights else [])]
        warn(
            f"{self._name} gave up on {self._connection.place} after wait_seconds={seconds:g}: "
            f"{_brief(self._sender.trouble or 'it is slow')}. The run {self.run} may lack "
            f"{' and '.join(lacking)}. A resume from the last checkpoint sends what is missing, "
            "even if no step is left to train."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "must_leave": self._must_leave,  # Read first: the thread changes `run` before it.
            "run": self.run,
            "place": self._connection.place,
            "records": list(self._rows.step_records),
        }


def _status(state: State, error: BaseException | None) -> str:
    was_signalled = state.stop_reason in signal.Signals.__members__
    if was_signalled or isinstance(error, (KeyboardInterrupt, SystemExit)):
        return "killed"
    return "finished" if error is None else "failed"


def _brief(error: object) -> str:
    text = " ".join(hide_secrets(str(error)).split()).rstrip(".")
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
