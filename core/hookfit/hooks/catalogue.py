"""Turning the `plugins` argument into objects. An installed one is imported only on request."""

import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hookfit.hooks.defaults import OFF, builtin_plugins, is_off_switch
from hookfit.values.errors import PluginError, did_you_mean
from hookfit.values.types import Plugins

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class InstalledPlugin(NamedTuple):
    """An entry point of the group `hookfit`. `target` is what it imports, as `module:name`."""

    name: str
    distribution: str
    version: str
    target: str


def installed_plugins() -> list[InstalledPlugin]:
    """The plugins that can be asked for by name. None of them is imported.

    Example:
        for found in installed_plugins():
            print(found.name, found.distribution)
    """
    return sorted(map(_describe, _entry_points()))


def plugin(name: str, /, **options: object) -> Any:
    """Build an installed plugin from its entry-point name, as a config file would.

    Example:
        plugins = [plugin(name, **options) for name, options in config["plugins"].items()]
    """
    if is_off_switch(name) and not options:
        return name
    points = _entry_points()
    matching = [point for point in points if point.name == name]
    if not matching:
        raise _not_installed(name, sorted({point.name for point in points}))
    sources = [_describe(point) for point in matching]
    if len(matching) > 1:
        owners = " and ".join(
            f"{source.distribution} ({source.target})" for source in sorted(sources)
        )
        raise PluginError(
            f"The plugin name {name!r} is offered by {owners}. "
            "Import the one you mean and pass an instance, or uninstall the other."
        )
    origin = f"Plugin {name!r} of the distribution {sources[0].distribution}"
    try:
        target = matching[0].load()
    except Exception as error:
        raise PluginError(
            f"{origin} failed on import: {type(error).__name__}: {error}. "
            f"Check that {sources[0].target} exists, and reinstall it with its dependencies."
        ) from error
    builds = inspect.isclass(target) or inspect.isfunction(target)
    if not builds or hasattr(target, "hookfit_impl"):
        if options:
            raise PluginError(f"{origin} takes no options. Leave out {', '.join(options)}.")
        return target
    signature = inspect.signature(target)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise PluginError(
            f"{origin} cannot be built: {error}. Pass plugin({name!r}, ...) with its options: "
            f"{', '.join(signature.parameters) or 'it has none'}."
        ) from None
    return target(**options)


def name_plugins(plugins: Plugins) -> tuple[dict[str, object], list[str]]:
    """The listed plugins by name, and the entries such as "no:splits".

    If two plugins share a name, the second is called `Name#2`.
    """
    if isinstance(plugins, (set, frozenset, Mapping)):
        raise PluginError(f"plugins= is a {type(plugins).__name__}. Pass a list: order matters.")
    if not isinstance(plugins, (list, tuple, Iterator)):
        plugins = () if plugins is None else [plugins]
    named: dict[str, object] = {}
    off_switches: list[str] = []
    listed: list[object] = []
    for given in plugins:
        if is_off_switch(given):
            off_switches.append(str(given))
            continue
        if inspect.isclass(given):
            raise PluginError(
                f"Plugin {given.__name__!r} is a class. Pass an instance: {given.__name__}()."
            )
        built: Any = plugin(given) if isinstance(given, str) else given
        has_own_name = inspect.isroutine(built) or inspect.ismodule(built)
        name = base = built.__name__ if has_own_name else type(built).__name__
        if any(given is other or (isinstance(given, str) and given == other) for other in listed):
            raise PluginError(
                f"Plugin {name!r} is listed twice, so its hooks would run twice. List it once."
            )
        listed.append(given)
        number = 1
        while name in named:
            number += 1
            name = f"{base}#{number}"
        named[name] = built
    return named, off_switches


def _not_installed(name: str, installed: list[str]) -> PluginError:
    from hookfit.hooks.installing import first_party_folders, install_command  # Slow to import.

    if any(name == builtin.name for builtin in builtin_plugins()):
        return PluginError(
            f"Plugin {name!r} is built in and already on. Leave it out, or pass {OFF + name!r} to "
            "switch it off."
        )
    folders = first_party_folders()
    if name in folders:
        return PluginError(
            f"No installed plugin is named {name!r}. It is part of hookfit-{folders[name]}. "
            f"Install that with:\n\n    {install_command(folders[name])}"
        )
    return PluginError(
        f"No installed plugin is named {name!r}.{did_you_mean(name, [*installed, *folders])} "
        f"Installed: {', '.join(installed) or 'none'}. To add one, pip install its distribution."
    )


def _entry_points() -> list["EntryPoint"]:
    from importlib.metadata import entry_points  # Slow to import, and most runs never need it.

    return list(entry_points(group="hookfit"))


def _describe(point: "EntryPoint") -> InstalledPlugin:
    assert point.dist is not None
    return InstalledPlugin(point.name, point.dist.name, point.dist.version, point.value)
