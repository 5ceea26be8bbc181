"""Saving what a run changes outside every `state_dict`, and setting it again after a resume."""

from collections.abc import Generator, Mapping
from typing import Any, TypedDict

import torch
from torch import nn

from hookfit import Feed, State, hookimpl
from hookfit.builtin.changes.attributes import Attributes, SavedAttributes
from hookfit.builtin.changes.frozen_layers import FrozenLayers
from hookfit.builtin.program import Program
from hookfit.toolkit import Generators, data_parts, has_state, warn_inexact

Wrapper = Generator[None, Any, Any]


class SavedChanges(TypedDict):
    rank: int  # Of the process that saved them. An added process is given another one's.
    frozen_layers: dict[str, bool]
    attributes: SavedAttributes
    generators: dict[str, Any]  # Those inside the model, the loss and the plugins.


class Changes:
    """Save the attributes, frozen layers and generators that no `state_dict` holds."""

    per_process = True

    def __init__(self) -> None:
        self._data: object = None
        self._loaded: SavedChanges | None = None  # Until it is applied, after `on_fit_start`.

    @hookimpl
    def transform_feed(self, feed: Feed) -> None:
        if not feed.is_borrowed:
            self._data = feed.given

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._program, self._rank = Program(state), state.world.rank
        # What has a state_dict and is not a module saves its own attributes.
        watched = {
            name: part
            for name, part in self._program.trained.items()
            if isinstance(part, nn.Module) or not has_state(part)
        }
        plugins = {name: x for name, x in state.hooks.plugins.items() if not has_state(x)}
        data = {f"data{index}": part for index, part in enumerate(data_parts(self._data))}
        self._attributes = Attributes(watched, plugins, data)
        self._frozen_layers = FrozenLayers(state.model)
        state.add_cleanup(vars(self).clear)  # The last State must not keep the data alive.

    # Outermost: what other plugins set as they start is not a change, and must not overwrite one.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_start(self, state: State) -> Wrapper:
        saved, self._in_epoch = self._loaded, state.in_epoch
        if saved is not None:
            _warn_of_lost_state(state, saved)
        result = yield
        self._frozen_layers.start(saved["frozen_layers"] if saved else {})
        self._attributes.start(saved["attributes"] if saved else None)
        if saved is not None and saved["rank"] == self._rank:
            self._restore_generators(saved["generators"])
        self._loaded = None
        return result

    # A resumed epoch does not call `on_epoch_start` again, so what those hooks set is saved.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_epoch_start(self, state: State) -> Wrapper:
        self._in_epoch = True
        if not state.hooks.plugins_with("on_epoch_start"):
            return (yield)
        with self._attributes.watching_epoch_start():
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def on_gradients(self, state: State) -> Wrapper:
        result = yield
        self._attributes.see_first_step()
        state.hooks.retire(self, "on_gradients")
        return result

    @hookimpl
    def on_epoch_end(self) -> None:
        self._in_epoch = False

    def state_dict(self) -> Mapping[str, Any]:
        return self._loaded or SavedChanges(
            rank=self._rank,
            frozen_layers=self._frozen_layers.changed(),
            attributes=self._attributes.state_dict(self._in_epoch),
            generators=self._find_generators().capture(),
        )

    def load_state_dict(self, saved: SavedChanges) -> None:
        self._loaded = saved

    def _find_generators(self) -> Generators:
        of_trained_parts, of_plugins = self._program.find_generators()
        return Generators(of_trained_parts | of_plugins)

    def _restore_generators(self, states: dict[str, Any]) -> None:
        generators = self._find_generators()
        generators.restore(states)
        owners = tuple(f"{owner}." for owner in (*self._program.trained, *self._program.plugins))
        for name in states.keys() - generators.named.keys():
            if name.startswith(owners):
                warn_inexact(
                    f"the saved run had a random number generator at {name}, and this one has none "
                    "there yet. Create it in __init__."
                )


def _warn_of_lost_state(state: State, saved: SavedChanges) -> None:
    if lost := saved["attributes"]["lost"]:
        warn_inexact(
            f"the saved run changed {', '.join(lost[:4])}, which a snapshot cannot hold. Keep such "
            "state in buffers, or return it from get_extra_state or state_dict."
        )
    for name, module in state.model.named_modules():
        has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if has_dropout and torch.backends.cudnn.is_acceptable(next(module.parameters())):
            return warn_inexact(
                f"cuDNN keeps the dropout state of the RNN {name!r} where it cannot be saved. Use "
                "nn.Dropout between RNNs of one layer, or set torch.backends.cudnn.enabled = False."
            )
