"""Saving what a run changes outside every `state_dict`, and setting it again after a resume."""

from collections.abc import Generator, Iterator, Mapping
from io import IOBase
from typing import Any, TypedDict

import torch
from torch import nn

from hookfit import Data, Feed, State, hookimpl
from hookfit.builtin.changes.frozen_layers import FrozenLayers
from hookfit.builtin.hidden.first_steps import SavedFirstSteps
from hookfit.builtin.hidden.keeper import ADVICE, Keeper, SavedValues, name_lost, nothing_saved
from hookfit.builtin.program import Program, data_roots, stop_reads
from hookfit.toolkit import Generators, Walk, data_parts, is_a, is_stateful, warn_inexact

Wrapper = Generator[None, Any, Any]


class SavedChanges(TypedDict):
    rank: int  # Of the process that saved them. An added process is given another one's.
    restore: str | None  # The run's `Restore.choice`.
    frozen_layers: dict[str, bool]
    values: SavedValues
    first_steps: SavedFirstSteps | None
    generators: dict[str, Any]  # Those inside the model, the loss and the plugins.


class Changes:
    """Save the values, frozen layers and generators that no `state_dict` holds."""

    per_process = True

    def __init__(self) -> None:
        self._training_data: list[object] = []
        self._val_data: dict[str, Data] = {}
        self._loaded: SavedChanges | None = None  # Until it is applied, after `on_fit_start`.

    @hookimpl(tryfirst=True)
    def transform_data(self, state: State, data: Data) -> None:
        if state.split == "val" and state.optimizers and type(data) not in (list, tuple):
            self._val_data[f"val={state.val_set or ''}"] = data

    @hookimpl
    def transform_feed(self, feed: Feed) -> None:
        if not feed.is_borrowed:
            self._training_data = data_parts(feed.given, feed.data)

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._program, self._rank = Program(state), state.world.rank
        self._restore = state.arguments["restore"]
        state.add_cleanup(vars(self).clear)  # The last State must not keep the data alive.

    # Outermost: what other plugins set as they start is not a change, and must not overwrite one.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_start(self, state: State) -> Wrapper:
        saved, self._in_epoch = self._loaded, state.in_epoch
        if saved is not None:
            _warn_of_cudnn_dropout(state.model)
        result = yield
        self._frozen_layers = FrozenLayers(state.model, saved["frozen_layers"] if saved else {})
        self._start_keeper(state)
        if saved is not None:
            self._load(saved)
        self._loaded = None
        return result

    def _start_keeper(self, state: State) -> None:
        program = self._program
        everything = program.trained | program.plugins
        # What has a `state_dict` saves itself, and `exact-data` saves the training data.
        self._with_state = {name: part for name, part in everything.items() if is_stateful(part)}
        self._roots = {k: part for k, part in everything.items() if k not in self._with_state}
        watched = set(map(id, self._roots.values()))
        others = [plugin for plugin in state.hooks.plugins.values() if id(plugin) not in watched]
        in_data = Walk(
            data_roots(self._training_data), data=self._training_data, skip=program.modules
        )
        self._in_data = {id(place.value) for place in in_data.places if place.holder is None}
        self._keeper = Keeper(
            self._roots | self._val_data,
            stop_reads(state),
            data=self._val_data.values(),
            skip=[
                *(*others, *self._with_state.values(), *self._training_data),
                *(*state.optimizers, *state.parameters(), state.world.sum, state.world.gather),
            ],
            parameters=True,
            saved=[module for root in program.modules for module in root.modules()],
        )

    @hookimpl
    def on_epoch_start(self) -> None:
        self._in_epoch = True

    @hookimpl
    def on_epoch_end(self) -> None:
        self._in_epoch = False

    @hookimpl(tryfirst=True)
    def transform_batch(self, state: State) -> None:
        if state.training:
            self._keeper.rules.first_steps.look()
        if state.training or not state.optimizers:
            state.hooks.retire(self, "transform_batch")

    @hookimpl(wrapper=True, tryfirst=True)
    def on_gradients(self, state: State) -> Wrapper:
        result = yield
        first_steps = self._keeper.rules.first_steps
        first_steps.look()
        if first_steps.looks > 2:
            state.hooks.retire(self, "on_gradients")
        return result

    def state_dict(self) -> Mapping[str, Any]:
        if self._loaded is not None:
            return self._loaded
        saved = SavedChanges(
            rank=self._rank,
            restore=self._restore and self._restore.choice,
            frozen_layers={},
            values=nothing_saved(),
            first_steps=None,
            generators=Generators(self._walk_for_generators().generators()).capture(),
        )
        if not hasattr(self, "_keeper"):  # This snapshot is taken in `on_fit_start`.
            return saved
        values, lost = self._keeper.save(self._in_epoch, leave_out=self._in_data)
        name_lost(lost)
        _name_what_is_not_watched(self._keeper.journal.walk)
        saved["frozen_layers"], saved["values"] = self._frozen_layers.changed(), values
        rules = self._keeper.rules
        saved["first_steps"] = rules.first_steps.state_dict(rules.set_up)
        return saved

    def load_state_dict(self, saved: SavedChanges) -> None:
        self._loaded = saved

    def _load(self, saved: SavedChanges) -> None:
        is_new_choice = self._restore is not None and self._restore.choice != saved["restore"]
        left_out = self._restore.without if is_new_choice else ()
        roots = (*self._roots, *self._with_state, *self._val_data)
        starts = tuple(f"{root}." for root in roots if root not in left_out)

        def is_wanted(path: str) -> bool:
            return f"{path}.".startswith(starts)

        if saved["first_steps"] is not None:
            self._keeper.rules.first_steps.load_state_dict(saved["first_steps"])
        missing = self._keeper.load(saved["values"], is_wanted)
        if saved["rank"] == self._rank:
            places = self._walk_for_generators().by_path
            states = {k: state for k, state in saved["generators"].items() if is_wanted(k)}
            generators = {path: place.value for path in states if (place := places.get(path))}
            Generators(generators).restore(states)
            missing += states.keys() - places.keys()
        if missing:
            warn_inexact(
                f"the saved run had state at {', '.join(missing[:4])}, and this one has nothing "
                "there yet. Create it in __init__."
            )

    def _walk_for_generators(self) -> Walk:
        """A new one each time: a hook may replace a generator."""
        return Walk(self._program.trained | self._program.plugins, skip=self._training_data)


def _name_what_is_not_watched(walk: Walk) -> None:
    for place in walk.places:
        is_iterator = is_a(place.value, Iterator) and not is_a(place.value, IOBase)
        if is_iterator and place.holder is None and not place.in_data:
            warn_inexact(
                f"a snapshot cannot hold the position of the iterator {place.path}. {ADVICE}"
            )
    if walk.unseen:
        warn_inexact(f"{walk.unseen[0]} is too large or too deeply nested to be watched. {ADVICE}")


def _warn_of_cudnn_dropout(model: nn.Module) -> None:
    for name, module in model.named_modules():
        has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if has_dropout and torch.backends.cudnn.is_acceptable(next(module.parameters())):
            return warn_inexact(
                f"cuDNN keeps the dropout state of the RNN {name!r} where it cannot be saved. Use "
                "nn.Dropout between RNNs of one layer, or set torch.backends.cudnn.enabled = False."
            )
