"""Keeping the processes in step while they come back to a position in the data."""

from typing import TypeVar

from hookfit import World

T = TypeVar("T")


class Agreement:
    """The processes whose passes over the data must start together.

    Starting a pass over data that a plugin has divided may exchange values with the other
    processes. Then all must seek, replay or try again alike. Otherwise each goes its own way.

    Args:
        is_transformed: Whether a plugin has replaced this process's data.
    """

    def __init__(self, world: World, is_transformed: bool) -> None:
        self._world = world if all(world.gather(is_transformed)) else World()

    def gather(self, value: T) -> list[T]:
        return self._world.gather(value)

    def anywhere(self, condition: bool) -> bool:
        return any(self._world.gather(condition))
