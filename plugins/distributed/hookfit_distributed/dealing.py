"""One order of batches, dealt out to the processes in turn."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils import data as torch_data

from hookfit import UsageError, World
from hookfit_distributed import randomness
from hookfit_distributed.checksum import checksum

_DRAW_AT_THE_START = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)


class Dealt:
    """Item `rank`, `rank + size` and so on of what rank 0 would get from `source`.

    Every process goes through all of `source`, with rank 0's random numbers. Rank 0's own
    generators move as they would in a lone process, so the order is a lone process's too.

    Args:
        source: A sampler or a stream of batches.
        name: What to call the data in an error.
        if_different: Called when the processes first turn out to get different items. In such a
            pass each keeps all of its own. Without it, that is an error.
        dataset: What a sampler points into. Its generators stay each process's own.
    """

    def __init__(
        self,
        source: Iterable[Any],
        world: World,
        name: str,
        if_different: Callable[[], None] | None = None,
        dataset: Any = None,
    ) -> None:
        self.sampler = source  # The name under which the engine looks for set_epoch.
        self._world, self._name, self._if_different = world, name, if_different
        self._private = randomness.private_generators(source, without=dataset)
        self._told = False
        inner = source.sampler if type(source) is torch_data.BatchSampler else source
        self._draws_later = type(inner) not in _DRAW_AT_THE_START

    def __iter__(self) -> Iterator[Any]:
        # A loader draws its workers' seed between this and the first item.
        return self._deal(self._as_rank_zero(lambda: iter(self.sampler))[0])

    def _deal(self, items: Iterator[Any]) -> Iterator[Any]:
        rank, size = self._world.rank, self._world.size
        hand, shared = self._as_rank_zero(lambda: list(islice(items, size)))
        if len(set(self._world.gather((len(hand), checksum(hand))))) > 1:
            self._part()
            yield from hand
            yield from items
            return
        generators, untouched = randomness.global_generators(), checksum(shared)
        while len(hand) == size:
            yield hand[rank]
            if self._draws_later:
                own = randomness.read(generators)
                randomness.write(generators, shared)
                try:
                    hand = list(islice(items, size))
                    shared = randomness.read(generators)
                finally:
                    randomness.write(generators, own)
                if len(hand) < size and rank == 0 and checksum(own) == untouched:
                    randomness.write(generators, shared)  # Only the data has drawn in this pass.
            else:
                hand = list(islice(items, size))
        yield from hand[rank : rank + 1]

    def _as_rank_zero(self, work: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        """The result of `work`, and the states in which it left the global generators."""
        generators = randomness.global_generators()
        every = generators | self._private
        own = randomness.read(generators)
        first = self._world.gather(None if self._world.rank else randomness.read(every))[0]
        randomness.write(every, first)
        try:
            return work(), randomness.read(generators)
        finally:
            if self._world.rank:
                randomness.write(generators, own)

    def _part(self) -> None:
        if self._if_different is None:
            raise UsageError(
                f"{self._name} gives each process different batches, so they cannot be dealt out. "
                "If each process already reads only its share, pass shard=False to the plugin. "
                "If not, give the data a seeded generator."
            )
        if not self._told:
            self._if_different()
        self._told = True


class SizedDealt(Dealt):
    def __len__(self) -> int:
        total = len(self.sampler)  # type: ignore[arg-type]
        return len(range(self._world.rank, total, self._world.size))


class DealtList:
    """This process's batches of a list, which may change between passes."""

    def __init__(self, batches: Any, world: World) -> None:
        self._batches, self._rank, self._size = batches, world.rank, world.size

    def __iter__(self) -> Iterator[Any]:
        return islice(self._batches, self._rank, None, self._size)

    def __len__(self) -> int:
        return len(range(self._rank, len(self._batches), self._size))


class Unpadded:
    """A DistributedSampler without the repeats that it adds to even out the processes."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[int]:
        return islice(self.sampler, len(self))

    def __len__(self) -> int:
        sampler = self.sampler
        real = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)
        return min(len(sampler), len(real))
