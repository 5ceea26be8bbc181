"""The event file, which can be cut back to any point that a run may resume from.

TensorBoard's own remedy, `purge_step`, drops every tag at one number, but epoch curves count
epochs. Its readers also disagree about it: the default server ignores it. So the file itself is
cut, and each reader sees one unbroken run.
"""

# mypy: disable-error-code="import-untyped"

import json
import os
import shutil
import struct
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

from hookfit import State
from hookfit.toolkit import same_run

_FILES = "events.out.tfevents.*.hookfit"
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_LONGEST_MARK = 128


class Mark(NamedTuple):
    """Where the run stood once the events before this one were written."""

    step: int
    ended_epochs: int
    records: int
    clock: float  # Of the latest record in the history. It tells runs apart.

    @classmethod
    def of(cls, state: State) -> "Mark":
        clock = state.history[-1]["elapsed_s"] if state.history else 0.0
        return cls(state.step, state.epoch - state.in_epoch, len(state.history), clock)


class EventFile:
    """Appends each event at once, without a thread, so a killed run has lost nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unmarked = False
        self.final: Mark | None = None  # Set once the run has ended, and marks all that follows.

    def add_event(self, event: Event) -> None:
        self._add(event)
        self.unmarked = True
        if self.final:
            self.mark(self.final)

    def mark(self, mark: Mark) -> None:
        log = SessionLog(status=SessionLog.CHECKPOINT, msg=json.dumps(mark))
        self._add(Event(wall_time=time.time(), step=mark.step, session_log=log))
        self.unmarked = False

    def _add(self, event: Event) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            now = time.time()
            # A server that has read an earlier file of this folder forgets it at a START.
            self._append(
                Event(wall_time=now, file_version="brain.Event:2"),
                Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)),
            )
        self._append(event)

    def _append(self, *events: Event) -> None:
        with self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    # The rest of what torch asks of an event writer.

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def latest(folder: Path) -> Path | None:
    return max((path for path in folder.glob(_FILES) if not _is_empty(path)), default=None)


def next_name(folder: Path) -> Path:
    """A new file's name. A running server reads only those that sort after the last it read."""
    stamps = (path.name.split(".")[3] for path in folder.glob(_FILES))
    stamp = max([int(time.time()), *(int(each) + 1 for each in stamps if each.isdecimal())])
    return folder / _FILES.replace("*", f"{stamp:010}")


def resume_point(path: Path, state: State) -> tuple[int, int] | None:
    """How many bytes and history records come up to `state`. None for another run's file."""
    now = Mark.of(state)
    point, stored = (0, 0), []
    for mark, end in _marks(path):
        is_reached = (mark.step, mark.ended_epochs) <= (now.step, now.ended_epochs)
        if mark.records > now.records:
            if is_reached:
                return None
            break
        if mark.records:
            stored = [{**state.history[mark.records - 1], "elapsed_s": mark.clock}]
        if is_reached:
            point = end, mark.records
    return point if same_run(state, stored) else None


def _marks(path: Path) -> Iterator[tuple[Mark, int]]:
    """Each mark and the offset at which it ends, as far as the file is whole."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            end = file.tell() + length + _FOOTER_BYTES
            if end > size or checksum != masked_crc32c(header[:8]):
                return
            if length <= _LONGEST_MARK and (mark := _as_mark(file.read(length))):
                yield mark, end
            file.seek(end)


def _as_mark(data: bytes) -> Mark | None:
    try:
        log = Event.FromString(data).session_log
        return Mark(*json.loads(log.msg)) if log.status == SessionLog.CHECKPOINT else None
    except (DecodeError, ValueError, TypeError):
        return None


def cut(path: Path, end: int) -> tuple[Path, Path]:
    """Split a file at `end`. Gives the file to go on with, and the one that holds the rest."""
    kept, rest = next_name(path.parent), unused_name(path.with_name("superseded"))
    temporary = path.with_name(".cutting")
    with path.open("rb") as source:
        source.seek(end)
        with rest.open("wb") as file:
            shutil.copyfileobj(source, file)
            _sync(file)
    # A copy under a new name, because a running server never rereads a file.
    shutil.copyfile(path, temporary)
    with temporary.open("r+b") as copy:
        copy.truncate(end)
        _sync(copy)
    if end:
        temporary.replace(kept)
    temporary.unlink(missing_ok=True)
    _leave_empty(path)
    return kept, rest


def move_aside(folder: Path) -> Path | None:
    """Make what the folder holds a run of its own in TensorBoard. None if it holds nothing."""
    paths = [path for path in folder.iterdir() if not (_is_events(path) and _is_empty(path))]
    if not paths:
        return None
    aside = unused_name(folder)
    aside.mkdir()
    for path in paths:
        shutil.move(path, aside / path.name)
        if _is_events(aside / path.name):
            _leave_empty(path)
    return aside


def _leave_empty(path: Path) -> None:
    # A running server with --load_fast=false stops following a folder once its file is gone.
    path.unlink(missing_ok=True)
    path.touch()


def _is_events(path: Path) -> bool:
    return "tfevents" in path.name and path.is_file()


def _is_empty(path: Path) -> bool:
    return not path.stat().st_size


def unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
