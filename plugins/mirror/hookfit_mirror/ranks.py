"""Giving a run's files to processes on machines that do not share rank 0's disk."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from hookfit import HookfitError, State, World
from hookfit.toolkit import printable
from hookfit_mirror.address import Address
from hookfit_mirror.errors import MirrorError
from hookfit_mirror.folder import WORK
from hookfit_mirror.manifest import Manifest, random_name
from hookfit_mirror.restore import bring_back
from hookfit_mirror.session import Session
from hookfit_mirror.store import Store, explaining_failures

T = TypeVar("T")


def share_files(state: State, address: Address, session: Session | None) -> None:
    """Make every process's `run_dir` equal to rank 0's. One process downloads for each disk."""
    world, run_dir = state.world, state.run_dir.absolute()
    marker = run_dir / WORK / f"disk-{world.gather(random_name())[0]}"
    try:
        on_every_rank(world, lambda: session and _is_first_to_create(marker))
        has_own_disk = on_every_rank(world, lambda: _is_first_to_create(marker))
    finally:
        with suppress(OSError):
            marker.unlink()
    if not any(has_own_disk):
        return

    def publish() -> Manifest | None:
        if session is None:
            return None
        session.upload_and_wait(state)  # Rank 0 may have newer files than the mirror.
        return session.lease.manifest

    manifest = on_every_rank(world, publish)[0]

    def fetch() -> None:
        if manifest and has_own_disk[world.rank]:
            with explaining_failures(address):
                bring_back(Store(address), manifest, run_dir, _say, is_copy=True)

    on_every_rank(world, fetch)


def on_every_rank(world: World, task: Callable[[], T]) -> list[T]:
    """The results by rank. If `task` raises on one rank, all raise, so that none waits."""
    result = failure = None
    try:
        result = task()
    except Exception as error:
        failure = error
    kind = type(failure) if isinstance(failure, HookfitError) else MirrorError
    answers = world.gather((result, kind, failure and str(failure)))
    if failure is not None:
        raise failure
    for rank, (_, kind, message) in enumerate(answers):
        if message is not None:
            raise kind(f"Mirror failed on rank {rank}. {message}")
    return [result for result, _, _ in answers]


def _is_first_to_create(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)  # Unlike a listing, this is not cached on a network disk.
    except FileExistsError:
        return False
    return True


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)  # state.print is silent on these ranks.
