"""Putting back what validation, record hooks and failed tries have changed."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from hookfit import Data, Feed, State, hookimpl
from hookfit.builtin.no_trace.buffers import TrainedBuffers
from hookfit.builtin.no_trace.shared_data import position_kept
from hookfit.builtin.program import Program
from hookfit.toolkit import Generators, data_generators

Wrapper = Generator[None, Any, Any]


class NoTrace:
    """Keep validation, record hooks and tries that ran out of memory from changing training.

    It puts back the random number generators, the model's buffers, and the position of a loader
    that validation shares with training.
    """

    def __init__(self) -> None:
        # That of `fit`, and the one that was given to `train_epoch`, while the run still has it.
        self._feeds: WeakValueDictionary[bool, Feed] = WeakValueDictionary()
        self._val_data: list[Data] = []
        self._after_batches = ExitStack()

    @hookimpl(trylast=True)
    def transform_model(self, state: State, model: nn.Module) -> None:
        self._transformed = model
        state.add_cleanup(vars(self).clear)  # The last State must not keep the data alive.

    @hookimpl(tryfirst=True, specname="transform_data")
    def note_given_data(self, state: State, data: Data) -> None:
        if not state.training:
            self._val_data.append(data)

    @hookimpl(trylast=True, specname="transform_data")
    def note_transformed_data(self, state: State, data: Data) -> None:
        self.note_given_data(state, data)

    @hookimpl(trylast=True)
    def transform_feed(self, feed: Feed) -> None:
        self._feeds[feed.is_borrowed] = feed

    # Outermost, so that it takes the run as other plugins have started it.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_start(self, state: State) -> Wrapper:
        result = yield
        self._program = Program(state)
        self._buffers = TrainedBuffers(self._program.modules)
        self._is_paused = False
        # The names of the generators that training uses. A plugin's joins them once training has
        # drawn from it. Until then it moves on, so a plugin that logs random samples gets new ones.
        self._used_in_training: set[str] = set()
        self._find_generators()
        self._states_after_pause = self._generators.capture()
        for hook in ("transform_record", "on_record"):
            if not state.hooks.plugins_with(hook):
                state.hooks.retire(self, hook)
        return result

    @hookimpl(wrapper=True, tryfirst=True)
    def run_pause(self, state: State) -> Wrapper:
        of_data = data_generators(*self._training_data(), *self._val_data)
        if not state.optimizers:  # This is `evaluate`, which may calibrate buffers on purpose.
            with Generators(of_data, devices=state.devices).kept():
                return (yield)
        self._find_generators()
        with self._generators_kept(state, of_data):
            return (yield)

    # Innermost, so that it keeps the buffers as other wrappers set them, such as averaged ones.
    @hookimpl(wrapper=True, trylast=True)
    def run_validation(self, state: State) -> Wrapper:
        if not state.optimizers:
            return (yield)
        roots = [self._transformed, *self._program.modules]
        with self._buffers.kept_from_validation(roots) as put_back, self._after_batches as stack:
            stack.callback(put_back)
            stack.enter_context(position_kept(self._training_data(), self._val_data))
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def transform_record(self, state: State) -> Wrapper:
        return (yield from self.on_record(state))

    @hookimpl(wrapper=True, tryfirst=True)
    def on_record(self, state: State) -> Wrapper:
        self._after_batches.close()  # Record hooks get the model and data as training left them.
        with self._generators_kept(state, {}), self._buffers.kept_from_hooks():
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def run_gradients(self, state: State) -> Wrapper:
        generators = Generators(self._generators.named, devices=state.devices)
        states, restore_buffers = generators.capture(), self._buffers.remember()

        def rewind() -> None:
            generators.restore(states)
            restore_buffers()

        self._rewind_step: Callable[[], None] = rewind
        try:
            return (yield)
        finally:
            del self._rewind_step  # This frees the copies of the buffers.

    @hookimpl
    def on_failed_try(self) -> None:
        self._rewind_step()

    def _training_data(self) -> list[Data]:
        return [data for feed in self._feeds.values() for data in (feed.given, feed.data)]

    def _find_generators(self) -> None:
        of_trained_parts, of_plugins = self._program.find_generators()
        self._generators = Generators(of_trained_parts | of_plugins)
        self._used_in_training |= of_trained_parts.keys()

    @contextmanager
    def _generators_kept(self, state: State, others: dict[str, Any]) -> Iterator[None]:
        """Undo every draw that could change training."""
        with self._training_paused():
            named = self._generators.named
            kept = {name: named[name] for name in named.keys() & self._used_in_training}
            with Generators(kept | others, devices=state.devices).kept():
                yield

    @contextmanager
    def _training_paused(self) -> Iterator[None]:
        """Whatever has changed since the last pause was changed by training."""
        if self._is_paused:  # This is the record of a validation.
            yield
            return
        self._used_in_training |= self._generators.drawn_since(self._states_after_pause)
        self._buffers.training_pauses()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._states_after_pause = self._generators.capture()
            self._buffers.training_goes_on()
