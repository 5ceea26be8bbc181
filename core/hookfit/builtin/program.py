"""The parts of the caller's program that shape training, by their names in a snapshot."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from hookfit import State
from hookfit.toolkit import code_generators, traits_of


def trained_parts(state: State) -> dict[str, object]:
    """The model, the plugins' modules, and the caller's own loss or forward function."""
    parts: dict[str, object] = {"model": state.model}
    parts |= {f"modules.{name}": module for name, module in state.modules.items()}
    for argument in ("loss", "forward"):
        if state.arguments[argument] is not None:
            parts[f"{argument}="] = state.arguments[argument]
    return parts


class Program:
    """The trained parts and the plugins of one run.

    Attributes:
        trained: The result of `trained_parts`.
        modules: Those of them that are modules.
        plugins: The listed plugins that can change training.
    """

    def __init__(self, state: State) -> None:
        self.trained = trained_parts(state)
        self.modules = [part for part in self.trained.values() if isinstance(part, nn.Module)]
        self.plugins = {
            name: plugin
            for name, plugin in state.hooks.plugins.items()
            if not traits_of(plugin).reports_only
        }

    def find_generators(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of the trained parts, and those that only plugins hold.

        Call it each time that they are needed: a model may create one in its first forward pass.
        """
        trained = code_generators(self.trained)
        return trained, code_generators(self.plugins, skip=[*self.modules, *trained.values()])


def remember_attributes(parts: Iterable[object]) -> Callable[[], None]:
    """A function that gives the attributes of these objects their present values again."""
    attributes = [(vars(part), dict(vars(part))) for part in parts]
    # A list among them may be an order that `__iter__` shuffles in place.
    values = (value for _, kept in attributes for value in kept.values())
    lists = [(value, value.copy()) for value in values if type(value) is list]

    def put_back() -> None:
        for live, kept in attributes:
            live.update(kept)
        for live_list, kept_list in lists:
            live_list[:] = kept_list

    return put_back
