"""Reading a pass again, whole or in part, and comparing it with its landmarks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from torch.utils.data import DataLoader

from hookfit import Batch
from hookfit.builtin.exact_data.saved import Landmark
from hookfit.builtin.exact_data.source import Source
from hookfit.builtin.exact_data.torch_loader import give_sampler, replaced
from hookfit.builtin.exact_data.workers import Jumps, WorkerReports, reporting
from hookfit.builtin.fingerprint import same_batch
from hookfit.toolkit import iterate


@dataclass(frozen=True)
class ReadPlan:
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
    data: Iterable[Batch], source: Source, plan: ReadPlan | None = None
) -> tuple[Iterator[Batch], WorkerReports | None]:
    """`iter(data)`, and the reports of its workers. The loader itself is left as it was."""
    loader, reports = source.loader, None
    with ExitStack() as stack:
        if loader is not None and loader.num_workers:
            reports = stack.enter_context(reporting(loader, plan.workers if plan else None))
        if loader is not None and plan is not None and source.is_indexed:
            name, sampler = _index_sampler(loader)
            skipping = _Skipping(sampler, plan)
            stack.enter_context(replaced(loader, **{name: skipping}))
            if loader.persistent_workers:
                stack.callback(give_sampler, loader, sampler)
                give_sampler(loader, skipping)
        return iterate(data), reports


def start_workers(source: Source, plan: ReadPlan) -> None:
    """Start a loader's persistent workers with no batch to load, for a pass by this plan."""
    loader = source.loader
    assert loader is not None
    name, sampler = _index_sampler(loader)
    with reporting(loader, plan.workers), replaced(loader, **{name: _Unread(sampler)}):
        iter(loader)
    give_sampler(loader, sampler)


def _index_sampler(loader: DataLoader[Batch]) -> tuple[str, Iterable[object]]:
    """The name and the value of the attribute that gives each batch's indices."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return name, getattr(loader, name)


class _Unread:
    """A sampler that is started, which may draw random numbers, and yields nothing."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[object]:
        iter(self._sampler)
        return iter(())


class _Skipping:
    """A sampler that draws the indices in a plan's gaps, and drops them."""

    def __init__(self, sampler: Iterable[object], plan: ReadPlan) -> None:
        self._sampler, self._plan = sampler, plan

    def __iter__(self) -> Iterator[object]:
        # Not a generator: a DataLoader draws its workers' seed between iter() and next().
        return self._skip(iter(self._sampler))

    def _skip(self, indices: Iterator[object]) -> Iterator[object]:
        position, plan = 0, self._plan
        while True:
            if position in plan.gaps:
                deque(islice(indices, plan.gaps[position] - position), maxlen=0)
                position = plan.gaps[position]
            if plan.before_index is not None:
                plan.before_index(position)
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
        reports: WorkerReports | None = None,
        gaps: dict[int, int] | None = None,
    ) -> None:
        self.batches = iter(()) if batches is None else batches
        self.reports, self._gaps = reports, gaps or {}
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

    def matches(self, landmark: Landmark) -> bool:
        """Read to the end of a window, and compare its last batch."""
        self.read_to(landmark["to"])
        return self.read == landmark["to"] and same_batch(
            self.latest[0], landmark["marks"], forgive_edits=landmark.get("late", False)
        )

    def ends_at(self, count: int) -> bool:
        """Read to the end of a pass that should have `count` batches."""
        self.read_to(count + 1)
        self.batches = iter(())
        return self.read <= count
