"""The one list of the built-in plugins, whose code is in `hookfit/builtin/`."""

import pkgutil
from collections.abc import Collection
from typing import NamedTuple

from hookfit.values.errors import PluginError, did_you_mean

# Comes before a built-in's name in errors and snapshots, so that it clashes with no other plugin's.
BUILTIN = "builtin:"
OFF = "no:"


class BuiltinPlugin(NamedTuple):
    """A plugin that every run has, unless `plugins` holds `"no:<name>"`.

    Attributes:
        target: Its class, as `module:name`.
        inexact_without: Why a resume without it is not exact, or None if that makes no difference.
    """

    name: str
    target: str
    inexact_without: str | None = None


# They are called in this order, so the first one's wrappers are the outermost.
_BUILTIN_PLUGINS = (
    BuiltinPlugin("describe", "hookfit.builtin.describe.plugin:Describe"),
    BuiltinPlugin("audit", "hookfit.builtin.audit:Audit"),
    BuiltinPlugin("splits", "hookfit.builtin.splits.plugin:Splits"),
    BuiltinPlugin(
        "no-trace",
        "hookfit.builtin.no_trace.plugin:NoTrace",
        "validation and records may have changed training",
    ),
    BuiltinPlugin(
        "changes",
        "hookfit.builtin.changes.plugin:Changes",
        "state that no state_dict holds is not restored",
    ),
    BuiltinPlugin(
        "exact-data",
        "hookfit.builtin.exact_data.plugin:ExactData",
        "the data may not come back to the same batches",
    ),
)


def builtin_plugins() -> list[BuiltinPlugin]:
    """The plugins that are on by default, in the order in which they are called.

    Example:
        fit(model, data, plugins=[f"no:{found.name}" for found in builtin_plugins()])
    """
    return list(_BUILTIN_PLUGINS)


def is_off_switch(plugin: object) -> bool:
    """Whether this entry of `plugins` is one like "no:splits". A misspelt name is an error."""
    if not isinstance(plugin, str) or not plugin.startswith(OFF):
        return False
    switches = [OFF + builtin.name for builtin in _BUILTIN_PLUGINS]
    if plugin not in switches:
        raise PluginError(
            f"{plugin!r} names no built-in plugin.{did_you_mean(plugin, switches)} The choices are "
            f"{', '.join(switches)}. Any other plugin is off unless you list it."
        )
    return True


def build_builtin(off_switches: Collection[str]) -> dict[str, object]:
    """A new instance of each built-in plugin that is on, by name."""
    return {
        builtin.name: pkgutil.resolve_name(builtin.target)()
        for builtin in _BUILTIN_PLUGINS
        if OFF + builtin.name not in off_switches
    }
