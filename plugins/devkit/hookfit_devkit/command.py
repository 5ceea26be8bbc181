"""The commands `hookfit plugins`, `hookfit hooks` and `hookfit new`."""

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


def list_plugins(arguments: list[str]) -> None:
    """List the built-in and the installed plugins."""
    parser = argparse.ArgumentParser("hookfit plugins", description=list_plugins.__doc__)
    parser.parse_args(arguments)
    print(f"{describe_builtin()}\n\n{describe_plugins()}")


def list_hooks(arguments: list[str]) -> None:
    """List the hooks in calling order."""
    parser = argparse.ArgumentParser("hookfit hooks", description=list_hooks.__doc__)
    parser.parse_args(arguments)
    print(describe_hooks())


def new_project(arguments: list[str]) -> None:
    """Write a plugin project in ./hookfit-NAME."""
    parser = argparse.ArgumentParser("hookfit new", description=new_project.__doc__)
    parser.add_argument("name", metavar="NAME", help="its name in plugins=[...], like grad-noise")
    name = parser.parse_args(arguments).name
    folder = write_project(name, Path())
    print(
        f"Wrote {folder}/. Install and test it:\n\n"
        f'    pip install -e "./{folder}[test]"\n'
        f"    pytest {folder}\n\n"
        f'Then train with fit(..., plugins=["{name}"]).'
    )


def describe_builtin() -> str:
    rows = [("BUILT IN", "SWITCH OFF WITH", "PURPOSE")]
    rows += [(x.name, f"no:{x.name}", _purpose(x.target)) for x in hookfit.builtin_plugins()]
    return _table(rows)


def describe_plugins() -> str:
    found = hookfit.installed_plugins()
    if not found:
        return "No plugin is installed. `hookfit new NAME` starts one."
    offers = Counter(each.name for each in found)
    rows = [("NAME", "DISTRIBUTION", "VERSION", "PURPOSE")]
    for name, distribution, version, target in found:
        clash = "CLASH: this name is offered twice. " if offers[name] > 1 else ""
        rows.append((name, distribution, version, clash + _purpose(target)))
    return _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _purpose(target: str) -> str:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Keep what an import prints out of the table.
            loaded = EntryPoint("", target, "hookfit").load()
    except (Exception, SystemExit) as error:
        return f"BROKEN: {type(error).__name__}: {_first_paragraph(str(error))}"
    return _first_paragraph(loaded.__doc__ or "")


def describe_hooks() -> str:
    return "\n".join(
        f"{name}({', '.join(inspect.signature(spec).parameters)})\n"
        f"    {_first_paragraph(spec.__doc__ or '')}"
        for name, spec in vars(hookfit.hookspecs).items()
        if hasattr(spec, "hookfit_spec")
    )


def _first_paragraph(text: str) -> str:
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())
