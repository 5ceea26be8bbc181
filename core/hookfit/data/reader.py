"""Reading a pass again, whole or in part, and comparing it with its checks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from hookfit.data.batching import iterate
from hookfit.data.checks import Check
from hookfit.data.source import Source
from hookfit.data.workers import Jumps, Mailbox, replaced, reporting
from hookfit.tensors.fingerprint import same_batch
from hookfit.values.types import Batch, Batches


@dataclass(frozen=True)
class Route:
    """Which batches of a pass are read.

    Attributes:
        gaps: After so many batches, go on from this many.
        workers: What the workers load as they pass the gaps.
        before_index: Called with a batch's number just before the sampler is asked for it.
    """

    gaps: dict[int, int] = field(default_factory=dict)
    workers: Jumps | None = None
    before_index: Callable[[int], None] | None = None


def open_pass(
    data: Batches, source: Source, route: Route | None = None
) -> tuple[Iterator[Batch], Mailbox | None]:
    """`iter(data)`, and the reports of its workers. The loader itself is left as it was."""
    loader, mailbox = source.loader, None
    with ExitStack() as stack:
        if loader is not None and loader.num_workers:
            mailbox = stack.enter_context(reporting(loader, route.workers if route else None))
        if loader is not None and route is not None and source.is_indexed:
            sampler = loader._index_sampler
            skipping = _Skipping(sampler, route)
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            stack.enter_context(replaced(loader, **{name: skipping}))
            if loader.persistent_workers:
                stack.callback(_give_sampler, loader, sampler)
                _give_sampler(loader, skipping)
        return iterate(data), mailbox


def start_workers(source: Source, route: Route) -> None:
    """Start a loader's persistent workers with no batch to load, for a pass on this route."""
    loader = source.loader
    assert loader is not None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = loader._index_sampler
    with reporting(loader, route.workers), replaced(loader, **{name: _Unread(sampler)}):
        iter(loader)
    _give_sampler(loader, sampler)


def _give_sampler(loader: object, sampler: Iterable[object]) -> None:
    """The iterator of persistent workers keeps the sampler that it was made with."""
    if (running := vars(loader)["_iterator"]) is not None:
        running._index_sampler = sampler


class _Unread:
    """A sampler that is started, which may draw random numbers, and yields nothing."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[object]:
        iter(self._sampler)
        return iter(())


class _Skipping:
    """A sampler that draws the indices in a route's gaps, and drops them."""

    def __init__(self, sampler: Iterable[object], route: Route) -> None:
        self._sampler, self._route = sampler, route

    def __iter__(self) -> Iterator[object]:
        # Not a generator: a DataLoader draws its workers' seed between iter() and next().
        return self._skip(iter(self._sampler))

    def _skip(self, indices: Iterator[object]) -> Iterator[object]:
        position, route = 0, self._route
        while True:
            if position in route.gaps:
                deque(islice(indices, route.gaps[position] - position), maxlen=0)
                position = route.gaps[position]
            if route.before_index is not None:
                route.before_index(position)
            for index in indices:
                yield index
                break
            else:
                return
            position += 1


class Reader:
    """A pass that is being read again.

    Attributes:
        read: The number of the last batch that was read, counting those in gaps.
        latest: That batch, in a list.
        on_batch: Called with `read` after each batch.
    """

    def __init__(
        self,
        batches: Iterator[Batch] | None = None,
        mailbox: Mailbox | None = None,
        gaps: dict[int, int] | None = None,
    ) -> None:
        self.batches = iter(()) if batches is None else batches
        self.mailbox, self._gaps = mailbox, gaps or {}
        self.read = 0
        self.latest: list[Batch] = []
        self.on_batch: Callable[[int], None] | None = None

    def read_to(self, count: int) -> None:
        while (position := self._gaps.get(self.read, self.read)) < count:
            if not (batch := list(islice(self.batches, 1))):
                return
            self.latest, self.read = batch, position + 1
            if self.on_batch is not None:
                self.on_batch(self.read)

    def matches(self, check: Check) -> bool:
        """Read to the end of a window, and compare its last batch."""
        self.read_to(check["to"])
        return self.read == check["to"] and same_batch(
            self.latest[0], check["marks"], forgive_edits=check.get("late", False)
        )

    def ends_at(self, count: int) -> bool:
        """Read to the end of a pass that should have `count` batches."""
        self.read_to(count + 1)
        self.batches = iter(())
        return self.read <= count
