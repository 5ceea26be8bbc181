"""Keeping the processes of a run in step while only some of them read or write."""

from collections.abc import Callable
from typing import TypeVar, cast

from hookfit import HookfitError, World

T = TypeVar("T")


def run_and_share(world: World, task: Callable[[], T]) -> T:
    """Run `task` on rank 0, and return its result to all ranks. If it raises, they all do."""
    return cast(T, run_everywhere(world, task if world.rank == 0 else lambda: None)[0])


def run_everywhere(world: World, task: Callable[[], T]) -> list[T]:
    """Run `task` on every rank, and return the results by rank.

    If it raises on one rank, every rank raises, so that none is left waiting for the others.
    """
    if world.size == 1:
        return [task()]
    result = failure = None
    try:
        result = task()
    except Exception as error:
        failure = error
    kind = type(failure) if isinstance(failure, HookfitError) else HookfitError
    answers = world.gather((result, kind, failure and f"{type(failure).__name__}: {failure}"))
    if failure is not None:
        raise failure
    for rank, (_, kind, message) in enumerate(answers):
        if message:
            raise kind(f"Checkpoint failed on rank {rank}. {message}")
    return [result for result, _, _ in answers]
