"""Saving one run. Every process calls each public method, and rank 0 writes."""

import math
import sys
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch

import hookfit
from hookfit import HookfitWarning, Monitor, State, get_weights, snapshot
from hookfit_checkpoint import beside_model, best, contents, folders, store
from hookfit_checkpoint.history import History
from hookfit_checkpoint.manifest import Manifest, Sums
from hookfit_checkpoint.origin import Origin, claim_best, matching_snapshot
from hookfit_checkpoint.ranks import run_and_share, run_everywhere
from hookfit_checkpoint.weights import Frozen, is_mask, not_finite

_LIBRARIES = (hookfit, torch, safetensors)


class Saver:
    """Writes the run's checkpoints and best weights, directly or from a background thread.

    Attributes:
        criterion: The monitor's key and mode, in the form that scores are stored in.
        frozen: With `trainable_only`, the parameters to leave out.
    """

    sharded = False

    def __init__(self, files: store.Store, monitor: Monitor | None, background: bool) -> None:
        self.store, self.monitor = files, monitor
        self.criterion = {"monitor": monitor.key, "mode": monitor.mode} if monitor else None
        self.frozen: Frozen | None = None
        self._paths: tuple[Path | None, Path | None] = None, None
        # Not state.run_id: runs that start from one checkpoint share that, and must not prune
        # each other's files.
        self._run = uuid.uuid4().hex
        self._best_value: float | None = None
        self._top_scores: list[float] = []  # Of the `keep_best` best checkpoints, best first.
        self._score: tuple[int, folders.Score | None] = -1, None  # The latest, with its step.
        self._best_is_missing = False
        self._finite_at_start: dict[str, bool] = {}
        self._history = History()
        self._thread = ThreadPoolExecutor(1, "hookfit-checkpoint") if background else None
        # The CPU tensors that background writes copy into, by file name.
        self._buffers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._writes: dict[str, Future[None]] = {}

    def begin(self, state: State, origin: Origin | None, resumed_last: bool) -> None:
        """Find out which of the files in `run_dir` belong to this run.

        Args:
            origin: The checkpoint that the plugin resumed, if it resumed one.
            resumed_last: Whether that was by `resume="last"`, and not by the user's choice.
        """
        saved = self.snapshot(state)
        self.check_storable(state, saved)
        self._on_rank_0(state, lambda: self._claim_files(state, origin, resumed_last))
        weights = _all_weights(saved)
        _, infinite = self._examine(state, saved["model"], weights)
        self._finite_at_start = {name: name not in infinite for name in weights}

    def _claim_files(self, state: State, origin: Origin | None, resumed_last: bool) -> None:
        found = folders.readable(folders.newest_first(self.store.folder))
        if origin := origin or matching_snapshot(state, found):
            self._score = state.step, origin.manifest.get("score")
            # A run that starts from another folder's checkpoint keeps a name of its own.
            if origin.folder.parent.samefile(self.store.folder):
                self._run = origin.manifest["run"]
            if self.frozen:  # Parameters that the checkpoint holds were trained, and stay saved.
                self.frozen.keep_only(contents.read_weights(origin.folder)[1])
        self.store.own = {
            path: each
            for path, each in found.items()
            if each["run"] == self._run and each["step"] <= state.step
        }
        self.store.keeping.take_over(self.store.own)
        # Best weights from a later step count after a crash, because the run repeats that step.
        # They do not count if the user chose to go back to an earlier checkpoint.
        last_step = math.inf if resumed_last else state.step
        self._best_is_missing = claim_best(self.store, self._run, last_step, self.criterion)
        score = self.store.best_score
        if score and self.criterion and folders.same_monitor(score, self.criterion):
            self._best_value = score["value"]
        self.store.catch_up()
        own = self.store.own
        ranked = folders.best_first(own, self.criterion) if self.criterion else []
        kept = ranked[: self.store.keeping.keep_best]
        self._top_scores = [own[path]["score"]["value"] for path in kept]

    def forget_scores(self, state: State) -> None:
        """Go on under a new name, so that what was saved so far is set aside, with its scores."""
        self.wait_for_writes(state)
        self._run = uuid.uuid4().hex
        self._best_value, self._top_scores, self._best_is_missing = None, [], False
        self.store.own, self.store.own_best, self.store.best_score = {}, [], None

    @property
    def paths(self) -> tuple[Path | None, Path | None]:
        """The last checkpoint and the best weights that are on disk."""
        # Only rank 0's store has files. The other ranks use what rank 0 last told them.
        last = max(self.store.own, key=folders.save_order, default=self._paths[0])
        return last, [self._paths[1], *self.store.own_best][-1]

    def snapshot(self, state: State) -> Mapping[str, Any]:
        return snapshot(state, copy=False, gather=not self.sharded)

    def check_storable(self, state: State, saved: Mapping[str, Any]) -> None:
        """Raise if something in the run cannot be stored."""
        run_and_share(
            state.world, lambda: bool(contents.of_snapshot(saved, {}, self._history, self.sharded))
        )

    def save(self, state: State, saved: Mapping[str, Any], interim: bool) -> None:
        """Write a checkpoint. An `interim` one is kept only until a regular one follows it."""
        weights = _all_weights(saved)
        left_out, infinite = self._examine(state, saved["model"], weights)
        if self._may_write(state, weights, infinite, "saved"):
            self._add(state, saved, left_out, interim)

    def _add(
        self, state: State, saved: Mapping[str, Any], left_out: Mapping[str, int], interim: bool
    ) -> None:
        def start() -> None:
            self._wait("checkpoint")
            files = contents.of_snapshot(saved, left_out, self._history)
            if self._thread:
                files = {name: each.copied(self._buffers[name]) for name, each in files.items()}

            def fill(folder: Path) -> Sums:
                folder.mkdir(parents=True)
                cancelled = self.store.cancelled
                return {name: each.write(folder / name, cancelled) for name, each in files.items()}

            fields = self._fields(state, interim)
            self._write("checkpoint", partial(self.store.add, fill, fields, self._history.files))

        self._on_rank_0(state, start)

    def _fields(self, state: State, interim: bool) -> Manifest:
        return {
            "run": self._run,
            "step": state.step,
            "epoch": state.epoch,
            "score": self._score[1] if self._score[0] == state.step else None,
            "interim": interim,
            "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "versions": {each.__name__: str(each.__version__) for each in _LIBRARIES},
            "plugins": list(state.hooks.plugins),
        }

    def score(self, state: State, value: float, trained: beside_model.Trained) -> bool:
        """Write the weights if `value` is the best. Return whether it is among `keep_best`."""
        monitor, world, keep = self.monitor, state.world, self.store.keeping.keep_best
        assert monitor is not None and self.criterion is not None
        score = {**self.criterion, "value": value}

        def compare() -> tuple[bool, bool]:
            is_finite = monitor.improves(value, None)
            self._score = state.step, score if is_finite else None
            ahead = sum(not monitor.improves(value, each) for each in self._top_scores)
            if is_kept := is_finite and ahead < keep:
                self._top_scores.insert(ahead, value)
                del self._top_scores[keep:]
            is_best = monitor.improves(value, self._best_value)
            if is_finite and self._best_is_missing:
                self._best_is_missing = False
                if not is_best:
                    self._warn_of_missing_best(state)
            return is_best, is_kept

        is_best, is_kept = run_and_share(world, compare)
        if is_best:
            weights = get_weights(state.model, gather=not self.sharded)
            left_out, infinite = self._examine(state, weights, weights)
            if self._may_write(state, weights, infinite, "kept as the best"):
                about = {"run": self._run, "step": state.step, "epoch": state.epoch, **score}
                others = trained.weights(state, gather=not self.sharded)
                self._export(state, weights | others, left_out, about)
                self._best_value = value
        return is_kept

    def _export(
        self,
        state: State,
        weights: Mapping[str, Any],
        left_out: Mapping[str, int],
        about: folders.Score,
    ) -> None:
        def start() -> None:
            self._wait("best")
            file = contents.of_weights(weights, left_out)
            file = file.copied(self._buffers[best.BEST]) if self._thread else file
            self._write("best", partial(self.store.export_best, file, about))

        self._on_rank_0(state, start)

    def _warn_of_missing_best(self, state: State) -> None:
        score = self.store.best_score
        assert score is not None
        kept = [path for path, each in self.store.own.items() if each["step"] == score["step"]]
        warnings.warn(
            f"{self.store.run_dir / best.BEST} no longer holds the run's best weights, those of "
            f"step {score['step']} with {score['monitor']} {score['value']:.6g}. Step {state.step} "
            "is no better, so it does not take their place. Put the file back"
            + (f", or load that step from {kept[0]}." if kept else " if you have a copy."),
            HookfitWarning,
            stacklevel=2,
        )

    def _examine(
        self, state: State, of_model: Mapping[str, Any], weights: Mapping[str, Any]
    ) -> tuple[dict[str, int], list[str]]:
        """The frozen weights to leave out, with their checksums, and the names of infinite ones."""

        def look() -> tuple[dict[str, int], list[str]]:
            left_out = self.frozen.unchanged(of_model) if self.frozen else {}
            return left_out, not_finite(weights, left_out)

        world = state.world
        found = run_everywhere(world, look) if self.sharded else [run_and_share(world, look)]
        left_out = {
            name: checksum
            for name, checksum in found[0][0].items()
            if all(name in unchanged for unchanged, _ in found)
        }
        return left_out, [name for _, infinite in found for name in infinite]

    def _may_write(
        self, state: State, weights: Mapping[str, Any], infinite: list[str], outcome: str
    ) -> bool:
        """Whether every infinity is meant. If not, warn that the weights are not `outcome`."""

        def is_meant(name: str) -> bool:
            if name in self._finite_at_start:
                return not self._finite_at_start[name]
            return is_mask(state.model, name, weights[name])  # It was added in mid-run.

        def check() -> bool:
            faulty = [name for name in infinite if not is_meant(name)]
            if faulty:
                warnings.warn(
                    f"Step {state.step} is not {outcome}: {faulty[0]!r} holds NaN or infinity. "
                    "What was saved before is kept. Resume from it with a lower learning rate or "
                    "clipping.",
                    HookfitWarning,
                    stacklevel=2,
                )
            return not faulty

        return not infinite or run_and_share(state.world, check)

    def _on_rank_0(self, state: State, task: Callable[[], None]) -> None:
        """Run `task` on rank 0, print the store's messages, and tell every rank the paths."""

        def run() -> tuple[Path | None, Path | None]:
            task()
            while self.store.notes:
                state.print(self.store.notes.pop(0), file=sys.stderr)
            return self.paths

        self._paths = run_and_share(state.world, run)

    def _write(self, kind: str, write: Callable[[], None]) -> None:
        if self._thread:
            self._writes[kind] = self._thread.submit(write)
        else:
            write()

    def _wait(self, *kinds: str) -> None:
        """Wait for the background writes of these kinds. Raise if any finished write failed."""
        for kind, write in list(self._writes.items()):
            if kind in kinds or write.done():
                del self._writes[kind]
                write.result()

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writes.values())

    def wait_for_writes(self, state: State) -> None:
        """Wait for the writes under way, and raise in every process if one failed."""

        def finish() -> None:
            self._wait("best", "checkpoint")
            self.store.catch_up()

        self._on_rank_0(state, finish)

    def close(self, cancel: bool) -> None:
        """Finish or cancel this process's writes. It does not talk to the other processes."""
        try:
            if not cancel:
                self._wait("best", "checkpoint")
        finally:
            self.store.cancelled.set()
            if self._thread:
                self._thread.shutdown()
            self.store.finish_deleting()
            self._writes, self.frozen = {}, None
            self._buffers.clear()


def _all_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The weights of the model, of plugins' modules and of any other trained parameter."""
    weights = dict(saved["model"])
    for module, values in saved["modules"].items():
        weights |= {f"{module}: {name}": value for name, value in values.items()}
    return weights | {f"parameter {n}": value for n, value in enumerate(saved["parameters"])}
