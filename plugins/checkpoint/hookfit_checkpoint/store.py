"""The checkpoints of a run folder: finding them, adding one safely, and pruning."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Event, Thread
from typing import Any

from safetensors import SafetensorError

from hookfit import ResumeError, ResumeWarning
from hookfit_checkpoint import manifest as manifests
from hookfit_checkpoint.contents import Contents
from hookfit_checkpoint.manifest import MODEL, NAME, STATE, Damaged, Manifest
from hookfit_checkpoint.tensorfile import read_metadata

BEST, CHECKPOINTS = "best.safetensors", "checkpoints"

Score = Mapping[str, Any]  # "monitor", "mode" and, once measured, "value".

_ABOUT_BEST = "hookfit.best"
_STEP = re.compile(r"step-([0-9]{8,})")
_LEFT_OVER = re.compile(r"\.(step-[0-9]{8,})\.(writing|replaced|pruned)")


def newest_first(folder: Path) -> list[Path]:
    """The checkpoints directly inside `folder`."""
    found = [path for path in folder.glob("step-*") if _STEP.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def is_checkpoint(path: Path) -> bool:
    return path.is_dir() and (
        bool(_STEP.fullmatch(path.name)) or (path / NAME).exists() or (path / STATE).exists()
    )


def inside(path: Path) -> list[Path]:
    """The checkpoints in a run folder, newest first. If `path` is a checkpoint, that one."""
    found = newest_first(path / CHECKPOINTS) or newest_first(path)
    if not found and not is_checkpoint(path):
        raise ResumeError(
            f"{path} {'holds no checkpoint' if path.exists() else 'does not exist'}. "
            "Pass a run folder, or a checkpoint such as runs/first/checkpoints/step-00001200."
        )
    return found or [path]


def readable(folders: Iterable[Path]) -> dict[Path, Manifest]:
    """The manifest of each folder, leaving out those whose manifest cannot be read."""
    found = {}
    for folder in folders:
        with suppress(ResumeError):
            found[folder] = manifests.read(folder)
    return found


def best_first(found: Mapping[Path, Manifest], criterion: Score) -> list[Path]:
    """The checkpoints scored by this monitor and mode, best first. In a tie, earliest first."""
    sign = 1 if criterion["mode"] == "min" else -1
    scored = [path for path in found if same_monitor(found[path].get("score"), criterion)]
    return sorted(scored, key=lambda p: (sign * found[p]["score"]["value"], found[p]["step"]))


def same_monitor(score: Score | None, criterion: Score) -> bool:
    return score is not None and all(
        score.get(key) == criterion[key] for key in ("monitor", "mode")
    )


def first_undamaged(
    folders: list[Path], verify: Callable[[Path], Manifest]
) -> tuple[Path, Manifest]:
    """The first checkpoint that passes `verify`, and its manifest. Warns of those that fail."""
    faults: list[Damaged] = []
    for folder in folders:
        try:
            manifest = verify(folder)
        except Damaged as fault:
            faults.append(fault)
            continue
        for each in faults:
            cause = str(each).rpartition(". Copy")[0]
            warnings.warn(f"{cause}. Falling back to {folder.name}.", ResumeWarning, stacklevel=2)
        return folder, manifest
    others = f" The {len(faults) - 1} before it are damaged too." if len(faults) > 1 else ""
    raise ResumeError(f"{faults[0]}{others}")


def about_best(path: Path) -> dict[str, Any]:
    """The run, step and score of a `best.safetensors`. Empty if this plugin did not write it."""
    try:
        about = json.loads(read_metadata(path)[_ABOUT_BEST])
        return {**about, "value": float(about["value"]), "step": int(about["step"])}
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, RecursionError):
        return {}


class Store:
    """Writes to a locked run folder, in such an order that a crash never leaves it unusable.

    Attributes:
        own: The checkpoints that this run wrote, also before a resume. Only these are pruned.
        has_best: Whether `best.safetensors` is this run's.
        notes: Messages for the user. The main thread prints them.
        cancelled: Set it to stop a write that is under way.
    """

    def __init__(self, run_dir: Path, keep: int | None, keep_best: int) -> None:
        self.folder, self.best = run_dir / CHECKPOINTS, run_dir / BEST
        self.keep, self.keep_best = keep, keep_best
        self.own: dict[Path, Manifest] = {}
        self.has_best = False
        self.notes: list[str] = []
        self.cancelled = Event()
        self._deleting: list[Thread] = []

    def recover(self) -> None:
        """Clear up after a run that was killed in the middle of a save."""
        self.folder.mkdir(exist_ok=True)
        _sync(self.folder.parent)
        _hidden_name(self.best, "writing").unlink(missing_ok=True)
        for path in list(self.folder.iterdir()):
            if found := _LEFT_OVER.fullmatch(path.name):
                if found[2] == "replaced" and not (self.folder / found[1]).exists():
                    path.rename(self.folder / found[1])
                else:
                    shutil.rmtree(path, ignore_errors=True)

    def add(self, files: Mapping[str, Contents], fields: Manifest) -> None:
        target = self.folder / f"step-{fields['step']:08}"
        self.finish_deleting()
        with self._writing(target) as temporary:
            temporary.mkdir(parents=True)
            sums = {
                name: each.write(temporary / name, self.cancelled) for name, each in files.items()
            }
            manifests.write(temporary, {**fields, "files": sums})
            _sync(temporary)
            # Checkpoints of another run, or from later steps than were resumed, must go: the
            # next resume would take one of them for this run's newest.
            others = [path for path in newest_first(self.folder) if path not in self.own]
            if not self.has_best and about_best(self.best):
                others.append(self.best)
            if target in self.own and not _has_no_user_files(target):
                others.append(target)
            self._set_aside(others)
            # An epoch's last step may be saved twice. A rename cannot replace a folder that has
            # files, so the old one is moved out of the way first.
            replaced = _hidden_name(target, "replaced")
            if target.exists():
                target.rename(replaced)
            temporary.rename(target)
            _sync(self.folder)
            self.own = {**self.own, target: fields}
            if replaced.exists():
                self._delete(replaced.rename(_hidden_name(target, "pruned")))
        self._prune()

    def export_best(self, weights: Contents, about: Mapping[str, Any]) -> None:
        weights.metadata[_ABOUT_BEST] = json.dumps(about)
        with self._writing(self.best) as temporary:
            weights.write(temporary, self.cancelled)
            is_own = self.has_best and same_monitor(about_best(self.best), about)
            if os.path.lexists(self.best) and not is_own:
                self._set_aside([self.best])
            temporary.replace(self.best)
            _sync(self.best.parent)
            self.has_best = True

    @contextmanager
    def _writing(self, target: Path) -> Iterator[Path]:
        temporary = _hidden_name(target, "writing")
        try:
            yield temporary
        except OSError as error:
            raise OSError(
                error.errno,
                f"Checkpoint could not write {target}: {error.strerror or error}. What was saved "
                "before is intact. Make room or mend the cause, and run again to resume.",
            ) from error
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
            with suppress(OSError):
                temporary.unlink()

    def _set_aside(self, paths: list[Path]) -> None:
        if paths:
            names = (self.folder / f"set-aside-{number}" for number in count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            aside.mkdir()
            for path in paths:
                path.rename(aside / path.name)
            listed = ", ".join(path.name for path in paths)
            self.notes.append(f"Moved to {aside}, as this run does not go on from them: {listed}.")

    def _prune(self) -> None:
        own = {path: manifest for path, manifest in self.own.items() if path.is_dir()}
        kept = set(sorted(own, key=lambda path: -own[path]["step"])[: self.keep])
        # Keep the best of every monitor that was used: a resume may have changed the monitor.
        scores = [manifest["score"] for manifest in own.values() if manifest.get("score")]
        for score in {(each["monitor"], each["mode"]): each for each in scores}.values():
            kept.update(best_first(own, score)[: self.keep_best])
        for path in own.keys() - kept:
            with suppress(OSError):  # If a program holds it open, the next save tries again.
                if _has_no_user_files(path):
                    self._delete(path.rename(_hidden_name(path, "pruned")))
        self.own = {path: manifest for path, manifest in own.items() if path.is_dir()}

    def _delete(self, folder: Path) -> None:
        # Large files are slow to free, and training need not wait for that.
        self._deleting.append(Thread(target=shutil.rmtree, args=(folder, True)))
        self._deleting[-1].start()

    def finish_deleting(self) -> None:
        while self._deleting:
            self._deleting.pop().join()


def _has_no_user_files(folder: Path) -> bool:
    names = {path.name for path in folder.glob("*")} - {".DS_Store"}
    return not folder.is_symlink() and names <= {MODEL, STATE, NAME}


def _hidden_name(path: Path, stage: str) -> Path:
    return path.with_name(f".{path.name}.{stage}")


def _sync(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
