"""Saving a run whose processes each write their own shards. No tensor is gathered."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hookfit import Monitor, State, UsageError
from hookfit_checkpoint import contents, shards, store
from hookfit_checkpoint.contents import Contents
from hookfit_checkpoint.folders import Score
from hookfit_checkpoint.manifest import MODEL, SAVE, STATE, Manifest, Sums, file_names
from hookfit_checkpoint.moving import move, sync
from hookfit_checkpoint.ranks import run_and_share, run_everywhere
from hookfit_checkpoint.saver import Saver
from hookfit_checkpoint.staging import Staging

# After an error the other processes may be gone. Rank 0 waits this long for their files.
_GRACE_S = 10.0


class _Pending(NamedTuple):
    """A background write that is not yet known to have succeeded in every process."""

    kind: str
    staging: Staging
    own_files: Future[Sums]


class ShardedSaver(Saver):
    """Every process writes its files into a staging folder, and rank 0 finishes the save."""

    sharded = True

    def __init__(self, files: store.Store, monitor: Monitor | None, background: bool) -> None:
        super().__init__(files, monitor, background)
        self._pending: list[_Pending] = []

    def check_folder(self, state: State) -> None:
        """Raise unless every process can write into a folder that rank 0 has made."""
        world = state.world
        folder = run_and_share(world, lambda: self.store.stage(0))

        def touch() -> None:
            try:
                (folder / f"rank-{world.rank}").touch()
            except OSError as error:
                raise UsageError(
                    f"Rank {world.rank} cannot write in {self.store.folder}: {error.strerror}. "
                    "Checkpoint(sharded=True) needs a run_dir= that all processes share."
                ) from error

        try:
            run_everywhere(world, touch)
        finally:
            if world.rank == 0:
                self.store.unstage(folder)

    def _add(
        self, state: State, saved: Mapping[str, Any], left_out: Mapping[str, int], interim: bool
    ) -> None:
        self._history.update(saved["history"])
        size, records = state.world.size, self._history.files

        def finish(fields: Manifest, staged: Path, sums: Sums) -> None:
            def fill(folder: Path) -> Sums:
                for kind in (MODEL, STATE):  # Raises if the shards do not make up each tensor.
                    shards.read([staged / name for name in file_names(kind, size)])
                sync(staged)
                move(staged, folder)
                return sums

            self.store.add(fill, {**fields, "processes": size, "save": _save_id(staged)}, records)

        self._write_together(
            state,
            "checkpoint",
            lambda: contents.of_snapshot(saved, left_out, self._history, sharded=True),
            partial(finish, self._fields(state, interim)),
        )

    def _export(
        self, state: State, weights: Mapping[str, Any], left_out: Mapping[str, int], about: Score
    ) -> None:
        """Rank 0 joins the shards from their files, so no process holds all the weights."""
        names = file_names(MODEL, state.world.size)

        def finish(staged: Path, sums: Sums) -> None:
            tensors, metadata = shards.read([staged / name for name in names])
            del metadata[SAVE]
            self.store.export_best(Contents(tensors, metadata), about)

        self._write_together(
            state, "best", lambda: {MODEL: contents.of_weights(weights, left_out, True)}, finish
        )

    def _write_together(
        self,
        state: State,
        kind: str,
        make_files: Callable[[], Mapping[str, Contents]],
        finish: Callable[[Path, Sums], None],
    ) -> None:
        world, cancelled = state.world, self.store.cancelled
        self._settle(state, kind)
        self._on_rank_0(state, lambda: self._wait(kind))
        folder = run_and_share(world, lambda: self.store.stage(state.step))
        staging = Staging(folder, world.size)
        mark = {SAVE: json.dumps({"save": _save_id(folder), "step": state.step})}
        files: dict[str, Contents] = {}

        def take_own_share() -> None:
            for name, each in make_files().items():
                share = each.share_of(world.rank, mark)
                share = share.copied(self._buffers[f"{kind} {name}"]) if self._thread else share
                files[file_names(name, world.size)[world.rank]] = share

        def finish_when_written() -> None:
            try:
                if (sums := staging.wait()) is not None:
                    finish(folder, sums)
            finally:
                self.store.unstage(folder)

        write_own = partial(staging.write, world.rank, files, cancelled)
        try:
            run_everywhere(world, take_own_share)
            if self._thread:
                self._pending.append(_Pending(kind, staging, self._thread.submit(write_own)))
            else:
                staging.decide(run_everywhere(world, write_own))
        except Exception:
            if world.rank == 0:
                self.store.unstage(folder)
            raise
        self._on_rank_0(state, lambda: self._write(kind, finish_when_written))

    def _settle(self, state: State, *kinds: str) -> None:
        """Wait for every process's files of these kinds, and raise everywhere if one failed.

        Rank 0's thread works in order, so earlier writes of another kind are waited for too.
        """
        while any(each.kind in kinds for each in self._pending):
            pending, sums = self._pending.pop(0), None
            try:
                sums = run_everywhere(state.world, pending.own_files.result)
            finally:
                pending.staging.decide(sums)

    @property
    def has_failed(self) -> bool:
        own = (each.own_files for each in self._pending)
        return super().has_failed or any(each.done() and each.exception() for each in own)

    def wait_for_writes(self, state: State) -> None:
        self._settle(state, "best", "checkpoint")
        super().wait_for_writes(state)

    def close(self, cancel: bool) -> None:
        pending, self._pending = self._pending, []
        try:
            for each in () if cancel else pending:
                each.own_files.result()
                if finishing := self._writes.get(each.kind):
                    wait([finishing], _GRACE_S)
                each.staging.decide(None)
        finally:
            for each in pending:
                each.staging.decide(None)
            super().close(cancel)


def _save_id(staged: Path) -> str:
    return staged.name.rpartition("-")[2]
