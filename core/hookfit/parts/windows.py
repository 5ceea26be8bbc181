"""The batches of one step, weighed, and kept in step with the other processes."""

from typing import Any

import torch

from hookfit.parts.batches import Objective
from hookfit.parts.sizes import Number, Size
from hookfit.parts.trees import to_device
from hookfit.values.errors import SkipEpoch, SkipStep
from hookfit.values.world import World

_WEIGHTLESS: Size = (0, 0, 0)


class Window:
    """Batches with their sizes. Those after the first `real` only keep this process in step."""

    __slots__ = ("batches", "real", "samples", "sizes", "weight")

    def __init__(self, batches: list[Any], objective: Objective) -> None:
        self.batches, self.real = batches, len(batches)
        self.sizes: list[Size] = []
        self.samples = 0  # This and the weight are totals over all processes.
        self.weight: Number = 0
        for batch in batches:
            self.sizes.append(size := objective.weigh(batch))
            self.samples += size[0]
            self.weight = self.weight + size[1]


class Lockstep:
    """Makes processes take the same decisions, so that none waits for one that went elsewhere."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.asks_stop = False  # Whether any process has a get_stop_reason.
        self.may_skip = False  # Whether any process has a hook that could raise a skip.
        self._skip: type[SkipStep] | None = None

    def share(self, window: Window, spare: list[Any]) -> None:
        """Total a window over all processes, and pad it to the longest with weightless batches."""
        size, rank = self.world.size, self.world.rank
        spare = window.batches or spare
        mine = [0.0] * size + [float(not spare), window.samples, float(window.weight)]
        mine[rank] = window.real
        *counts, without_spare, samples, window.weight = self._sum(mine)
        window.samples = int(samples)
        window.sizes = [(n, float(weight), float(count)) for n, weight, count in window.sizes]
        if without_spare and any(counts):
            offers = self.world.gather(to_device(spare[-1:], torch.device("cpu")))
            spare = spare or next(offer for offer in offers if offer)
        missing = int(max(counts)) - window.real
        window.batches = window.batches + spare[-1:] * missing
        window.sizes += [_WEIGHTLESS] * missing

    def defer(self, skip: SkipStep) -> None:
        """Note a skip and carry on: the other processes are waiting in the backward pass."""
        if self._skip is not SkipEpoch:
            self._skip = SkipEpoch if isinstance(skip, SkipEpoch) else SkipStep

    def agree(self, flag: bool = False) -> bool:
        """Raise any process's deferred skip on all. Else return whether any raised its flag."""
        skip, self._skip = self._skip, None
        epoch, step, flagged = self._sum([skip is SkipEpoch, skip is SkipStep, flag])
        if epoch or step:
            raise AgreedEpochSkip if epoch else AgreedSkip
        return flagged > 0

    def first_reason(self, reason: str | None) -> str | None:
        if self.asks_stop and self._sum([reason is not None])[0]:
            return next(each for each in self.world.gather(reason) if each is not None)  # type: ignore[no-any-return]
        return None

    def _sum(self, values: list[float]) -> list[float]:
        return self.world.sum(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()


def gather_in_order(world: World, items: list[Any]) -> list[Any]:
    """Every process's items, one for each batch, in the order in which batches were dealt out."""
    shares = world.gather(items)
    turns = range(max(map(len, shares)))
    return [share[turn] for turn in turns for share in shares if turn < len(share)]


class AgreedSkip(SkipStep):
    """A skip that every process raises at the same point."""


class AgreedEpochSkip(AgreedSkip, SkipEpoch):
    pass
