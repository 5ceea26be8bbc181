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

from hookfit.compute.counting import Size
from hookfit.compute.gradients import refuse_per_sample_gradients
from hookfit.compute.objective import checked_output, detached
from hookfit.compute.window import Window
from hookfit.engine.backward import Closure, backward
from hookfit.engine.forward import Inferred, probe_and_forward, settle_labels
from hookfit.engine.run import Run, Session
from hookfit.report.means import measure, without_prediction
from hookfit.report.metrics import Term
from hookfit.tensors.trees import to_device
from hookfit.values.errors import PluginError, warn
from hookfit.values.output import Output
from hookfit.values.state import State, evolve
from hookfit.values.types import Batch, Compute, SplitFunction

T = TypeVar("T")


@dataclass(frozen=True)
class _Piece:
    batch: Batch
    size: Size
    source: int  # The index in the window of the batch that it was cut from.
    is_counted: bool  # Whether metrics and on_batch_end must pass it by: it is padding, or done.


class _Failed(Exception):
    """Every process raises this at the same point, if any of them has run out of memory."""

    def __init__(self, message: str) -> None:
        self.message = message


class Step:
    """The gradients of one step, computed in pieces.

    Gradients cannot be taken apart again, so a new try starts from the step's first sample. Metrics
    and `on_batch_end` cannot be undone either, so they pass by the samples that they have seen.
    """

    def __init__(self, run: Run, state: State, window: Window, closure: Closure | None) -> None:
        self._run, self._state, self._window, self._closure = run, state, window, closure
        self._pieces = _whole(window)
        self._rewind_model = run.traces.bookmark()
        self._rewind_logs = run.meter.bookmark()

    def run(self) -> State:
        life, last = self._run.life, self._state.batch_index + len(self._window.batches) - 1
        try:
            _call_hook("run_gradients", self._run, self._state, self._try)
        finally:
            life.advance(life.latest, batch_index=last, piece_index=0)
        return life.latest

    def _try(self, split: SplitFunction) -> None:
        run, closure = self._run, self._closure
        pieces, window = _cut(run, self._pieces, split)
        window.fetched = self._window.fetched
        run.updater.zero_grad()
        if closure:
            closure.start_again(window)
        try:
            for index, (piece, state) in enumerate(zip(pieces, self._states(pieces), strict=True)):
                self._train_on(piece, state, window, index)
                # Keep these cuts, so that no later piece holds both counted and uncounted samples.
                pieces[index] = replace(piece, is_counted=True)
                self._pieces = pieces
        except _Failed:
            run.updater.zero_grad()
            self._rewind_model()
            self._rewind_logs()
            raise
        self._window.weight = window.weight
        if len(pieces) > len(self._window.batches):
            refuse_per_sample_gradients(self._state.parameters(), len(pieces))

    def _states(self, pieces: list[_Piece]) -> Iterator[State]:
        sources = [piece.source for piece in pieces]
        for index, source in enumerate(sources):
            yield self._run.life.advance(
                self._state,
                batch_index=self._state.batch_index + source,
                piece_index=index - sources.index(source),
                accumulating=index + 1 < len(pieces),
            )

    def _train_on(self, piece: _Piece, state: State, window: Window, index: int) -> None:
        run = self._run
        batch, *outputs = _forward(run, state, window, index)
        size = window.sizes[index]

        def backward_and_measure() -> tuple[Tensor, list[Term], Output | None]:
            output = outputs.pop()  # After an error, nothing else may keep the graph alive.
            if not run.keeps_predictions:
                output = without_prediction(output, run.metrics)
            loss = backward(run, state, output, window, index).detach()
            if piece.is_counted:
                return loss, [], None
            is_wanted = "on_batch_end" in run.dispatch.implemented
            shown = detached(output, size.weight) if is_wanted else None
            return loss, measure(output, size, run.metrics), shown

        loss, terms, shown = _together(run, state, backward_and_measure)
        if self._closure:
            self._closure.remember(state, batch, loss)
        if piece.is_counted:
            return self._rewind_logs()
        run.life.measured += terms
        if shown is not None:
            run.call.on_batch_end(state, batch, shown)
        self._rewind_logs = run.meter.bookmark()


