"""A run's running means and its clock."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch.optim import Optimizer

from hookfit.report.means import Means
from hookfit.report.terms import TOKENS, Term, check_unused, scalar
from hookfit.values.errors import UsageError
from hookfit.values.snapshot_layout import SavedMeans, Snapshot
from hookfit.values.types import Number, Split
from hookfit.values.world import World

# Terms are added to the means in bulk, which is far cheaper than between torch's calls.
_MOST_PENDING = 64


class Meter:
    """Measures what goes into the records.

    Attributes:
        lr: The learning rate as the latest step began. NaN if the optimizer chooses its own.
        validating_s: The seconds spent on validation, which `samples_per_s` leaves out.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._metric_names: Collection[str] = ()
        self._accelerator: torch.device | None = None
        self.lr: Number = 0.0
        self.validating_s = 0.0
        self._began = perf_counter()
        self._recent = Means()  # Since the last `step` record.
        self._this_epoch = Means()
        # Only the tokens. None after a resume from a snapshot that did not count them.
        self._whole_run: Means | None = Means()
        self._pending: list[Term] = []
        self._before_step = 0  # How many terms were pending as the latest step began.
        self._validation: Means | None = None
        self._epoch_is_closed = False

    @property
    def elapsed_s(self) -> float:
        return perf_counter() - self._began

    def prepare(self, device: torch.device, metric_names: Collection[str]) -> None:
        """Say which device to time, and which names `log` must not use."""
        self._metric_names = metric_names
        self._accelerator = None if device.type in ("cpu", "meta") else device

    def start_clock(self) -> None:
        self._began = perf_counter()

    def start_epoch(self, samples: int) -> None:
        self._add_pending()
        self._this_epoch = Means(samples, self.elapsed_s - self.validating_s)

    def start_step(self, optimizer: Optimizer) -> None:
        lr = optimizer.param_groups[0].get("lr", 0.0)
        self.lr = (
            lr if type(lr) is float else torch.as_tensor(math.nan if lr is None else lr).clone()
        )
        if len(self._pending) >= _MOST_PENDING:
            self._add_pending()
        self._before_step = len(self._pending)

    def undo_step(self) -> None:
        """Forget what hooks have logged in a step that was skipped, or that may be tried again."""
        del self._pending[self._before_step :]

    def bookmark(self) -> Callable[[], None]:
        """A function that forgets what is logged from now on, in this step or validation set."""
        means, count = self._validation, len(self._pending)
        sums = {} if means is None else dict(means.sums)

        def rewind() -> None:
            if means is None:
                del self._pending[count:]
            else:
                means.sums = dict(sums)

        return rewind

    def add(self, terms: list[Term]) -> None:
        self._pending += terms

    def log(self, split: Split, name: str, value: Number, weight: Number) -> None:
        """The work of `state.log`."""
        check_unused(name, self._metric_names, "state.log")
        call = f"state.log({name!r})"
        value, weight = (
            scalar(value, f"The value of {call}"),
            scalar(weight, f"The weight of {call}"),
        )
        if self._validation is not None:
            self._validation.add([(name, value, weight, False)])
        elif split == "train" and not self._epoch_is_closed:
            self._pending.append((name, value, weight, False))
        elif split != "predict":
            raise UsageError(
                f"{call} comes outside the steps and batches that a record is made of. "
                "Add the value from transform_record: return {**record, name: value}."
            )

    def take_recent(self, samples: int) -> dict[str, float]:
        """The values of a `step` record. Its means then start again."""
        values = self._values(self._recent, samples)
        self._recent = Means(samples, self.elapsed_s - self.validating_s)
        return values

    def epoch_values(self, samples: int) -> dict[str, float]:
        return self._values(self._this_epoch, samples)

    @contextmanager
    def closing_epoch(self, samples: int) -> Iterator[dict[str, float]]:
        """Give the training values of an `epoch` record, and refuse to log more to them."""
        values = self.epoch_values(samples)
        self._epoch_is_closed = True
        try:
            yield values
        finally:
            self._epoch_is_closed = False

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Count the time inside as validation."""
        self._wait_for_device()
        began = perf_counter()
        yield
        self.validating_s += perf_counter() - began

    @contextmanager
    def scoring_set(self) -> Iterator[Means]:
        """Give the means of one validation set. `log` adds to them meanwhile."""
        self._validation = Means()
        try:
            yield self._validation
        finally:
            self._validation = None

    def loss_to_show(self) -> float | None:
        """The mean loss of the validation set in use, or else of this epoch."""
        self._add_pending()
        return (self._validation or self._this_epoch).loss_without_waiting()

    def _values(self, means: Means, samples: int) -> dict[str, float]:
        self._add_pending()
        self._wait_for_device()
        seconds = self.elapsed_s - self.validating_s - means.seconds
        seconds, joined = max(seconds, 1e-9), means.joined(self._world)
        values = {"lr": float(self.lr), "samples_per_s": (samples - means.samples) / seconds}
        if (tokens := joined.tokens()) is not None:
            if self._whole_run is not None:
                values["tokens"] = self._whole_run.joined(self._world).tokens() or 0
            values["tokens_per_s"] = tokens / seconds
        return values | {f"train/{name}": value for name, value in joined.means().items()}

    def _wait_for_device(self) -> None:
        """The host runs ahead of the device, whose remaining work belongs to the time so far."""
        if self._accelerator is not None:
            torch.accelerator.synchronize(self._accelerator)

    def _add_pending(self) -> None:
        self._recent.add(self._pending)
        self._this_epoch.add(self._pending)
        if self._whole_run is not None and TOKENS in self._recent.sums:
            self._whole_run.add(term for term in self._pending if term[0] == TOKENS)
        self._pending.clear()

    def saved_means(self) -> tuple[SavedMeans, SavedMeans]:
        """This process's means since the last `step` record, and in this epoch."""
        self._add_pending()
        return self._recent.state_dict(), self._this_epoch.state_dict()

    def saved_tokens(self) -> int | None:
        """How many tokens this process has scored, or None if that is unknown."""
        return None if self._whole_run is None else self._whole_run.tokens() or 0

    def load(self, saved: Snapshot) -> None:
        progress, processes, world = saved["progress"], saved["processes"], self._world
        self.lr, self.validating_s = progress["lr"], progress["validating_s"]
        self._began = perf_counter() - progress["elapsed_s"]
        # Each saved process's sums go to exactly one of today's, whose number may differ.
        mine, inherited = (
            processes[world.rank % len(processes)],
            processes[world.rank :: world.size],
        )
        self._recent.load(mine["recent"], [means["recent"] for means in inherited])
        self._this_epoch.load(mine["this_epoch"], [means["this_epoch"] for means in inherited])
        if self._whole_run is None or mine["tokens"] is None:
            self._whole_run = None
        else:
            self._whole_run.add((TOKENS, means["tokens"] or 0, 1, True) for means in inherited)
