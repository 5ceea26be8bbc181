"""Choosing the checkpoint that a run resumes from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from hookfit import ResumeError, State
from hookfit.toolkit import same_run
from hookfit_checkpoint import manifest as manifests
from hookfit_checkpoint import store
from hookfit_checkpoint.contents import read_snapshot
from hookfit_checkpoint.manifest import MODEL, NAME, STATE, Manifest


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run resumes from."""

    folder: Path
    manifest: Manifest

    def __str__(self) -> str:
        saved_with = self.manifest["versions"].get("torch")
        other = f", saved with torch {saved_with}" if saved_with != torch.__version__ else ""
        place = f"step {self.manifest['step']} (epoch {self.manifest['epoch']})"
        return f"{place} from {self.folder}{other}"


def choose(resume: str | Path, run_dir: Path, criterion: store.Score | None) -> Origin | None:
    """The undamaged checkpoint that `resume` asks for, or None if the run has none yet."""
    if isinstance(resume, Path):
        folders = _checkpoints_at(resume.absolute())
    else:
        folders = store.newest_first(run_dir / store.CHECKPOINTS)
    if resume == "best":
        found = store.readable(folders)
        criterion = criterion or next(
            (each["score"] for each in found.values() if each.get("score")), None
        )
        best = store.best_first(found, criterion) if criterion else []
        folders = list(dict.fromkeys(best + folders))
    return Origin(*store.first_undamaged(folders, manifests.verify)) if folders else None


def matching_snapshot(state: State, found: Mapping[Path, Manifest]) -> Origin | None:
    """The checkpoint that holds the same snapshot as `fit(resume=...)` was given, if any does."""
    for folder in (folder for folder, each in found.items() if each["step"] == state.step):
        with suppress(ResumeError, OSError):
            saved = read_snapshot(folder)[0]
            records, run_id = saved["history"], saved.get("run_id")  # Version 1 has no run_id.
            if len(records) == len(state.history) and same_run(state, records, run_id=run_id):
                return Origin(folder, found[folder])
    return None


def _checkpoints_at(path: Path) -> list[Path]:
    """The checkpoints that a path given as `resume` stands for, newest first."""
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
