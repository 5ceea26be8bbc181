"""What a tracker plugin provides, and the choice of the run that it writes to."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hookfit.toolkit.tracking.rows import TrackerRow


class TrackerNote(NamedTuple):
    """What a `TrackerConnection` stores with a run, for a later resume to read.

    Attributes:
        run_id: The `state.run_id` of the fit that writes there. Empty if none has.
        folder: The name of its `run_dir`.
        config: A checksum of its config.
        status: "running", "finished", "failed" or "killed".
        step: The last step that the run holds.
        inexact: Why the resume that began this run was not exact.
    """

    run_id: str = ""
    folder: str = ""
    config: str = ""
    status: str = "running"
    step: int = 0
    inexact: str = ""


class TrackerConnection(ABC):
    """One fit's calls to a tracking service. `Tracker` decides when to make them.

    Any method may be called from a background thread, and again after it has raised.

    Attributes:
        place: Where the runs are stored, for messages. It has no credentials.
        given: The id of a run that the user has opened or named, or None.
    """

    place: str
    given: str | None

    @abstractmethod
    def check(self) -> None:
        """Raise at once if nothing can be sent: a `ConnectionError` if the service is down."""

    @abstractmethod
    def advice(self, error: Exception) -> str:
        """What the user should do about an error that came before the first step."""

    @abstractmethod
    def read(self, run: str) -> TrackerNote | None:
        """The note of the run with this id, or None if there is no such run to write to."""

    @abstractmethod
    def search(self, run_id: str) -> str | None:
        """The id of the run that may hold the fit with this `state.run_id`."""

    @abstractmethod
    def open(self, run: str | None, note: TrackerNote, origin: str | None) -> str:
        """Open a run, or a new one for None, and return its id. Link it to the run `origin`."""

    @abstractmethod
    def send(self, rows: Sequence[TrackerRow]) -> None:
        """Add the rows to the open run, except those that it holds already."""

    @abstractmethod
    def finish(self, status: str, weights: Path | None) -> None:
        """Note the status and upload the file. End the run, unless the user opened it."""


class Choice(NamedTuple):
    run: str | None  # None for a new run.
    origin: str | None = None  # The run that holds the steps before the snapshot.
    reason: str | None = None  # Why `origin` is not continued.
    status_before: str | None = None  # Only for a run that is continued.


def choose_run(
    connection: TrackerConnection, note: TrackerNote, saved: str | None, resumed: bool, exact: bool
) -> Choice:
    """Where the fit that `note` describes should write. `saved` is the run in its snapshot."""
    given = connection.given
    if given is not None and not (connection.read(given) or TrackerNote()).run_id:
        return Choice(given, None if saved == given else saved)
    earlier = saved or (connection.search(note.run_id) if resumed else None)
    held = None if earlier is None else connection.read(earlier)
    if held is None:
        return Choice(None, saved, saved and f"it is not in {connection.place}")
    if reason := _why_not_continue(held, note, exact):
        return Choice(None, earlier, reason)
    return Choice(earlier, status_before=held.status)


def _why_not_continue(held: TrackerNote, now: TrackerNote, exact: bool) -> str | None:
    """A crashed run is continued even if it holds later steps: an exact resume repeats them."""
    if not exact:
        return "this resume is not exact"
    if held.run_id not in ("", now.run_id):
        return "another fit has written to it"
    if held.status == "running" and held.folder not in ("", now.folder):
        return f"it may still be running, in the folder {held.folder!r}"
    if held.step > now.step and held.status == "finished":
        return f"it has finished at step {held.step}"
    if held.step > now.step and held.config != now.config:
        return f"it went on to step {held.step} with another config"
    return None


def safe_key(key: str, forbidden: str, longest: int = 250) -> str:
    """`key` as a service accepts it. A changed key ends in a checksum, so two keys stay two.

    Args:
        key: Any text.
        forbidden: A regular expression. Whatever it matches becomes "_".
        longest: The most characters that the service takes.

    Example:
        safe_key("val/recall@5", r"[^\\w/]")  # "val/recall_5-" and 8 hexadecimal digits
    """
    cleaned = re.sub(forbidden, "_", key)
    if cleaned == key and 0 < len(key) <= longest:
        return key
    return f"{cleaned[: longest - 9]}-{zlib.crc32(key.encode(errors='backslashreplace')):08x}"
