"""Running batches in pieces, and trying again with smaller pieces after running out of memory.

This is the `compute` that a `run_gradients` or `run_inference` hook is given. A run without such a
hook never comes here. The plugin decides how a batch is cut. The engine weighs the pieces, keeps
the processes together, and undoes a try that failed.
"""

import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from torch import OutOfMemoryError, Tensor

from hookfit.engine.batch import Inferred, MeetOthers, infer_batch, prepare, train_on_batch
from hookfit.engine.closure import Closure
from hookfit.engine.contracts import Size
from hookfit.engine.run import Run, Session
from hookfit.engine.window import Window
from hookfit.tensors.memory import is_out_of_memory, release_frames
from hookfit.values.errors import PluginError, warn
from hookfit.values.state import State, evolve
from hookfit.values.types import Batch, SplitFunction

T = TypeVar("T")

_MEETINGS = 2  # How often `train_on_batch` and `infer_batch` meet the other processes.


@dataclass(frozen=True)
class _Piece:
    batch: Batch
    size: Size
    source: int  # The index in the window of the batch that it was cut from.
    is_measured: bool  # Whether the means and on_batch_end get it. Not for padding or a done piece.


class _TryFailed(Exception):
    """Every process raises this at the same point, if any of them has run out of memory."""


class StepInPieces:
    """The gradients of one step, computed in pieces.

    Gradients cannot be taken apart again, so a new try starts from the step's first sample. Metrics
    and `on_batch_end` cannot be undone either, so they leave out the samples that they have seen.
    """

    def __init__(self, run: Run, state: State, window: Window, closure: Closure | None) -> None:
        self._run, self._state, self._window, self._closure = run, state, window, closure
        self._pieces = _uncut(window)
        self._forget_new_logs = run.meter.bookmark()

    def compute_gradients(self) -> State:
        life, last = self._run.life, self._state.batch_index + len(self._window.batches) - 1
        try:
            _call_hook("run_gradients", self._run, self._state, self._try)
        finally:
            life.advance(life.latest, batch_index=last, piece_index=0)
        return life.latest

    def _try(self, split: SplitFunction) -> None:
        run = self._run
        pieces, window = _cut(run, self._pieces, split)
        window.fetched = self._window.fetched
        run.updater.zero_grad()
        if self._closure:
            self._closure.start_again(window)
        try:
            for index, state in enumerate(self._states(pieces)):
                work = partial(self._train_on, pieces[index], state, window, index)
                _in_all_processes(run, state, work)
                # Keep these cuts, so that no later piece holds both counted and uncounted samples.
                pieces[index] = replace(pieces[index], is_measured=False)
                self._pieces = pieces
        except _TryFailed:
            run.updater.zero_grad()
            run.call.on_failed_try(run.life.latest)
            self._forget_new_logs()
            raise
        self._window.weight = window.weight

    def _states(self, pieces: list[_Piece]) -> Iterator[State]:
        sources = [piece.source for piece in pieces]
        for index, source in enumerate(sources):
            yield self._run.life.advance(
                self._state,
                batch_index=self._state.batch_index + source,
                piece_index=index - sources.index(source),
                accumulating=index + 1 < len(pieces),
            )

    def _train_on(
        self, piece: _Piece, state: State, window: Window, index: int, meet_others: MeetOthers
    ) -> None:
        run = self._run
        batch = prepare(run, state, piece.batch)
        loss = train_on_batch(run, state, batch, window, index, piece.is_measured, meet_others)
        if self._closure:
            self._closure.remember(state, batch, loss)
        if piece.is_measured:
            self._forget_new_logs = run.meter.bookmark()
        else:
            self._forget_new_logs()


def infer_in_pieces(session: Session, state: State, window: Window) -> Iterator[Inferred]:
    """Send a window of one batch through the model, and yield each piece that is not padding."""
    waiting = _uncut(window)
    done: list[Inferred] = []

    def try_first_piece(split: SplitFunction) -> None:
        pieces, window = _cut(session, waiting, split)
        forget_new_logs = session.meter.bookmark()
        try:
            first = _in_all_processes(session, state, partial(infer_batch, session, state, window))
        except _TryFailed:
            forget_new_logs()
            raise
        waiting[:] = pieces[1:]
        if pieces[0].is_measured:
            done.append(first)

    while waiting:
        _call_hook("run_inference", session, state, try_first_piece)
        if done:
            yield done.pop()
        state = evolve(state, {"piece_index": state.piece_index + 1})


