"""Keeping the processes of a run in step while only some of them read or write."""

from collections.abc import Callable
from typing import TypeVar

from hookfit import HookfitError, World

T = TypeVar("T")


def run_and_share(world: World, task: Callable[[], T], everywhere: bool = False) -> T:
    """Run `task` on rank 0, or with `everywhere` on all ranks, and return rank 0's result to all.

    If it raises on one rank, every rank raises, so that none is left waiting for the others.
    """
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
