"""The saves of one run. All processes call each method together, and only rank 0 writes."""

import sys
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import torch

import hookfit
from hookfit import HookfitError, HookfitWarning, Monitor, State, World, get_weights, snapshot
from hookfit_checkpoint import contents, store
from hookfit_checkpoint.manifest import MODEL
from hookfit_checkpoint.origin import Origin, of_resumed
from hookfit_checkpoint.weights import Frozen, not_finite

T = TypeVar("T")
_LIBRARIES = (hookfit, torch, safetensors)


def together(world: World, task: Callable[[], T], everywhere: bool = False) -> T:
    """Do `task` on rank 0, or everywhere. All get rank 0's result, or any process's error."""
    if world.size == 1:
        return task()
    result = failure = None
    try:
        result = task() if everywhere or world.rank == 0 else None
    except Exception as error:
        failure = error
    kind = type(failure) if isinstance(failure, HookfitError) else HookfitError
    answers = world.gather((result, kind, failure and f"{type(failure).__name__}: {failure}"))
    if failure is not None:
        raise failure
    for rank, (_, kind, message) in enumerate(answers):
        if message:
            raise kind(f"Checkpoint failed on rank {rank}. {message}")
    return answers[0][0]  # type: ignore[no-any-return]


class Saver:
    """Turns the run into files, at once or in a thread."""

    def __init__(self, files: store.Store, monitor: Monitor | None, background: bool) -> None:
        self.store, self.monitor = files, monitor
        self.like = {"monitor": monitor.key, "mode": monitor.mode} if monitor else None
        self.frozen: Frozen | None = None
        self._paths: tuple[Path | None, Path | None] = None, None
        self._run = uuid.uuid4().hex
        self._best: float | None = None
        self._leaders: list[float] = []  # The scores of the checkpoints that are kept as best.
        self._score: tuple[int, Any] = -1, None
        self._exempt: list[str] = []
        self._thread = ThreadPoolExecutor(1, "hookfit-checkpoint") if background else None
        self._spare: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # For each file.
        self._writes: dict[str, Future[None]] = {}

    def begin(self, state: State, origin: Origin | None, is_last: bool) -> None:
        """`is_last` says that `origin` is the newest whole checkpoint, not one that was chosen."""
        saved = snapshot(state, copy=False)
        together(state.world, lambda: self._begin(state, saved, origin, is_last))
        self._share(state, lambda: None)

    def _begin(
        self, state: State, saved: Mapping[str, Any], origin: Origin | None, is_last: bool
    ) -> None:
        contents.of_snapshot(saved, {})
        found = store.readable(store.newest_first(self.store.folder))
        if origin := origin or of_resumed(state, found):
            self._score = state.step, origin.manifest.get("score")
            # Runs that branch off one checkpoint of another folder are not the same run.
            if origin.folder.parent.samefile(self.store.folder):
                self._run = origin.manifest["run"]
            if self.frozen:  # What that checkpoint holds has been trained before.
                self.frozen.keep_only(contents.read_weights(origin.folder / MODEL)[1])
        # A mask may hold infinities on purpose. Only those that training brings are a fault.
        self._exempt = not_finite(_trained(saved), self._left_out(saved["model"]))
        self.store.own = {
            path: each
            for path, each in found.items()
            if each["run"] == self._run and each["step"] <= state.step
        }
        about = store.about_best(self.store.best)
        # After a crash the run comes to a later best again. After going back by choice it may not.
        if about.get("run") == self._run and (about["step"] <= state.step or is_last):
            self.store.has_best = True
            if self.like and store.same_monitor(about, self.like):
                self._best = about["value"]
        own = self.store.own
        leaders = store.best_first(own, self.like) if self.like else []
        self._leaders = [own[path]["score"]["value"] for path in leaders[: self.store.keep_best]]

    @property
    def paths(self) -> tuple[Path | None, Path | None]:
        """The last checkpoint and the best weights that are on disk."""
        own = self.store.own
        last = max(own, key=lambda path: own[path]["step"], default=self._paths[0])
        return last, self.store.best if self.store.has_best else self._paths[1]

    def rehearse(self, state: State) -> None:
        """Raise if something in the run cannot be stored."""
        saved = snapshot(state, copy=False)
        together(state.world, lambda: bool(contents.of_snapshot(saved, {})))

    def save(self, state: State, saved: Mapping[str, Any]) -> None:
        self._share(state, lambda: self._save(state, saved))

    def _save(self, state: State, saved: Mapping[str, Any]) -> None:
        self._wait("checkpoint")
        left_out = self._left_out(saved["model"])
        if not self._is_sound(state, _trained(saved), left_out, "saved"):
            return
        files = contents.of_snapshot(saved, left_out)
        if self._thread:
            files = {name: each.copied(self._spare[name]) for name, each in files.items()}
        fields = {
            "run": self._run,
            "step": state.step,
            "epoch": state.epoch,
            "score": self._score[1] if self._score[0] == state.step else None,
            "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "versions": {each.__name__: str(each.__version__) for each in _LIBRARIES},
            "plugins": list(state.hooks.plugins),
        }
        self._start("checkpoint", partial(self.store.add, files, fields))

    def score(self, state: State, value: float) -> bool:
        """Export the weights if they are the best. Return whether they deserve a checkpoint."""
        monitor, world, keep = self.monitor, state.world, self.store.keep_best
        assert monitor is not None and self.like is not None
        score = {**self.like, "value": value}

        def judge() -> tuple[bool, bool]:
            is_finite = monitor.improves(value, None)
            self._score = state.step, score if is_finite else None
            ahead = sum(not monitor.improves(value, each) for each in self._leaders)
            if leads := is_finite and ahead < keep:
                self._leaders = [*self._leaders[:ahead], value, *self._leaders[ahead:]][:keep]
            return monitor.improves(value, self._best), leads

        def export() -> None:
            self._wait("best")
            left_out = self._left_out(weights)
            if self._is_sound(state, weights, left_out, "kept as the best"):
                file = contents.of_weights(weights, left_out)
                about = {"run": self._run, "step": state.step, "epoch": state.epoch, **score}
                file = file.copied(self._spare[store.BEST]) if self._thread else file
                self._start("best", partial(self.store.export_best, file, about))
                self._best = value

        is_best, leads = together(world, judge)
        if is_best:
            weights = get_weights(state.model)
            self._share(state, export)
        return leads

    def _left_out(self, weights: Mapping[str, Any]) -> dict[str, int]:
        return self.frozen.unchanged(weights) if self.frozen else {}

    def _is_sound(
        self, state: State, weights: Mapping[str, Any], left_out: Mapping[str, int], outcome: str
    ) -> bool:
        if faulty := not_finite(weights, {*self._exempt, *left_out}):
            warnings.warn(
                f"Step {state.step} is not {outcome}: {faulty[0]!r} holds NaN or infinity. What "
                "was saved before is kept. Resume from it with a lower learning rate or clipping.",
                HookfitWarning,
                stacklevel=2,
            )
        return not faulty

    def _share(self, state: State, task: Callable[[], None]) -> None:
        def run() -> tuple[Path | None, Path | None]:
            task()
            while self.store.notes:
                state.print(self.store.notes.pop(0), file=sys.stderr)
            return self.paths

        self._paths = together(state.world, run)

    def _start(self, kind: str, write: Callable[[], None]) -> None:
        if self._thread:
            self._writes[kind] = self._thread.submit(write)
        else:
            write()

    def _wait(self, *kinds: str) -> None:
        for kind, write in list(self._writes.items()):
            if kind in kinds or write.done():
                del self._writes[kind]
                write.result()

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writes.values())

    def settle(self, state: State) -> None:
        """Wait for the writes under way, and raise in every process if one failed."""
        self._share(state, lambda: self._wait("best", "checkpoint"))

    def close(self, hurry: bool) -> None:
        """End this process's part, without waiting for the others."""
        try:
            if not hurry:
                self._wait("best", "checkpoint")
        finally:
            self.store.cancelled.set()
            if self._thread:
                self._thread.shutdown()
            self.store.finish_deleting()
            self._writes, self.frozen = {}, None
            self._spare.clear()


def _trained(saved: Mapping[str, Any]) -> dict[str, Any]:
    weights = dict(saved["model"])
    for module, values in saved["modules"].items():
        weights |= {f"{module}: {name}": value for name, value in values.items()}
    return weights | {f"parameter {n}": value for n, value in enumerate(saved["parameters"])}
