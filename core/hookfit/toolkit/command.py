"""The `hookfit` command. Plugins supply its subcommands, as entry points in `hookfit.commands`."""

import argparse
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from hookfit.values.errors import HookfitError, PluginError, did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Command = Callable[[list[str]], int | None]


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the `hookfit` command, and return its exit status.

    A subcommand is a function that takes the words after its name. The first line of its docstring
    is its line in the help. A `HookfitError` that it raises is printed without a traceback.

    Args:
        arguments: The words after `hookfit`. The default is those of this process.

    Example:
        sys.exit(run_command(["--version"]))
    """
    from importlib.metadata import entry_points  # Slow to import, and training never needs it.

    words = list(sys.argv[1:] if arguments is None else arguments)
    offered: dict[str, EntryPoint] = {}
    for point in sorted(entry_points(group="hookfit.commands"), key=lambda point: point.name):
        offered.setdefault(point.name, point)
    if not words or words[0] not in offered:
        return _explain(words, offered)
    try:
        status = _load(offered[words[0]])(words[1:])
        sys.stdout.flush()
    except HookfitError as error:
        print(f"hookfit {words[0]}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status or 0


def _load(command: "EntryPoint") -> Command:
    try:
        return cast(Command, command.load())
    except Exception as error:
        raise PluginError(
            f"{command.module} failed on import: {type(error).__name__}: {error}. "
            "Reinstall it with its dependencies."
        ) from error


def _explain(words: list[str], offered: Mapping[str, "EntryPoint"]) -> int:
    """Print the help or the version, or say that there is no such command."""
    parser = argparse.ArgumentParser("hookfit", description="Run a command of a hookfit plugin.")
    version = sys.modules["hookfit"].__version__
    parser.add_argument("--version", action="version", version=f"hookfit {version}")
    if words and not words[0].startswith("-"):
        parser.error(_not_installed(words[0], list(offered)))
    listing = parser.add_subparsers(
        title="commands", description=None if offered else "None is installed."
    )
    if words == ["--version"]:  # This prints it and exits. Only the help must import the plugins.
        parser.parse_args(words)
    for name, command in offered.items():
        try:
            summary = (inspect.getdoc(_load(command)) or "").partition("\n")[0]
        except PluginError as error:
            summary = f"BROKEN: {error}"
        listing.add_parser(name, help=summary.replace("%", "%%"))
    parser.parse_args(words)
    parser.print_help()
    return 0


def _not_installed(name: str, offered: list[str]) -> str:
    from hookfit.hooks.installing import first_party_folders, install_command  # Slow to import.

    folders = first_party_folders("first_party_commands.json")
    if name in folders:
        return (
            f"the command {name!r} comes with a current hookfit-{folders[name]}. Install it with:\n"
            f"    {install_command(folders[name])}"
        )
    return (
        f"there is no command {name!r}.{did_you_mean(name, [*offered, *folders])} "
        f"Installed: {', '.join(offered) or 'none'}."
    )
