import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

import hookfit
from hookfit.toolkit import run_command
from reference import HOOKS, make_batches, make_model


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with one entry point on the path."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(distribution, name, source):
        (tmp_path / f"{distribution}.py").write_text(source)
        folder = tmp_path / f"{distribution}-1.2.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.2\n")
        (folder / "entry_points.txt").write_text(f"[hookfit]\n{name} = {distribution}:Plugin\n")

    return write


def tables(capsys):
    """Those of the built-in plugins and of the installed ones."""
    assert run_command(["plugins"]) == 0
    printed = capsys.readouterr().out.split("\n\n")
    return [[re.split(r"  +", line) for line in table.splitlines()] for table in printed]


def test_plugins_lists_the_built_in_ones_and_how_to_switch_them_off(capsys):
    header, *rows = tables(capsys)[0]
    assert header == ["BUILT IN", "SWITCH OFF WITH", "PURPOSE"]
    names, switches, purposes = zip(*rows, strict=True)
    assert {"audit", "splits", "changes", "no-trace", "exact-data"} <= set(names)
    assert not any("BROKEN" in purpose for purpose in purposes)
    assert not hookfit.fit(make_model(), make_batches(4), plugins=list(switches)).hooks.builtin


def test_plugins_lists_all_with_their_purpose(install, capsys):
    source = 'print("hi")\nclass Plugin:\n    """Say a\n    word.\n\n    More."""'
    install("talker", "talk", source)
    header, *rows = tables(capsys)[1]
    assert header == ["NAME", "DISTRIBUTION", "VERSION", "PURPOSE"]
    assert [row[0] for row in rows] == [each.name for each in hookfit.installed_plugins()]
    assert ["talk", "talker", "1.2", "Say a word."] in rows


def test_plugins_marks_the_broken_and_goes_on(install, capsys):
    install("needy", "a", "import absent_dependency")
    install("quitter", "b", "raise SystemExit('no licence')")
    install("hollow", "c", "")
    install("rival", "csv", "class Plugin: ...")
    purposes = {row[1]: row[-1] for row in tables(capsys)[1]}
    assert purposes["needy"] == "BROKEN: ModuleNotFoundError: No module named 'absent_dependency'"
    assert purposes["quitter"] == "BROKEN: SystemExit: no licence"
    assert purposes["hollow"].startswith("BROKEN: AttributeError")
    assert purposes["rival"].startswith("CLASH") and purposes["hookfit-csv"].startswith("CLASH")


def test_hooks_come_in_the_order_of_a_real_run(capsys):
    assert run_command(["hooks"]) == 0
    printed = capsys.readouterr().out
    assert "on_record(state, record)\n    A record is final." in printed
    called = []

    def noting(hook):
        def call():
            called.append(hook)

        def wrap():
            call()
            return (yield)

        def in_pieces(compute):
            call()
            while compute(lambda batch: [batch]):
                pass

        if hook in ("run_gradients", "run_inference"):
            return hookfit.hookimpl(specname=hook)(in_pieces)
        wrapper = hook.startswith("run_")
        return hookfit.hookimpl(specname=hook, wrapper=wrapper)(wrap if wrapper else call)

    batches = make_batches(4, 4)
    model = make_model()

    def run_out_once(gradient):
        if "on_out_of_memory" not in called:
            raise torch.OutOfMemoryError

    next(model.parameters()).register_hook(run_out_once)
    hookfit.fit(model, batches, val=batches, accumulate=2, plugins=list(map(noting, HOOKS)))
    # These two come after every step as well. They are listed where the epoch calls them.
    order = [*dict.fromkeys(called)]
    for hook in ("get_stop_reason", "on_save_point"):
        order.remove(hook)
        order.insert(-1, hook)
    order.append("on_scores")  # Only evaluate calls it.
    assert re.findall(r"^\w+", printed, re.MULTILINE) == order


def test_without_a_command_it_shows_help(capsys):
    assert run_command([]) == 0
    assert re.search("hooks.*new.*plugins", capsys.readouterr().out)


@pytest.mark.slow
def test_the_script_is_installed():
    script = Path(sysconfig.get_path("scripts"), "hookfit")
    done = subprocess.run([script, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"hookfit {hookfit.__version__}\n"
