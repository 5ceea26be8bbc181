"""The parts of the caller's program that shape training, by their names in a snapshot."""

from collections.abc import Iterable

from torch import nn

from hookfit import State
from hookfit.toolkit import Uses, traits_of, uses_of


def trained_parts(state: State) -> dict[str, object]:
    """The model, the plugins' modules, and the caller's own loss or forward function."""
    parts: dict[str, object] = {"model": state.model}
    parts |= {f"modules.{name}": module for name, module in state.modules.items()}
    for argument in ("loss", "forward"):
        if state.arguments[argument] is not None:
            parts[f"{argument}="] = state.arguments[argument]
    return parts


def data_roots(data: Iterable[object]) -> dict[str, object]:
    """Loaders or their parts, under names like `data0`. A list or a tuple holds only batches."""
    return {f"data{n}": part for n, part in enumerate(data) if type(part) not in (list, tuple)}


def uses_of_hooks(state: State, *hooks: str) -> list[Uses]:
    """What the listed plugins do with names in these hooks, and in the methods that those call."""
    found = []
    for name in state.hooks.plugins_with(*hooks):
        plugin = state.hooks.plugins[name]
        direct = uses_of([plugin, *(getattr(plugin, hook, None) for hook in hooks)])
        helpers = (getattr(type(plugin), read, None) for uses in direct for read in uses.read)
        found += [*direct, *uses_of(helpers)]
    return found


def stop_reads(state: State) -> set[str]:
    """The names that a request to stop may have."""
    return {name for uses in uses_of_hooks(state, "get_stop_reason") for name in uses.read}


class Program:
    """The trained parts and the plugins of one run.

    Attributes:
        trained: The result of `trained_parts`.
        modules: Those of them that are modules.
        plugins: The listed plugins whose state can change training.
    """

    def __init__(self, state: State) -> None:
        self.trained = trained_parts(state)
        self.modules = [part for part in self.trained.values() if isinstance(part, nn.Module)]
        self.plugins = {
            name: plugin
            for name, plugin in state.hooks.plugins.items()
            if not (traits_of(plugin).reports_only or traits_of(plugin).stateless)
        }
