"""Where a run starts from: choosing a checkpoint and reading it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hookfit import ResumeError, State
from hookfit.toolkit import same_run
from hookfit_checkpoint import manifest as manifests
from hookfit_checkpoint import store
from hookfit_checkpoint.contents import read_snapshot
from hookfit_checkpoint.manifest import MODEL, NAME, STATE, Manifest


@dataclass(frozen=True)
class Origin:
    folder: Path
    manifest: Manifest

    def __str__(self) -> str:
        then = self.manifest["versions"].get("torch")
        other = f", saved with torch {then}" if then != torch.__version__ else ""
        place = f"step {self.manifest['step']} (epoch {self.manifest['epoch']})"
        return f"{place} from {self.folder}{other}"


def choose(resume: str | Path, run_dir: Path, monitor: Mapping[str, Any] | None) -> Origin | None:
    """The whole checkpoint that `resume` means, or None for a run that has none yet."""
    if isinstance(resume, Path):
        folders = _at(resume.absolute())
    else:
        folders = store.newest_first(run_dir / store.CHECKPOINTS)
    if resume == "best":
        found = store.readable(folders)
        like = monitor or next(
            (each["score"] for each in found.values() if each.get("score")), None
        )
        best = store.best_first(found, like) if like else []
        folders = list(dict.fromkeys(best + folders))
    return Origin(*store.first_whole(folders, manifests.verify)) if folders else None


def of_resumed(state: State, found: Mapping[Path, Manifest]) -> Origin | None:
    """The checkpoint of the very point that `fit(resume=...)` goes on from, if there is one."""
    for folder in (folder for folder, each in found.items() if each["step"] == state.step):
        with suppress(ResumeError, OSError):
            saved = read_snapshot(folder)[0]
            records, run_id = saved["history"], saved.get("run_id")  # Version 1 has no run_id.
            if len(records) == len(state.history) and same_run(state, records, run_id=run_id):
                return Origin(folder, found[folder])
    return None


def _at(path: Path) -> list[Path]:
    if not path.is_file():
        return store.inside(path)
    if path.name in (MODEL, STATE, NAME) and store.is_checkpoint(path.parent):
        return [path.parent]
    about = store.about_best(path)
    for folder, each in store.readable(store.newest_first(path.parent / store.CHECKPOINTS)).items():
        if (each["run"], each["step"]) == (about.get("run"), about.get("step")):
            return [folder]
    raise ResumeError(
        f"{path} is a file, and no checkpoint goes with it. To resume, pass a checkpoint or a run "
        "folder. To start a new run from weights, call load_weights(model, path) before fit."
    )
