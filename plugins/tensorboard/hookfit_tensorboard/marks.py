"""Marks in the event file, which say where to cut it when a run resumes.

A mark is an event that TensorBoard ignores. It is written at each save point that has new events
before it, and says how far the run had come.
"""

# mypy: disable-error-code="import-untyped"

import json
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from hookfit import State
from hookfit.toolkit import check_json, read_json, same_run

# Version 1 was a JSON list of a Mark's first four fields. Version 2 is an object with all of them.
_VERSION = 2

# An event is stored as its length, a checksum of the length, its bytes, and a checksum of those.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MAX_MARK_BYTES = 512  # Longer events need not be parsed.
_FIELDS = {
    "step": int,
    "ended_epochs": int,
    "history_length": int,
    "elapsed_s": float,
    "run_id": (str, None),
    "checksum": (int, None),
}


class Mark(NamedTuple):
    """How far the run had come when all the events before this mark had been written."""

    step: int
    ended_epochs: int
    history_length: int
    elapsed_s: float  # That of the last record in the history, or 0.
    run_id: str | None = None
    checksum: int | None = None  # zlib's CRC-32 of the stored events since the previous mark.

    @classmethod
    def of(cls, state: State) -> "Mark":
        elapsed_s = state.history[-1]["elapsed_s"] if state.history else 0.0
        ended_epochs = state.epoch - state.in_epoch
        return cls(state.step, ended_epochs, len(state.history), elapsed_s, state.run_id)

    def to_event(self) -> Event:
        text = json.dumps({"version": _VERSION, **self._asdict()}, separators=(",", ":"))
        log = SessionLog(status=SessionLog.CHECKPOINT, msg=text)
        return Event(wall_time=time.time(), step=self.step, session_log=log)


class ResumePoint(NamedTuple):
    """The part of a log that a resumed run keeps."""

    size: int  # In bytes, counted through all the log's files.
    history_length: int
    is_damaged: bool  # Whether damage, and not the resumed step, ends this part.


class _Damaged(Exception):
    """An event is cut short, or does not match its checksum."""


def find_resume_point(paths: list[Path], state: State) -> ResumePoint | None:
    """Find the last mark that `state` has passed. Returns None if the log is another run's."""
    now = Mark.of(state)
    size = history_length = 0
    deciding: Mark | None = None  # The mark that is compared with this run.
    is_damaged = False
    try:
        for mark, end in _read_marks(paths):
            if (mark.step, mark.ended_epochs) > (now.step, now.ended_epochs):
                deciding = deciding or mark
                break
            if mark.history_length > now.history_length:
                return None
            size, history_length, deciding = end, mark.history_length, mark
    except _Damaged:
        is_damaged = True
    if deciding and not _is_of_this_run(deciding, state):
        return None
    return ResumePoint(size, history_length, is_damaged)


def _is_of_this_run(mark: Mark, state: State) -> bool:
    records = []
    if 0 < mark.history_length <= len(state.history):
        records = [{**state.history[mark.history_length - 1], "elapsed_s": mark.elapsed_s}]
    return same_run(state, records, run_id=mark.run_id)


def _read_marks(paths: Iterable[Path]) -> Iterator[tuple[Mark, int]]:
    """Yield each mark and the offset of its end, if all the events before it are intact."""
    end = checksum = 0
    since_mark: list[bytes] = []
    for stored in _read_events(paths):
        end += len(stored)
        if (mark := _parse_mark(stored)) is None:
            checksum = zlib.crc32(stored, checksum)
            since_mark.append(stored)
            continue
        # TensorBoard's own checksum is computed in Python, at a few MB a second. So it is tested
        # only where the mark's faster one does not vouch for the events.
        unverified = [stored] if checksum == mark.checksum else [*since_mark, stored]
        if not all(map(_is_intact, unverified)):
            raise _Damaged
        yield mark, end
        checksum, since_mark = 0, []
    if not all(map(_is_intact, since_mark)):
        raise _Damaged


def _read_events(paths: Iterable[Path]) -> Iterator[bytes]:
    """Yield each event as it is stored, with its header and footer."""
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            while header := file.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise _Damaged
                length, checksum = _HEADER.unpack(header)
                rest = length + _FOOTER.size
                if file.tell() + rest > size or checksum != masked_crc32c(header[:8]):
                    raise _Damaged
                yield header + file.read(rest)


def _is_intact(stored: bytes) -> bool:
    data, footer = stored[_HEADER.size : -_FOOTER.size], stored[-_FOOTER.size :]
    return bool(footer == _FOOTER.pack(masked_crc32c(data)))


def _parse_mark(stored: bytes) -> Mark | None:
    if len(stored) > _MAX_MARK_BYTES:
        return None
    try:
        log = Event.FromString(stored[_HEADER.size : -_FOOTER.size]).session_log
        if log.status != SessionLog.CHECKPOINT:
            return None
        fields = read_json(log.msg.encode())
        if isinstance(fields, list):
            fields = {"version": _VERSION, **dict(zip(Mark._fields, fields, strict=False))}
        check_json(fields, {"version": _VERSION, **_FIELDS}, ValueError)
    except (DecodeError, ValueError):
        return None
    return Mark(*map(fields.get, Mark._fields))