def _call_hook(
    hook: str, session: Session, state: State, attempt: Callable[[SplitFunction], None]
) -> None:
    """Call the hook with a `compute` that makes one try, and check that one has succeeded."""
    succeeded = False

    def compute(split: SplitFunction) -> OutOfMemoryError | None:
        nonlocal succeeded
        if succeeded:
            raise PluginError(f"A {hook} hook called compute() again after it had succeeded.")
        try:
            attempt(split)
        except _TryFailed as failure:
            return OutOfMemoryError(str(failure))
        succeeded = True
        return None

    getattr(session.call, hook)(state, compute)
    if not succeeded:
        raise PluginError(
            f"A {hook} hook returned before its batches were done. Call compute(split) until it "
            "returns None, or raise the error that it returns."
        )


def _in_all_processes(session: Session, state: State, work: Callable[[MeetOthers], T]) -> T:
    """Do one piece's `work`. If it runs out of memory in any process, raise `_TryFailed` in all."""
    meetings = 0

    def meet_others(own_error: str | None = None) -> None:
        nonlocal meetings
        meetings += 1
        if error := session.peers.first_error(own_error):
            raise _TryFailed(error)

    try:
        return work(meet_others)
    except Exception as error:
        is_too_late = meetings == _MEETINGS  # It is on_batch_end's, and the others have gone on.
        if is_too_late or not is_out_of_memory(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{error} (at {place.filename}:{place.lineno})"
        release_frames(error)
    session.call.on_out_of_memory(state)
    raise _TryFailed(session.peers.first_error(message))


def _uncut(window: Window) -> list[_Piece]:
    return [
        _Piece(batch, size, source=index, is_measured=index < window.real)
        for index, (batch, size) in enumerate(zip(window.batches, window.sizes, strict=True))
    ]


def _cut(
    session: Session, given: list[_Piece], split: SplitFunction
) -> tuple[list[_Piece], Window]:
    """The smaller pieces, padded to the same number in every process, and their window."""
    pieces: list[_Piece] = []
    batches: list[Batch] = []  # The latest that `split` returned. Padding is made of their last.
    for whole in given:
        is_padding = not whole.is_measured and not whole.size.samples
        if is_padding and batches:
            continue
        batches = list(split(whole.batch))
        if not batches:
            raise PluginError("split(batch) returned no pieces. To keep a batch, return [batch].")
        if not is_padding:
            pairs = zip(batches, _sizes(session, batches, whole), strict=True)
            pieces += [replace(whole, batch=batch, size=size) for batch, size in pairs]
    window = Window([p.batch for p in pieces], [p.size for p in pieces], fetched=len(pieces))
    session.peers.total_and_pad(window, batches)
    padding = [replace(piece, source=given[-1].source) for piece in _uncut(window)[window.real :]]
    return pieces + padding, window


def _sizes(session: Session, batches: list[Batch], whole: _Piece) -> list[Size]:
    """The sizes of the batches that `whole` was cut into."""
    objective = session.objective
    if not objective.has_own_weights:
        # Even if it is not cut: it may have been counted before its labels were settled.
        return list(map(objective.size_of, batches))
    if len(batches) == 1 and batches[0] is whole.batch:
        return [whole.size]
    return _adding_up(list(map(objective.size_of, batches)), whole.size)


def _adding_up(sizes: list[Size], whole: Size) -> list[Size]:
    """The sizes of a batch's pieces, which together must weigh as much as the batch."""
    total = sum(size.weight for size in sizes)
    if isinstance(total, Tensor) or isinstance(whole.weight, Tensor):
        return sizes  # Comparing them would make the host wait for the device.
    if math.isclose(total, whole.weight, rel_tol=1e-4):
        return sizes
    warn(
        "weight= gives a batch another weight than its pieces together, so the batch's weight is "
        "divided among them by their samples. If the loss is a mean over something else, have "
        "weight= count those items."
    )
    samples = sum(size.samples for size in sizes)
    shares = [whole.weight * size.samples / samples for size in sizes]
    return [Size(size.samples, share, share) for size, share in zip(sizes, shares, strict=True)]
