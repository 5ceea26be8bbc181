"""Making all processes take the same decisions, so that none waits for one that went elsewhere."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from hookfit.engine.contracts import Size
from hookfit.engine.window import Window
from hookfit.tensors.trees import to_device
from hookfit.values.errors import SkipEpoch, SkipStep, UsageError
from hookfit.values.types import Batch, Number
from hookfit.values.world import World

T = TypeVar("T")

_PADDING = Size(samples=0, weight=0, scored=0)


class Peers(Protocol):
    """The processes of a run. Every process must make the same calls in the same order."""

    def total_and_pad(self, window: Window, spare: Sequence[Batch]) -> Window:
        """Total a window over all processes, and pad it to the longest, from `spare` if need be."""

    def totals(self, values: Sequence[Number]) -> Sequence[Number]:
        """The sum of each value over the processes. One that is on a device is summed there."""

    def agree_to_skip(self) -> None:
        """If a hook has raised a skip in any process, raise it in all."""

    def any_failed(self, failed: bool) -> bool:
        """Whether a check failed in any process. It includes `agree_to_skip`."""

    def require_all_to_skip(self, skip: SkipStep) -> None:
        """Raise an error for a skip that the other processes know nothing of."""

    def first_reason(self, reason: str | None) -> str | None:
        """The stop reason of the lowest rank that has one."""

    def first_error(self, message: str | None) -> str | None:
        """The error message of the lowest rank that has one."""

    def mean(self, value: Tensor) -> Tensor:
        """The mean of a tensor over the processes."""


class Alone:
    """The `Peers` of a single process."""

    def total_and_pad(self, window: Window, spare: Sequence[Batch]) -> Window:
        return window

    def totals(self, values: Sequence[Number]) -> Sequence[Number]:
        return values

    def agree_to_skip(self) -> None:
        pass

    def any_failed(self, failed: bool) -> bool:
        return failed

    def require_all_to_skip(self, skip: SkipStep) -> None:
        pass

    def first_reason(self, reason: str | None) -> str | None:
        return reason

    def first_error(self, message: str | None) -> str | None:
        return message

    def mean(self, value: Tensor) -> Tensor:
        return value


class Lockstep:
    """The `Peers` of several processes.

    Args:
        may_skip: Whether any process has a hook that can raise a skip.
        may_stop: Whether any process has a `get_stop_reason` hook.
    """

    def __init__(
        self, world: World, device: torch.device, *, may_skip: bool = False, may_stop: bool = False
    ) -> None:
        self._device = device
        self._world, self._may_skip, self._may_stop = world, may_skip, may_stop
        self._deferred: type[SkipStep] | None = None

    def total_and_pad(self, window: Window, spare: Sequence[Batch]) -> Window:
        world = self._world
        spare = window.batches or spare
        # One summed message serves all. Each process has a slot of its own in `real` and in
        # `fetched`, so those two come back as lists by rank. The four values after them are totals.
        real, fetched = [0] * world.size, [0] * world.size
        real[world.rank], fetched[world.rank] = window.real, window.fetched
        summed = [not spare, window.samples, window.is_guess, window.weight]
        *slots, any_without_spare, samples, guesses, window.weight = self.totals(
            [*real, *fetched, *summed]
        )
        real, fetched = (list(map(int, slots[at : at + world.size])) for at in (0, world.size))
        window.fetched, window.samples = max(fetched), int(samples)
        window.is_guess, window.processes = bool(guesses), world.size

        if any_without_spare and any(real):  # A process that never had a batch borrows one.
            offers = world.gather(to_device(spare[-1:], torch.device("cpu")))
            spare = spare or next(offer for offer in offers if offer)
        missing = max(real) - window.real
        window.batches = window.batches + list(spare[-1:]) * missing
        window.sizes += [_PADDING] * missing
        return window

    def totals(self, values: Sequence[Number]) -> Sequence[Number]:
        on_host = [0.0 if isinstance(value, Tensor) else value for value in values]
        found = self._sum([*on_host, *(isinstance(value, Tensor) for value in values)])
        totals: list[Number] = list(found[: len(values)])
        for index, any_on_device in enumerate(found[len(values) :]):
            if any_on_device:  # Reading it would make the host wait.
                own = values[index]
                own = own if isinstance(own, Tensor) else torch.zeros((), device=self._device)
                totals[index] = totals[index] + self._world.sum(own.float())
        return totals

    def defer(self, skip: SkipStep) -> None:
        """Remember a hook's skip and carry on, because the others wait in the backward pass."""
        if self._deferred is not SkipEpoch:
            self._deferred = SkipEpoch if isinstance(skip, SkipEpoch) else SkipStep

    def agree_to_skip(self) -> None:
        if self._may_skip:
            self.any_failed(False)

    def any_failed(self, failed: bool) -> bool:
        skip, self._deferred = self._deferred, None
        epochs, steps, failures = self._sum([skip is SkipEpoch, skip is SkipStep, failed])
        if epochs or steps:
            raise _AgreedEpochSkip if epochs else _AgreedSkip
        return failures > 0

    def require_all_to_skip(self, skip: SkipStep) -> None:
        if not isinstance(skip, _AgreedSkip):
            raise UsageError(
                "With several processes, a skip cannot come from forward= or from a replaced "
                "stage: the others would wait for this one. Raise it from on_batch_end."
            ) from skip

    def first_reason(self, reason: str | None) -> str | None:
        return self._first(reason) if self._may_stop else None

    def first_error(self, message: str | None) -> str | None:
        return self._first(message and f"On rank {self._world.rank}: {message}")

    def _first(self, text: str | None) -> str | None:
        if self._sum([text is not None])[0]:
            texts: list[str | None] = self._world.gather(text)
            return next(found for found in texts if found is not None)
        return None

    def mean(self, value: Tensor) -> Tensor:
        return self._world.sum(value.double()).to(value.dtype) / self._world.size

    def _sum(self, values: list[float]) -> list[float]:
        return self._world.sum(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()


def gather_in_order(world: World, items: list[T]) -> list[T]:
    """Join the processes' lists, which have an item for each batch, in the order of the data."""
    shares = world.gather(items)
    turns = range(max(map(len, shares)))
    return [share[turn] for turn in turns for share in shares if turn < len(share)]


class _AgreedSkip(SkipStep):
    """A skip that every process raises at the same point."""


class _AgreedEpochSkip(_AgreedSkip, SkipEpoch):
    pass
