"""The plugin."""

# mypy: disable-error-code="import-untyped"

import os
import sys
import time
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import cast

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.writer import SummaryWriter

from hookfit import HookfitWarning, Record, State, UsageError, hookimpl
from hookfit.toolkit import check_listed_once
from hookfit_tensorboard import events, settings
from hookfit_tensorboard.events import EventFile, Mark
from hookfit_tensorboard.writer import SilentWriter, Writer

_COUNTERS = ("epoch", "step", "samples", "elapsed_s")
_LIMITS = ("epochs", "steps")


class TensorBoard:
    """Write every record to `run_dir/tensorboard`, under the tags `step/<key>` and `epoch/<key>`.

    Args:
        keys: The record keys to write, or patterns such as "val/*". The default is every
            number but the counters `epoch`, `step`, `samples` and `elapsed_s`.
        folder: The folder's name inside `run_dir`.

    Attributes:
        path: The folder of the current or latest run.

    Example:
        board = TensorBoard(keys=["*/loss", "lr"])

        @hookimpl
        def on_epoch_end(state):
            board.writer.add_histogram("weights", state.model.head.weight, state.epoch)

        fit(model, data, run_dir="runs/first", plugins=[board, on_epoch_end])
    """

    path: Path

    def __init__(
        self,
        keys: str | Iterable[str] | None = None,
        *,
        folder: str | os.PathLike[str] = "tensorboard",
    ) -> None:
        self.keys = None if keys is None else _patterns(keys)
        self.folder = Path(folder)
        if len(self.folder.parts) != 1 or self.folder.name in ("", ".."):
            raise UsageError(
                f"TensorBoard(folder={str(folder)!r}) is not a plain folder name. "
                "Choose where it goes with fit(run_dir=...)."
            )
        self._writer: SummaryWriter | None = None
        self._file: EventFile | None = None

    @property
    def writer(self) -> SummaryWriter:
        """Torch's SummaryWriter for the current or latest run. It writes only on rank 0."""
        if self._writer is None:
            raise UsageError(
                "TensorBoard.writer exists once a fit has started. Use it from a hook, from "
                "on_fit_start on, or after fit()."
            )
        return self._writer

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._writer = self._file = None
        self._reached: dict[str, int] = {}
        self._seen: dict[str, None] = {}
        self.path = (state.run_dir / self.folder).absolute()
        advice = f"Both would write to {self.path}. List one, or give each its own folder=."
        check_listed_once(state, TensorBoard, advice, where=lambda each: each.folder == self.folder)

    @hookimpl(tryfirst=True)  # So that every other on_fit_start hook can use `writer`.
    def on_fit_start(self, state: State) -> None:
        if state.world.rank != 0:
            self._writer = cast(SummaryWriter, SilentWriter())
            return
        try:
            path, written = self._take_over(state)
            self._file = EventFile(path)
            self._writer = Writer(self._file)
            state.add_cleanup(self._writer.close)  # add_scalars opens files of its own.
            for index, record in enumerate(state.history):
                self._write(state, record, again=index < written)
            self._writer.add_text("settings", settings.describe(state), state.step)
        except OSError as error:
            raise UsageError(
                f"TensorBoard cannot write to {self.path}: {error.strerror}. "
                "Pass a run_dir= that you can write to."
            ) from error

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if self._file is not None:
            self._write(state, record)

    @hookimpl(tryfirst=True)  # The mark must be in the file before any plugin saves a checkpoint.
    def on_save_point(self, state: State) -> None:
        if self._file is not None and self._file.unmarked:
            self._file.mark(Mark.of(state))

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        if self._file is None or error is not None:
            return
        self.on_save_point(state)
        self._file.final = Mark.of(state)
        unmatched = [
            each for each in self.keys or () if not any(_matches(key, each) for key in self._seen)
        ]
        # A run that was stopped in its first epoch has not shown all its keys.
        if unmatched and self._seen and (state.epoch > 1 or state.stop_reason in _LIMITS):
            warnings.warn(
                f"TensorBoard(keys=) has {', '.join(map(repr, unmatched))}, which matched "
                f"nothing. The records have: {', '.join(self._seen)}.",
                HookfitWarning,
                stacklevel=1,
            )

    def _take_over(self, state: State) -> tuple[Path, int]:
        """The file to append to, and how many records of the history it holds."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = events.latest(self.path)
        if state.resumed and path and (point := events.resume_point(path, state)):
            end, records = point
            if end < path.stat().st_size:
                path, rest = events.cut(path, end)
                _say(state, f"Events past step {state.step} are now in {rest}.")
            return path, records
        if aside := events.move_aside(self.path):
            _say(state, f"{self.path} is from another run, and is kept as {aside.name}.")
        return events.next_name(self.path), 0

    def _write(self, state: State, record: Record, again: bool = False) -> None:
        """With `again`, only take note of a record that the file already holds."""
        assert self._file is not None
        numbers = {key: value for key, value in record.items() if isinstance(value, (int, float))}
        self._seen |= dict.fromkeys(numbers)
        wanted = [key for key in numbers if self._wants(key)]
        axes = {"step": wanted}
        if record["kind"] == "epoch":
            # A validation that falls on an epoch's end would otherwise leave a gap in its curve.
            by_step = state.settings["val_every_steps"] or state.settings["steps"]
            axes = {"epoch": wanted, "step": [k for k in wanted if by_step and k[:4] == "val/"]}
        for axis, keys in axes.items():
            place, summary = record[axis], Summary()
            for key in keys:
                if self._reached.get(tag := f"{axis}/{key}") != place:
                    self._reached[tag] = place
                    summary.value.add(tag=tag, simple_value=numbers[key])
            if summary.value and not again:
                self._file.add_event(Event(wall_time=time.time(), step=place, summary=summary))

    def _wants(self, key: str) -> bool:
        if self.keys is None:
            return key not in _COUNTERS
        return any(_matches(key, pattern) for pattern in self.keys)


def _patterns(keys: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(
            f"TensorBoard(keys={keys!r}) is not a list of record keys. "
            "Pass names or patterns, such as ['val/*', 'lr']."
        )
    return patterns


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def _say(state: State, text: str) -> None:
    state.print(text, file=sys.stderr)
