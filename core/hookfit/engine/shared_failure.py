"""Making all processes leave a validation that has failed in one, so that they can still save."""

from contextlib import suppress
from dataclasses import replace
from threading import Event, Thread
from typing import Any

import torch
from torch import Tensor

from hookfit.values.errors import HookfitError
from hookfit.values.world import World

# The others may be waiting for this process somewhere else, as in a sharded model's forward pass.
_LONGEST_WAIT_S = 60.0
_MESSAGE_SIZE = 7  # That of no other message of the engine, so that none is mistaken for this one.


class SharedFailure:
    """Before each exchange, the processes ask each other whether one has failed.

    A process that fails does not know which exchange comes next. This way it always is that
    question, which `tell_others` answers.

    Attributes:
        world: The run's World, with the question before each `sum` and `gather`.
        is_known_to_all: Whether every process has heard of the failure.
    """

    def __init__(self, world: World) -> None:
        self._plain_world = world
        self.is_known_to_all = world.size == 1

    @property
    def world(self) -> World:
        return replace(self._plain_world, sum=self._sum, gather=self._gather)

    def _sum(self, tensor: Tensor) -> Tensor:
        self.check_others()
        return self._plain_world.sum(tensor)

    def _gather(self, value: object) -> list[Any]:
        self.check_others()
        return self._plain_world.gather(value)

    def check_others(self) -> None:
        """Raise if another process has failed."""
        if self._plain_world.size > 1 and (failure := self._exchange(None)):
            self.is_known_to_all = True
            raise HookfitError(failure)

    def tell_others(self, error: BaseException) -> None:
        """Tell them of this process's error, unless they do not ask in time."""
        if self.is_known_to_all or not isinstance(error, Exception):
            return
        rank, was_heard = self._plain_world.rank, Event()

        def tell() -> None:
            with suppress(RuntimeError):  # Another process has ended.
                self._exchange(f"Validation failed on rank {rank}. {type(error).__name__}: {error}")
                was_heard.set()

        thread = Thread(target=tell, name="hookfit-failure", daemon=True)
        thread.start()
        thread.join(_LONGEST_WAIT_S)
        self.is_known_to_all = was_heard.is_set()

    def _exchange(self, failure: str | None) -> str | None:
        """The failure of the lowest rank that has one."""
        mine = torch.full((_MESSAGE_SIZE,), bool(failure), dtype=torch.float64, device="cpu")
        if not self._plain_world.sum(mine).any():
            return None
        return next(filter(None, self._plain_world.gather(failure)), None)
