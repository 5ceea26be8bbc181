"""What a run starts from: the checkpoint that it resumes, and the best score so far."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hookfit import ResumeError, ResumeWarning, State, UsageError, World
from hookfit.toolkit import same_run, warn_inexact
from hookfit_checkpoint import best, folders, history
from hookfit_checkpoint import manifest as manifests
from hookfit_checkpoint.contents import read_snapshot
from hookfit_checkpoint.manifest import Damaged, Manifest, is_own_file
from hookfit_checkpoint.ranks import run_and_share, run_everywhere
from hookfit_checkpoint.resharding import Layout
from hookfit_checkpoint.store import Store
from hookfit_checkpoint.weights import with_frozen


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run resumes from."""

    folder: Path
    manifest: Manifest

    def read(self, state: State) -> dict[str, Any]:
        """The snapshot, with the model's own frozen weights where it left those out."""
        read: list[tuple[dict[str, Any], dict[str, int]]] = []
        layout = Layout(state.model)
        run_everywhere(state.world, lambda: read.append(read_snapshot(self.folder, layout.read)))
        saved, left_out = read[0]
        weights = with_frozen(state.model, saved["model"], left_out, self.folder, warn_inexact)
        return {**saved, "model": weights}

    def __str__(self) -> str:
        saved_with = self.manifest["versions"].get("torch")
        other = f", saved with torch {saved_with}" if saved_with != torch.__version__ else ""
        place = f"step {self.manifest['step']} (epoch {self.manifest['epoch']})"
        return f"{place} from {self.folder}{other}"


def choose(
    world: World, resume: str | Path, run_dir: Path, criterion: folders.Score | None
) -> Origin | None:
    """The undamaged checkpoint that `resume` asks for, or None if the run has none yet."""
    candidates = run_and_share(world, lambda: _candidates(resume, run_dir, criterion))
    faults: dict[Path, Damaged] = {}
    for folder in candidates:
        found = run_everywhere(world, partial(_fault_in_own_share, world, folder))
        if not (fault := next(filter(None, found), None)):
            break
        faults[folder] = fault

    def verify(folder: Path) -> Manifest:
        if folder in faults:
            raise faults[folder]
        return manifests.read(folder)

    if not candidates:
        return None
    return run_and_share(world, lambda: Origin(*folders.first_undamaged(candidates, verify)))


def _fault_in_own_share(world: World, folder: Path) -> Damaged | None:
    share = slice(world.rank, None, world.size)
    try:
        manifest = manifests.verify(folder, share=share)
        if world.rank == 0:
            history.read(folder, manifest)
    except Damaged as fault:
        return fault
    return None


def _candidates(resume: str | Path, run_dir: Path, criterion: folders.Score | None) -> list[Path]:
    if isinstance(resume, Path):
        candidates = _checkpoints_at(resume.absolute())
    else:
        candidates = folders.newest_first(run_dir / folders.CHECKPOINTS)
    if resume == "best":
        found = folders.readable(candidates)
        criterion = criterion or next(
            (each["score"] for each in found.values() if each.get("score")), None
        )
        ranked = folders.best_first(found, criterion) if criterion else []
        candidates = list(dict.fromkeys(ranked + candidates))
    return candidates


def refuse_existing(folder: Path) -> None:
    if found := folders.newest_first(folder):
        raise UsageError(
            f"Checkpoint(resume=False) starts a new run, but {folder} has checkpoints up to "
            f"{found[0].name}. Pass another run_dir=, or resume='last' to go on from there."
        )


def matching_snapshot(state: State, found: Mapping[Path, Manifest]) -> Origin | None:
    """The checkpoint that holds the same snapshot as `fit(resume=...)` was given, if any does."""
    for folder in (folder for folder, each in found.items() if each["step"] == state.step):
        with suppress(ResumeError, OSError):
            saved = read_snapshot(folder)[0]
            records, run_id = saved["history"], saved.get("run_id")  # Version 1 has no run_id.
            if len(records) == len(state.history) and same_run(state, records, run_id=run_id):
                return Origin(folder, found[folder])
    return None


def claim_best(store: Store, run: str, last_step: float, criterion: folders.Score | None) -> bool:
    """Tell `store` which best weights are the run's. Return whether their file is missing.

    Args:
        run: The run's name in its manifests.
        last_step: Best weights from after this step do not count.
    """
    found = {path: best.about_best(path) for path in best.files(store.run_dir)}
    of_run = {path: about for path, about in found.items() if about.get("run") == run}
    if any(about["step"] > last_step for about in of_run.values()):
        return False  # The run went back to before its best score, and keeps the best new one.
    for path, about in of_run.items():
        try:
            with suppress(PermissionError):  # Another program has it open and allows no reading.
                best.verify(path)
        except Damaged as fault:
            message = f"{fault.finding} The first save will set it aside."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        else:
            store.own_best, store.best_score = [*store.own_best, path], best.score_of(about)
    recorded = _recorded_best(store.own, criterion if store.best_score is None else None)
    if recorded and (store.best_score is None or recorded["step"] > store.best_score["step"]):
        store.best_score = recorded
        return True
    return False


def _recorded_best(
    own: Mapping[Path, Manifest], criterion: folders.Score | None
) -> folders.Score | None:
    """The best score that the run's checkpoints know of."""
    newest = own[max(own, key=folders.save_order)] if own else {}
    if "best" in newest:
        return newest["best"]  # type: ignore[no-any-return]
    # Release 0.1.0 did not write "best". Each of its checkpoints has only its own score.
    ranked = folders.best_first(own, criterion) if criterion else []
    return {**own[ranked[0]]["score"], "step": own[ranked[0]]["step"]} if ranked else None


def _checkpoints_at(path: Path) -> list[Path]:
    """The checkpoints that a path given as `resume` stands for, newest first."""
    if not path.is_file():
        return folders.inside(path)
    if is_own_file(path.name) and folders.is_checkpoint(path.parent):
        return [path.parent]
    about = best.about_best(best.newest(path))
    for folder, each in folders.readable(
        folders.newest_first(path.parent / folders.CHECKPOINTS)
    ).items():
        if (each["run"], each["step"]) == (about.get("run"), about.get("step")):
            return [folder]
    raise ResumeError(
        f"{path} is a file, and no checkpoint goes with it. To resume, pass a checkpoint or a run "
        "folder. To start a new run from weights, call load_weights(model, path) before fit."
    )
