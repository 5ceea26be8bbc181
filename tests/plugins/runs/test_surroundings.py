"""The command line and the git repository, as run.json has them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from plugins.runs.parts import stored, train


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", "project", *identity, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The main script, committed in a repository that is not the working directory."""
    (path := tmp_path / "project" / "train.py").parent.mkdir()
    path.write_text("")
    git("init", "-b", "trial")
    git("add", ".")
    git("commit", "--no-gpg-sign", "-m", "first")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(path), raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return path


def recorded():
    train(epochs=0)
    return stored()["git"]


def test_git_is_asked_about_the_script(script):
    git("remote", "add", "origin", "https://me:pw@example.invalid/a.git")
    script.with_name("output.txt").write_text("An untracked file changes no code.")
    assert recorded() == {
        "commit": git("rev-parse", "HEAD"),
        "branch": "trial",
        "dirty": False,
        "remote": "https://<hidden>@example.invalid/a.git",
        "problem": None,
    }
    script.write_text("changed = True")
    assert recorded()["dirty"] is True


def test_a_script_that_was_never_committed_is_dirty(script):
    git("rm", "--cached", "train.py")
    git("commit", "--no-gpg-sign", "-m", "second")
    git("checkout", "--detach")
    found = recorded()
    assert found["dirty"] is True and found["branch"] is None


def test_without_a_script_the_working_directory_counts(script, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__")
    outside = recorded()
    assert outside["commit"] is None and outside["dirty"] is None and outside["problem"]
    commit = git("rev-parse", "HEAD")
    monkeypatch.chdir(script.parent)
    assert recorded()["commit"] == commit


def test_without_git(script, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert recorded()["problem"].startswith("git cannot be run")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_a_slow_repository_still_gives_its_commit(script):
    (hook := Path("slow.sh").absolute()).write_text("#!/bin/sh\nsleep 8\n")
    hook.chmod(0o755)
    git("config", "core.fsmonitor", str(hook))
    found = recorded()
    assert found["commit"] == git("rev-parse", "HEAD") and found["dirty"] is None
    assert "took over 3 seconds" in found["problem"]


def test_no_credential_is_stored(monkeypatch):
    words = {
        "python": "python",
        "--token": "--token",
        "s3cret=": "<hidden>",
        "--api-key=s3cret and; s3cret": "--api-key=<hidden>",
        "db.password=s3cret": "db.password=<hidden>",
        "--data=https://me:s3cret@host/a?sig=s3cret": "--data=https://<hidden>@host/a?sig=<hidden>",
        "--max-tokens": "--max-tokens",
        "007": "007",
    }
    monkeypatch.setattr(sys, "orig_argv", list(words))
    monkeypatch.setitem(os.environ, "SOME_SETTING", "s3cret")
    train(epochs=0)
    assert stored()["command"] == list(words.values())
    assert b"s3cret" not in Path("run/run.json").read_bytes()
