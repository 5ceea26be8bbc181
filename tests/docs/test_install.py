"""Real installs outside the checkout: from wheels, and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from reference import ROOT

FIT = """
import sys, torch, hookfit
data = [(torch.ones(2, 3), torch.tensor([0, 1]))]
state = hookfit.fit(torch.nn.Linear(3, 2), data, plugins=["csv"], progress=False)
assert hookfit.__file__.startswith(sys.prefix), hookfit.__file__
print([each.name for each in hookfit.installed_plugins()])
print((state.run_dir / "metrics.csv").read_text().count("epoch,1,1"))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def python(tmp_path):
    """A new environment that borrows this one's libraries, apart from hookfit's own."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    own = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    libraries = sysconfig.get_path("purelib")
    for name in os.listdir(libraries):
        if "hookfit" not in name and name != "__pycache__":
            os.symlink(os.path.join(libraries, name), os.path.join(own, name))
    return python


def pip(python, *arguments):
    return run(python, "-m", "pip", *arguments, "--no-index", "--no-build-isolation")


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    for folder in ("core", "plugins/csv"):
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, ignore=ignored)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses symbolic links")


def test_from_wheels(python, source, tmp_path):
    pip(python, "wheel", "--no-deps", "-w", "wheels", source, source / "plugins/csv")
    wheels = list((tmp_path / "wheels").iterdir())
    for wheel in wheels:
        assert f"{wheel.name.split('-')[0]}/py.typed" in zipfile.ZipFile(wheel).namelist()
    pip(python, "install", *wheels)
    assert run(python, "-c", FIT) == "['csv']\n1\n"


def test_from_a_git_url(python, source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
        run("git", *identity, *arguments, cwd=source)
    url = f"git+{source.as_uri()}"
    pip(python, "install", url, f"{url}#subdirectory=plugins/csv")
    assert run(python, "-c", FIT) == "['csv']\n1\n"
