"""Putting back what validation, record hooks and failed tries have changed."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from hookfit import Data, Feed, State, hookimpl
from hookfit.builtin.no_trace.four_bit import prevent_repacking
from hookfit.builtin.no_trace.shared_data import data_kept
from hookfit.builtin.no_trace.train_mode import TrainMode
from hookfit.builtin.no_trace.trained_state import TrainedState
from hookfit.builtin.program import Program, data_roots, uses_of_hooks
from hookfit.toolkit import Generators, Journal, Walk, as_tensor, data_parts, is_stateful

Wrapper = Generator[None, Any, Any]

_RECORD_HOOKS = ("transform_record", "on_record")
# After a failed try, the first are called again for the same samples, and the second are not.
_REPEATED = ("transform_batch", "run_forward", "run_backward")
_NOT_REPEATED = ("on_batch_end", "run_gradients", "on_out_of_memory", "on_failed_try")


class NoTrace:
    """Keep validation, record hooks and tries that ran out of memory from changing training.

    It puts back the random number generators, what training changes in the model, the loss and
    `forward`, the position of a loader that validation shares with training, and the train mode.
    """

    per_process = True

    def __init__(self) -> None:
        # That of `fit`, and the one that was given to `train_epoch`, while the run still has it.
        self._feeds: WeakValueDictionary[bool, Feed] = WeakValueDictionary()
        self._val_data: list[object] = []
        self._after_batches = ExitStack()
        self._ways: set[tuple[str, str]] = set()  # As `TrainedState` has learned them.
        self._trained: TrainedState | None = None

    @hookimpl(trylast=True)
    def transform_model(self, state: State, model: nn.Module) -> None:
        self._transformed = model
        prevent_repacking(state)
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

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._program, self._mode = Program(state), TrainMode(state.model)
        state.hooks.intercept(self._mode.guard)
        self._weights = [weight for root in self._program.modules for weight in root.parameters()]
        of_record_hooks = uses_of_hooks(state, *_RECORD_HOOKS)
        self._set_by_record_hooks = {name for uses in of_record_hooks for name in uses.assigned}
        self._is_paused = False
        self._repeated: Journal | None = None
        unused = [hook for hook in _RECORD_HOOKS if not state.hooks.plugins_with(hook)]
        if not (self._val_data or state.hooks.plugins_with(*_RECORD_HOOKS, "run_gradients")):
            unused += ["transform_batch", "on_gradients"]
        state.hooks.retire(self, *unused)

    @hookimpl
    def on_epoch_start(self) -> None:
        self._mode.restore()  # The caller may have used the model between two epochs.

    # These two watch the passes of the first step, in which only training changes anything.
    @hookimpl(tryfirst=True)
    def transform_batch(self, state: State) -> None:
        if state.training:
            self._start(state)
            plain = [weight for weight in self._weights if as_tensor(weight) is not None]
            named = {f"parameter {index}": weight for index, weight in enumerate(plain)}
            self._first_step = Journal(named if self._val_data else {}, copies=False)
        if state.training or not state.optimizers:
            state.hooks.retire(self, "transform_batch")

    @hookimpl(tryfirst=True)
    def on_gradients(self, state: State) -> None:
        if journal := vars(self).pop("_first_step", None):
            written = {change.path: change.new for change in journal.changes()}
            self._start(state).see_first_step(written)
            state.hooks.retire(self, "on_gradients")

    @hookimpl(wrapper=True, tryfirst=True)
    def run_pause(self, state: State) -> Wrapper:
        if not state.optimizers:  # This is `evaluate`, which may calibrate buffers on purpose.
            with Generators(devices=state.devices).kept(), self._data_kept([state.model]):
                return (yield)
        trained = self._start(state)
        self._find_generators()
        try:
            with self._generators_kept(state):
                return (yield)
        finally:
            trained.end_pause()
            if not state.step:  # This was `val_first`. The hooks have yet to start the epoch.
                self._trained = None

    # Innermost, so that it keeps the buffers as other wrappers set them, such as averaged ones.
    @hookimpl(wrapper=True, trylast=True)
    def run_validation(self, state: State) -> Wrapper:
        if not state.optimizers:
            return (yield)
        kept = self._start(state).kept_from_validation(before_training=not state.step)
        with kept as put_back, self._after_batches as stack:
            stack.callback(put_back)
            stack.enter_context(self._data_kept(self._program.modules))
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def transform_record(self, state: State) -> Wrapper:
        return (yield from self.on_record(state))

    @hookimpl(wrapper=True, tryfirst=True)
    def on_record(self, state: State) -> Wrapper:
        self._after_batches.close()  # Record hooks get the model and data as training left them.
        kept = self._start(state).kept_from_hooks(self._weights, self._set_by_record_hooks)
        with self._generators_kept(state), kept:
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def run_gradients(self, state: State) -> Wrapper:
        self._start(state).start_step()
        if self._repeated is None:
            self._repeated = Journal(_repeated_plugins(state), skip=self._not_of_plugins(state))
        self._repeated.renew(self._repeated.changes(thorough=False))
        generators = Generators(self._generators.named, devices=state.devices)
        self._rewind: Callable[[], None] = partial(generators.restore, generators.capture())
        return (yield)

    @hookimpl
    def on_failed_try(self, state: State) -> None:
        assert self._repeated is not None
        self._rewind()
        self._start(state).undo_step()
        self._repeated.undo(
            c for c in self._repeated.changes(everywhere=False) if not self._repeated.is_log(c)
        )

    def state_dict(self) -> dict[str, Any]:
        """A resumed run may validate before it has made a step."""
        return {"ways": sorted(map(list, self._ways))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._ways.update(map(tuple, saved["ways"]))

    def _start(self, state: State) -> TrainedState:
        """As late as possible, so that it takes the program as the hooks have started it."""
        if self._trained is None:
            roots = self._program.trained | {"transformed model": self._transformed}
            in_roots = set(map(id, roots.values()))
            plugins = [
                plugin for plugin in state.hooks.plugins.values() if id(plugin) not in in_roots
            ]
            skip = [*plugins, *state.optimizers, *self._all_data()]
            self._trained = TrainedState(
                roots, skip, self._ways, partial(state.print, file=sys.stderr)
            )
            # A plugin's generator is kept once training has drawn from it. Until then it moves
            # on, so a plugin that logs random samples gets new ones.
            self._find_generators()
            self._states_after_pause = self._generators.capture()
        return self._trained

    def _training_data(self) -> list[object]:
        return [data for feed in self._feeds.values() for data in (feed.given, feed.data)]

    def _all_data(self) -> list[object]:
        return data_parts(*self._training_data(), *self._val_data)

    def _data_kept(self, modules: list[nn.Module]) -> AbstractContextManager[None]:
        return data_kept(self._training_data(), self._val_data, skip=modules)

    def _not_of_plugins(self, state: State) -> list[object]:
        plugins = state.hooks.plugins
        others = [plugins[name] for name in plugins.keys() - _repeated_plugins(state).keys()]
        return [*others, *self._program.modules, *state.optimizers, *self._all_data()]

    def _find_generators(self) -> None:
        """Those of the plugins and of the training data. `TrainedState` has the others."""
        roots = self._program.plugins | data_roots(self._training_data())
        skip = self._program.trained.values()
        self._generators = Generators(Walk(roots, data=self._all_data(), skip=skip).generators())

    @contextmanager
    def _generators_kept(self, state: State) -> Iterator[None]:
        """Undo every draw that could change training."""
        if not self._is_paused:  # Whatever has moved since the last pause was moved by training.
            drawn = self._generators.drawn_since(self._states_after_pause)
            self._ways.update((name, "drawn") for name in drawn)
        named = self._generators.named
        # Before the first step, it is not known which of them training draws from.
        kept = {
            name: named[name] for name in named if not state.step or (name, "drawn") in self._ways
        }
        was_paused, self._is_paused = self._is_paused, True
        try:
            with Generators(kept, devices=state.devices).kept():
                yield
        finally:
            self._is_paused = was_paused
            self._states_after_pause = self._generators.capture()


def _repeated_plugins(state: State) -> dict[str, object]:
    """Those whose own values a failed try must not change. Any with a `state_dict` sees to that."""
    names = set(state.hooks.plugins_with(*_REPEATED)) - set(
        state.hooks.plugins_with(*_NOT_REPEATED)
    )
    plugins = state.hooks.plugins.items()
    return {name: plugin for name, plugin in plugins if name in names and not is_stateful(plugin)}
