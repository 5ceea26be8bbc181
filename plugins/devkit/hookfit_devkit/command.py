"""The `hookfit` command."""

import argparse
import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import EntryPoint
from pathlib import Path

import hookfit
from hookfit_devkit.scaffold import write_project


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("hookfit", description="Find and write hookfit plugins.")
    parser.add_argument("--version", action="version", version=f"hookfit {hookfit.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    commands.add_parser("plugins", help="list the installed plugins")
    commands.add_parser("hooks", help="list the hooks in calling order")
    new = commands.add_parser("new", help="write a plugin project in ./hookfit-NAME")
    new.add_argument("name", metavar="NAME", help="its name in plugins=[...], such as grad-noise")
    given = parser.parse_args(arguments)

    if given.command == "plugins":
        print(describe_plugins())
    elif given.command == "hooks":
        print(describe_hooks())
    elif given.command == "new":
        try:
            folder = write_project(given.name, Path())
        except hookfit.UsageError as error:
            print(f"hookfit new: {error}", file=sys.stderr)
            return 1
        print(
            f"Wrote {folder}/. Install and test it:\n\n"
            f'    pip install -e "./{folder}[test]"\n'
            f"    pytest {folder}\n\n"
            f'Then train with fit(..., plugins=["{given.name}"]).'
        )
    else:
        parser.print_help()
    return 0


def describe_plugins() -> str:
    found = hookfit.installed_plugins()
    if not found:
        return "No plugin is installed. `hookfit new NAME` starts one."
    offers = Counter(each.name for each in found)
    rows = [("NAME", "DISTRIBUTION", "VERSION", "PURPOSE")]
    for each in found:
        clash = "CLASH: this name is offered twice. " if offers[each.name] > 1 else ""
        rows.append((each.name, each.distribution, each.version, clash + _purpose(each)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _purpose(found: hookfit.InstalledPlugin) -> str:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Keep what an import prints out of the table.
            target = EntryPoint(found.name, found.target, "hookfit").load()
    except (Exception, SystemExit) as error:
        return f"BROKEN: {type(error).__name__}: {_first_paragraph(str(error))}"
    return _first_paragraph(target.__doc__ or "")


def describe_hooks() -> str:
    return "\n".join(
        f"{name}({', '.join(inspect.signature(spec).parameters)})\n"
        f"    {_first_paragraph(spec.__doc__ or '')}"
        for name, spec in vars(hookfit.hookspecs).items()
        if hasattr(spec, "hookfit_spec")
    )


def _first_paragraph(text: str) -> str:
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())
