"""The documented install lines, run for real outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from reference import ROOT

EVERYDAY = re.findall(r"^\./plugins/(\w+)$", (ROOT / "everyday.txt").read_text(), re.MULTILINE)
INSTALLING = (ROOT / "docs/installing.md").read_text(encoding="utf-8")
ASK_FOR_TENSORBOARD = """
import hookfit
try:
    hookfit.plugin("tensorboard")
except hookfit.PluginError as error:
    print(str(error).splitlines()[-1])
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses bash and symbolic links")


def documented(start):
    """The one block of the page on installing that starts so."""
    (block,) = re.findall(rf"^```sh\n({re.escape(start)}.*?)^```", INSTALLING, re.M | re.S)
    return block


def readme_program():
    """The README's program, with the second call to `fit` in place of the first."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    program, call = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    replaced, count = re.subn(r"^state = fit\(.*\n", lambda _: call, program, flags=re.M)
    assert count == 1
    return program, replaced


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def shell(tmp_path):
    """Runs bash in a new environment that borrows this one's libraries, apart from hookfit."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    own = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    libraries = sysconfig.get_path("purelib")
    for name in os.listdir(libraries):
        if "hookfit" not in name and name != "__pycache__":
            os.symlink(os.path.join(libraries, name), os.path.join(own, name))
    offline = 'pip() { python -m pip "$@" --no-index --no-build-isolation; }'
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"

    def shell(script, cwd=tmp_path, **variables):
        environment = os.environ | {"PATH": path} | variables
        return run("bash", "-ec", f"{offline}\n{script}", cwd=cwd, env=environment)

    return shell


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    for folder in ("core", "plugins"):
        shutil.copytree(ROOT / folder, tmp_path / "my source" / folder, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "everyday.txt"):
        shutil.copy(ROOT / name, tmp_path / "my source")
    return tmp_path / "my source"


def check_install(shell):
    """The README's program trains, and a missing plugin's error gives a command that works."""
    check = "import hookfit, sys; assert hookfit.__file__.startswith(sys.prefix)\n"
    assert float(shell('python -c "$CODE"', CODE=check + readme_program()[1]).split()[-1]) > 0.9
    command = shell('python -c "$CODE"', CODE=ASK_FOR_TENSORBOARD)
    shell(command)
    listed = set(re.findall(r" hookfit-(\w+) ", shell("hookfit plugins")))
    assert listed == {*EVERYDAY, "tensorboard"} - {"devkit"}  # The devkit has no entry point.
    return command


@pytest.mark.slow
def test_from_a_clone(shell, source):
    shell(documented("pip install -r"), cwd=source)
    assert str(source / "plugins/tensorboard") in check_install(shell)


@pytest.mark.slow
def test_from_wheels(shell, source):
    shell(documented("pip wheel"), cwd=source)
    for wheel in (source / "wheels").iterdir():
        assert f"{wheel.name.split('-')[0]}/py.typed" in zipfile.ZipFile(wheel).namelist()
    shell("pip wheel --no-deps -w wheels ./plugins/tensorboard", cwd=source)
    assert ".whl" in check_install(shell)


@pytest.mark.slow
def test_from_a_git_url(shell, source):
    source = source.rename(source.with_name("repository"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
        run("git", *identity, *arguments, cwd=source)
    shell(documented('pip install "git+'), URL=source.as_uri())
    assert run("git", "rev-parse", "HEAD", cwd=source).strip() in check_install(shell)


@pytest.mark.slow
def test_the_command_needs_no_devkit(shell, source):
    shell("pip install . ./plugins/runs", cwd=source)
    assert "0.40049" in shell('hookfit runs "$OLD"', OLD=str(ROOT / "tests/stored"))
    assert "plugins/devkit" in shell("hookfit hooks 2>&1 || true")
    shell("pip install ./plugins/devkit", cwd=source)
    assert "on_record(state, record)" in shell("hookfit hooks")


def test_both_lines_install_the_same_plugins_and_the_page_lists_the_rest():
    assert re.search(r"\{(.*)\}", documented('pip install "git+'))[1].split(",") == EVERYDAY
    others = set(re.findall(r"\./plugins/(\w+)", INSTALLING))
    assert {each.parent.name for each in ROOT.glob("plugins/*/pyproject.toml")} == {
        *EVERYDAY,
        *others,
    }


@pytest.mark.slow
def test_the_readme_program_checks_under_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    for name, program in zip(("first.py", "second.py"), readme_program(), strict=True):
        (tmp_path / name).write_text(program)
    run(sys.executable, "-m", "mypy", "--strict", "first.py", "second.py")
