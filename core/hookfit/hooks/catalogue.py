"""Installed plugins, listed from their entry points and imported only on request."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

from hookfit.values.errors import PluginError, did_you_mean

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
    points = _entry_points()
    matching = [point for point in points if point.name == name]
    if not matching:
        raise _not_installed(name, sorted({point.name for point in points}))
    sources = [_describe(point) for point in matching]
    if len(matching) > 1:
        owners = " and ".join(f"{each.distribution} ({each.target})" for each in sorted(sources))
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


def _not_installed(name: str, installed: list[str]) -> PluginError:
    from hookfit.hooks.installing import first_party_folders, install_command  # Slow to import.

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
