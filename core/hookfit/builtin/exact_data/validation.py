"""Making each validation get the same random numbers from persistent workers as after a resume."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.utils.data import DataLoader

from hookfit import Batch, preserve_rng
from hookfit.builtin.exact_data.reader import ReadPlan, start_workers
from hookfit.builtin.exact_data.source import Source
from hookfit.builtin.exact_data.workers import reporting
from hookfit.toolkit import forget_workers, kept_iterator


@contextmanager
def workers_as_new(loaders: list[DataLoader[Batch]]) -> Iterator[None]:
    """Workers that have drawn random numbers are ended afterwards, as a resume would end them."""
    reports = []
    with ExitStack() as stack:
        for loader in loaders:
            source = Source(loader, loader)
            if source.loader is None:
                continue
            # Starting workers draws their seed. Do that apart, or it would shift a shuffle.
            if kept_iterator(loader) is None and source.is_indexed:
                with preserve_rng(data=loader):
                    start_workers(source, ReadPlan())
            reports.append((loader, stack.enter_context(reporting(loader, None))))
        yield
    for loader, report in reports:
        if report is not None and report.has_drawn:
            forget_workers(loader)