def infer(session: Session, state: State, window: Window) -> Iterator[Inferred]:
    """Send a window of one batch through the model, and yield each piece that is not padding."""
    waiting = _whole(window)
    done: list[Inferred] = []

    def try_first_piece(split: SplitFunction) -> None:
        pieces, window = _cut(session, waiting, split)
        rewind_logs = session.meter.bookmark()
        try:
            batch, output = _forward(session, state, window, 0)
            for_metrics = partial(session.scoring.output_for_metrics, state.model, batch, output)
            own = _together(session, state, for_metrics)
        except _Failed:
            rewind_logs()
            raise
        waiting[:] = pieces[1:]
        if not pieces[0].is_counted:
            done.append(Inferred(state, batch, output, window.sizes[0], own))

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
        except _Failed as failure:
            return OutOfMemoryError(failure.message)
        succeeded = True
        return None

    call: Callable[[State, Compute], object] = getattr(session.call, hook)
    call(state, compute)
    if not succeeded:
        raise PluginError(
            f"A {hook} hook returned before its batches were done. Call compute(split) until it "
            "returns None, or raise the error that it returns."
        )


def _whole(window: Window) -> list[_Piece]:
    pairs = enumerate(zip(window.batches, window.sizes, strict=True))
    return [_Piece(batch, size, index, index >= window.real) for index, (batch, size) in pairs]


def _cut(
    session: Session, given: list[_Piece], split: SplitFunction
) -> tuple[list[_Piece], Window]:
    """The smaller pieces, padded to the same number in every process, and their window."""
    counter = session.objective.counter
    pieces: list[_Piece] = []
    spare: list[Batch] = []
    for whole in given:
        is_padding = whole.is_counted and not whole.size.samples
        if is_padding and spare:
            continue
        spare = list(split(whole.batch))
        if not spare:
            raise PluginError("split(batch) returned no pieces. To keep a batch, return [batch].")
        if not is_padding:
            is_cut = len(spare) > 1 or spare[0] is not whole.batch
            # A batch that was counted before the labels were observed must be counted again.
            is_known = session.objective.has_own_weights and not is_cut
            sizes = [whole.size] if is_known else list(map(counter.size_of, spare))
            if is_cut and session.objective.has_own_weights:
                sizes = _adding_up(sizes, whole.size)
            pairs = zip(spare, sizes, strict=True)
            pieces += [replace(whole, batch=batch, size=size) for batch, size in pairs]
    window = Window.of([each.batch for each in pieces], [each.size for each in pieces])
    session.peers.share(window, spare)
    padding = list(zip(window.batches, window.sizes, strict=True))[window.real :]
    return pieces + [_Piece(*each, given[-1].source, True) for each in padding], window


def _adding_up(sizes: list[Size], whole: Size) -> list[Size]:
    """The sizes of a batch's pieces, which together must weigh as much as the batch."""
    total = sum(each.weight for each in sizes)
    if isinstance(total, Tensor) or isinstance(whole.weight, Tensor):
        return sizes  # Comparing them would make the host wait for the device.
    if math.isclose(total, whole.weight, rel_tol=1e-4):
        return sizes
    warn(
        "weight= gives a batch another weight than its pieces together, so the batch's weight is "
        "divided among them by their samples. If the loss is a mean over something else, have "
        "weight= count those items."
    )
    samples = sum(each.samples for each in sizes)
    shares = [whole.weight * each.samples / samples for each in sizes]
    return [Size(each.samples, share, share) for each, share in zip(sizes, shares, strict=True)]


def _forward(session: Session, state: State, window: Window, index: int) -> tuple[Batch, Output]:
    batch, output = _together(
        session, state, partial(_move_and_forward, session, state, window.batches[index])
    )
    if session.objective.labels.to_settle:
        settle_labels(session, state, window)
    return batch, output if state.split == "predict" else checked_output(output, batch)


def _move_and_forward(session: Session, state: State, batch: Batch) -> tuple[Batch, Output]:
    batch = session.call.transform_batch(state, to_device(batch, state.device))
    return batch, probe_and_forward(session, state, batch)


def _together(session: Session, state: State, work: Callable[[], T]) -> T:
    """Do `work`. If it runs out of memory in any process, raise `_Failed` in all."""
    message = None
    try:
        result = work()
    except OutOfMemoryError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{error} (at {place.filename}:{place.lineno})"
        # The traceback's frames hold the try's tensors. They may hold the error too, and such a
        # cycle would keep the memory until the garbage collector runs.
        error.__traceback__ = error.__cause__ = error.__context__ = None
    if message is not None:
        session.call.on_out_of_memory(state)
    if message := session.peers.first_error(message):
        raise _Failed(message)
    return result
