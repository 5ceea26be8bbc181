import sys
from importlib.metadata import entry_points

import pytest

from hookfit.hooks.installing import first_party_folders
from hookfit.toolkit import run_command

SOURCE = '''
from hookfit import UsageError

def main(arguments):
    """Greet 100% of them."""
    if not arguments:
        raise UsageError("Name someone.")
    print("Hello", *arguments)
'''


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "greeter.py").write_text(SOURCE)
    (folder := tmp_path / "greeter-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: greeter\nVersion: 1\n")
    points = "[hookfit.commands]\ngreet = greeter:main\nbroken = absent_module:main\n"
    (folder / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("greeter", None)


def test_an_installed_command_gets_its_arguments(capsys):
    assert run_command(["greet", "--version", "you"]) == 0
    assert capsys.readouterr().out == "Hello --version you\n"


def test_errors_have_no_traceback(capsys):
    assert run_command(["greet"]) == run_command(["broken"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert first == "hookfit greet: Name someone."
    assert second.startswith("hookfit broken: absent_module failed on import")


def test_the_help_lists_all_even_if_one_is_broken(capsys):
    assert run_command([]) == 0
    printed = capsys.readouterr().out
    assert "Greet 100% of them." in printed and "BROKEN: absent_module" in printed


def test_a_typo_gets_a_suggestion_and_imports_nothing(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command(["great"])
    assert "Did you mean 'greet'?" in capsys.readouterr().err and "greeter" not in sys.modules


def test_the_core_knows_where_each_of_its_commands_comes_from():
    owners = {each.name: each.dist.name for each in entry_points(group="hookfit.commands")}
    listed = first_party_folders("first_party_commands.json")
    assert {name: f"hookfit-{folder}" for name, folder in listed.items()} == {
        name: owner for name, owner in owners.items() if owner.startswith("hookfit-")
    }
