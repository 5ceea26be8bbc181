"""Changing a run folder: adding a checkpoint or best weights, setting aside, and pruning."""

import heapq
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Event, Thread

from hookfit_checkpoint import best, folders, history
from hookfit_checkpoint import manifest as manifests
from hookfit_checkpoint.best import BEST, about_best
from hookfit_checkpoint.contents import Contents
from hookfit_checkpoint.folders import Score, save_order
from hookfit_checkpoint.keeping import Keeping
from hookfit_checkpoint.manifest import Manifest, Sums, is_own_file
from hookfit_checkpoint.moving import hidden_name, move, remove, sync

_LINKED_FROM = 3  # How many of the newest checkpoints may lend their files of records.
_LEFT_OVER = re.compile(r"\.(step-[0-9]{8,})\.(writing|replaced|pruned|ignored)(?:-[0-9]+)?")


class Store:
    """Writes to a locked run folder, in such an order that a crash never leaves it unusable.

    A rename or deletion that is refused, because another program has the file open, is tried
    again at the next save.

    Attributes:
        own: The checkpoints that this run wrote, also before a resume. Only these are pruned.
        own_best: The files of best weights that this run wrote, the newest last.
        best_score: The monitor, mode, value and step of this run's best weights. Each manifest
            repeats it, so that it is still known if their file is moved away.
        notes: Messages for the user. The main thread prints them.
        cancelled: Set it to stop a write that is under way.
    """

    def __init__(self, run_dir: Path, keeping: Keeping) -> None:
        self.run_dir, self.folder = run_dir, run_dir / folders.CHECKPOINTS
        self.keeping = keeping
        self.own: dict[Path, Manifest] = {}
        self.own_best: list[Path] = []
        self.best_score: Score | None = None
        self.notes: list[str] = []
        self.cancelled = Event()
        self._deleting: list[Thread] = []
        self._staged: set[Path] = set()

    def recover(self) -> None:
        """Clear up after a run that was killed in the middle of a save."""
        self.folder.mkdir(exist_ok=True)
        sync(self.run_dir)
        self._clear_left_overs()

    def check_writable(self, for_best: bool) -> None:
        """Raise OSError now if a save would not be allowed to create its files."""
        targets = [self.folder / "step-00000000"] + [self.run_dir / BEST] * for_best
        for target in targets:
            probe = hidden_name(target, "writing")
            probe.touch()
            remove(probe)

    def catch_up(self) -> None:
        """Do what could not be done earlier because a file was open. No write may be under way."""
        self.finish_deleting()
        self._clear_left_overs()
        self.own_best = [path for path in self.own_best if path.name == BEST or path.exists()]
        if self.own_best and self.own_best[-1].name != BEST:
            self._replace_best(self.own_best[-1])

    def _clear_left_overs(self) -> None:
        for path in list(self.run_dir.glob(f".{BEST}.writing*")):
            remove(path)
        for path in list(self.folder.glob(".step-*")):
            if path not in self._staged and (found := _LEFT_OVER.fullmatch(path.name)):
                checkpoint, stage = self.folder / found[1], found[2]
                if stage == "replaced" and not checkpoint.exists():
                    move(path, checkpoint)
                if stage != "ignored" or not checkpoint.exists():
                    remove(path)

    def stage(self, step: int) -> Path:
        """Make a hidden folder for all processes to write into. It stays until `unstage`."""
        # A random name, because a process of a killed run may still be writing into its folder.
        folder = self.folder / f".step-{step:08}.writing-{secrets.randbits(63)}"
        self._staged.add(folder)
        with explaining_errors(folder):
            folder.mkdir(parents=True)
        return folder

    def unstage(self, folder: Path) -> None:
        remove(folder)
        self._staged.discard(folder)

    def add(
        self, fill: Callable[[Path], Sums], fields: Manifest, records: Mapping[str, bytes]
    ) -> None:
        """Add a checkpoint, and then prune.

        Args:
            fill: Makes the given folder, with the safetensors files.
            records: The files of the history.
        """
        step, fields = fields["step"], {**fields, **self.keeping.fields, "best": self.best_score}
        same_step = [path for path, manifest in self.own.items() if manifest["step"] == step]
        target = max(same_step, key=save_order, default=self.folder / f"step-{step:08}")
        with self._writing(target) as temporary:
            sums = fill(temporary)
            earlier = heapq.nlargest(_LINKED_FROM, self.own, key=save_order)
            listed = history.write(temporary, records, earlier, apart=self.keeping.keep != 1)
            manifests.write(temporary, {**fields, "files": sums, "history": listed})
            sync(temporary)
            # Checkpoints of another run, or from later steps than were resumed, must go: the
            # next resume would take one of them for this run's newest.
            others = folders.step_folders(self.folder, known=self.own)
            others += [path for path in same_step if not _has_no_user_files(path)]
            others += [path for path in best.files(self.run_dir) if self._is_foreign_best(path)]
            self._set_aside(sorted(others, reverse=True))
            target = self._replace_checkpoint(temporary, target)
            self.own = {**self.own, target: fields}
        self._prune()

    def _replace_checkpoint(self, new: Path, target: Path) -> Path:
        """Rename `new` to `target`, or to a longer name if that one cannot be freed."""
        # An epoch's last step may be saved twice. A rename cannot replace a folder that has
        # files, so the old one is moved out of the way first.
        replaced = hidden_name(target, "replaced")
        if target in self.own and target.exists():
            with suppress(PermissionError):
                target.rename(replaced)
        while os.path.lexists(target):
            target = target.with_name(target.name.replace("-", "-0"))
        folders.ignore_marker(target).unlink(missing_ok=True)
        move(new, target)
        if replaced.exists():
            self._delete(replaced, hidden_name(target, "pruned"))
        return target

    def export_best(self, weights: Contents, about: Score) -> None:
        """Write `best.safetensors`. If it cannot be replaced now, write a file beside it."""
        target = self.run_dir / BEST
        with self._writing(target) as temporary:
            best.write(temporary, weights, about, self.cancelled)
            self.best_score = best.score_of(about)
            is_waiting = bool(best.waiting(self.run_dir))
            if is_waiting or not self._replace_best(temporary):
                move(temporary, beside := best.next_waiting(self.run_dir))
                self.own_best = [*self.own_best, beside]
                if not self._replace_best(beside) and not is_waiting:
                    self.notes.append(
                        f"{target} is open in another program. Until it can be replaced, the best "
                        f"weights are in {BEST}.new-<number>, where load_weights finds them."
                    )

    def _replace_best(self, new: Path) -> bool:
        """Rename `new` to `best.safetensors`, and return whether that was possible."""
        assert self.best_score is not None
        target = self.run_dir / BEST
        earlier = [path for path in best.files(self.run_dir) if path != new]
        outdated = [
            path
            for path in earlier
            if path in self.own_best and folders.same_monitor(about_best(path), self.best_score)
        ]
        # Readers prefer a waiting file to best.safetensors, so every older one has to go first.
        for path in outdated:
            if path != target:
                remove(path)
        self._set_aside([path for path in earlier if path not in outdated])
        may_remain = {new, target} if target in outdated else {new}
        if not may_remain.issuperset(best.files(self.run_dir)):
            return False
        try:
            new.replace(target)
        except PermissionError:
            return False
        sync(self.run_dir)
        self.own_best = [target]
        return True

    def _is_foreign_best(self, path: Path) -> bool:
        """Whether this plugin wrote `path`, but not as this run's best weights."""
        if path in self.own_best or not (about := about_best(path)):
            return False
        if best.score_of(about) == self.best_score and best.is_intact(path):
            self.own_best = [path]  # It was missing at the start, and has been put back.
            return False
        return True

    @contextmanager
    def _writing(self, target: Path) -> Iterator[Path]:
        """Give a temporary name to write `target` under, and delete what is left of it."""
        temporary = hidden_name(target, "writing")
        try:
            with explaining_errors(target):
                self.catch_up()
                yield temporary
        finally:
            remove(temporary)

    def _set_aside(self, paths: list[Path]) -> None:
        """Move files and checkpoints into a new folder `set-aside-<number>`."""
        if not paths:
            return
        names = (self.folder / f"set-aside-{number}" for number in count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        moved = []
        for path in paths:
            self.own = {each: manifest for each, manifest in self.own.items() if each != path}
            try:
                path.rename(aside / path.name)
                moved.append(path.name)
            except PermissionError:
                if path.parent == self.folder:
                    folders.ignore_marker(path).touch()
        if moved:
            listed = ", ".join(moved)
            self.notes.append(f"Moved to {aside}, as this run does not go on from them: {listed}.")
        else:
            remove(aside)

    def _prune(self) -> None:
        own = self._own_on_disk()
        for path in own.keys() - self.keeping.choose(own):
            if _has_no_user_files(path):
                self._delete(path, hidden_name(path, "pruned"))
        self.own = self._own_on_disk()

    def _own_on_disk(self) -> dict[Path, Manifest]:
        names = set(os.listdir(self.folder))  # One call: with keep=None there may be thousands.
        return {path: manifest for path, manifest in self.own.items() if path.name in names}

    def _delete(self, folder: Path, hidden: Path) -> None:
        """Rename `folder` to `hidden`, so that no part of a checkpoint is seen, and delete it."""
        with suppress(OSError):
            folder.rename(hidden)
            # Large files are slow to free, and training need not wait for that.
            self._deleting.append(Thread(target=remove, args=(hidden,)))
            self._deleting[-1].start()

    def finish_deleting(self) -> None:
        while self._deleting:
            self._deleting.pop().join()


@contextmanager
def explaining_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Checkpoint could not write {target}: {error.strerror or error}. What was saved "
            "before is intact. Make room or mend the cause, and run again to resume.",
        ) from error


def _has_no_user_files(folder: Path) -> bool:
    names = {path.name for path in folder.glob("*")} - {".DS_Store"}
    is_own = all(is_own_file(name) or history.FILE.fullmatch(name) for name in names)
    return is_own and not folder.is_symlink()
