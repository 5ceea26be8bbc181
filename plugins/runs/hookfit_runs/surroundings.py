"""Where a run happens: its command line, git commit, library versions and hardware."""

import functools
import os
import platform
import site
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hookfit import State
from hookfit.toolkit import hide_secrets

_GIT_TIMEOUT_S = 3.0


def describe_surroundings(state: State) -> dict[str, Any]:
    return {
        "seed": torch.initial_seed(),
        "command": hide_secrets(sys.orig_argv),
        "directory": os.getcwd(),
        "git": _git(_script()),
        "versions": _versions(state),
        "hardware": _hardware(state),
    }


def _script() -> Path | None:
    """The user's program. There is none in a notebook, or under a launcher such as pytest."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if name is None or not os.path.isfile(name):
        return None
    script = Path(name).resolve()
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    installed = [*libraries, sysconfig.get_path("scripts"), sysconfig.get_path("stdlib")]
    is_installed = any(script.is_relative_to(Path(each).resolve()) for each in installed)
    return None if is_installed else script


def _git(script: Path | None) -> dict[str, Any]:
    """The state of the script's repository, or else the working directory's. Unknown is None."""
    questions = [
        ["rev-parse", "HEAD", "--abbrev-ref", "HEAD"],
        ["config", "--get", "remote.origin.url"],
        ["status", "--porcelain", "--untracked-files=no"],
    ]
    if script is not None:  # A commit does not describe a script that is not in it.
        questions.append(["ls-files", "--others", "--", script.name])
    ask = functools.partial(_ask_git, Path() if script is None else script.parent)
    with ThreadPoolExecutor(len(questions)) as pool:
        head, remote, *changes = pool.map(ask, questions)
    problem = next((each for each in (head, *changes) if isinstance(each, Exception)), None)
    commit, branch = head.split() if isinstance(head, str) else (None, None)
    return {
        "commit": commit,
        "branch": None if branch == "HEAD" else branch,
        "dirty": None if problem else any(changes),
        "remote": hide_secrets(remote) if isinstance(remote, str) else None,
        "problem": problem and hide_secrets(str(problem)),
    }


def _ask_git(folder: Path, question: list[str]) -> str | Exception:
    """Git's answer, or why there is none."""
    # Without the first flag, `git status` locks the index, and could make the user's git fail.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *question]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_GIT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return TimeoutError(f"git {question[0]} took over {_GIT_TIMEOUT_S:g} seconds")
    except OSError as error:
        return OSError(f"git cannot be run: {error.strerror}")
    if done.returncode:
        return OSError(done.stderr.strip().partition("\n")[0] or f"git {question[0]} failed")
    return done.stdout.strip()


def _versions(state: State) -> dict[str, str]:
    """Those of Python, torch and hookfit, and of the packages that the run's parts come from."""
    parts = [*state.model.modules(), *state.optimizers, state.loss, *state.hooks.plugins.values()]
    packages = {type(part).__module__.partition(".")[0] for part in parts}
    packages |= {"torch", "hookfit", "numpy"} & sys.modules.keys()
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in sorted(packages - sys.stdlib_module_names - {"__main__"}):
        found[package] = _version(package)
    return {name: version for name, version in found.items() if version}


@functools.cache
def _version(package: str) -> str | None:
    if isinstance(version := getattr(sys.modules.get(package), "__version__", None), str):
        return str(version)
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _hardware(state: State) -> dict[str, Any]:
    name_of = getattr(getattr(torch, state.device.type, None), "get_device_name", None)
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": str(state.device),
        "device_name": name_of and name_of(state.device),
    }
