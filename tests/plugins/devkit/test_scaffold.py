import errno
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hookfit.toolkit import run_command


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_new_project_installs_and_passes_its_own_tests(tmp_path, capsys):
    assert run_command(["new", "my-demo"]) == 0
    assert 'plugins=["my-demo"]' in capsys.readouterr().out
    target = tmp_path / "installed"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    python("-m", "pip", "install", *offline, "--target", target, "./hookfit-my-demo")
    assert (target / "hookfit_my_demo" / "py.typed").exists()

    alone = {"PYTHONPATH": str(target), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "3 passed" in python("-m", "pytest", "hookfit-my-demo", env=os.environ | alone)


@pytest.mark.parametrize(
    ("name", "title"),
    [("x", "X"), ("top-5", "Top5"), ("none", "NonePlugin"), ("state", "StatePlugin")],
)
def test_any_good_name_gives_working_code(name, title):
    assert run_command(["new", name]) == 0
    (source,) = Path(f"hookfit-{name}").glob("*/__init__.py")
    assert runpy.run_path(source)[title](decay=0.5).decay == 0.5
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not any("$" in f"{path}{path.read_text()}" for path in files)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("GradNoise2", "hookfit new grad-noise2"),
        ("my_plugin", "hookfit new my-plugin"),
        ("hookfit-demo", "hookfit new demo"),
        ("../escape", "hookfit new escape"),
        ("a--b", "hookfit new a-b"),
        ("demo\n", "hookfit new demo"),
        ("", "start with a letter"),
        ("2fast", "start with a letter"),
        ("café", "lower-case letters"),
        ("x" * 31, "up to 30"),
        ("csv", "hookfit-csv already offers"),
        ("devkit", "hookfit_devkit is installed already"),
    ],
)
def test_a_bad_name_is_refused(name, advice, capsys):
    assert run_command(["new", name]) == 1
    assert advice in capsys.readouterr().err
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_overwritten(make, capsys):
    make(Path("hookfit-demo"))
    assert run_command(["new", "demo"]) == 1
    assert "hookfit-demo exists already" in capsys.readouterr().err
    assert os.listdir() == ["hookfit-demo"] and not [*Path().glob("*/*")]


def test_a_failed_write_leaves_no_half_project(monkeypatch, capsys):
    def full_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", full_disk)
    assert run_command(["new", "demo"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert not [*Path().iterdir()]
