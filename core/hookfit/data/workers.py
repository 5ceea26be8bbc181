"""Following the state of a DataLoader's workers, and starting them from a saved one.

With each batch, a worker sends a report: the states of its generators, and its dataset's
`state_dict`. Workers take turns, so a *round* is one batch from each worker that has any left.
A pass can be entered at the start of any round for which the reports are known.
"""

import ctypes
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from hookfit.data.hidden import Caches, reachable_generators
from hookfit.data.source import DatasetState
from hookfit.tensors import rng
from hookfit.values.types import Batch, StateDict

_KEPT_REPORTS = 128  # For each worker. It is ahead of training by `prefetch_factor` of them.
_LARGEST_STATE = 2**18  # In bytes. Sending a larger one with each batch would slow training down.
_CPU = (torch.device("cpu"),)

_mailboxes: "WeakValueDictionary[str, Mailbox]" = WeakValueDictionary()

# For each worker: when it has loaded so many batches, go on from this count with this report.
Jumps = list[dict[int, tuple[int, bytes]]]


class Entry(TypedDict):
    """The start of a round: how many batches each worker has loaded, and its report after them."""

    counts: list[int]
    reports: list[StateDict | None]  # None for a worker that is as torch started it.


class Mailbox:
    """The reports of the current pass. It lives in the main process.

    Attributes:
        keeps_samples: Whether a worker's dataset keeps random samples, which no report holds.
    """

    def __init__(self, workers: int) -> None:
        self.name = os.urandom(8).hex()
        _mailboxes[self.name] = self
        self.keeps_samples = False
        self._counts = [0] * workers
        self._latest = [pickle.dumps(None)] * workers
        self._reports: list[dict[int, bytes]] = []
        self._jumps: Jumps = []
        self.start_pass()

    def start_pass(self, jumps: Jumps | None = None) -> None:
        self._counts = [0] * len(self._latest)
        self._jumps = jumps or [{} for _ in self._latest]
        self._reports = [
            {0: latest} | dict(each.values())
            for latest, each in zip(self._latest, self._jumps, strict=True)
        ]
        for worker in range(len(self._latest)):
            self._follow_jump(worker)

    def receive(self, worker: int, report: bytes) -> None:
        count = self._counts[worker] + 1
        self._reports[worker][count] = self._latest[worker] = report
        self._counts[worker] = count
        if count > _KEPT_REPORTS:
            self._reports[worker].pop(count - _KEPT_REPORTS, None)
        self._follow_jump(worker)

    def _follow_jump(self, worker: int) -> None:
        if jump := self._jumps[worker].get(self._counts[worker]):
            self._counts[worker], self._latest[worker] = jump

    def entries(self, position: int) -> Iterator[list[int]]:
        """The counts at the start of each known round before `position`, the latest first."""
        counts = list(self._counts)
        for turn in range(max(counts), max(max(counts) - _KEPT_REPORTS, 0) - 1, -1):
            at_start = [min(count, turn) for count in counts]
            known = all(count in each for count, each in zip(at_start, self._reports, strict=True))
            if known and sum(at_start) < position:
                yield at_start

    def entry(self, counts: list[int]) -> Entry:
        pairs = zip(self._reports, counts, strict=True)
        return {"counts": counts, "reports": [pickle.loads(each[count]) for each, count in pairs]}


class _Reporter:
    """A worker's `collate_fn`, with its `worker_init_fn` as `start`. Both call the user's own."""

    def __init__(self, loader: DataLoader[Batch], mailbox: Mailbox, jumps: Jumps | None) -> None:
        self.mailbox, self._all_jumps = mailbox, jumps
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._persistent = loader.persistent_workers

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self._worker, self._count = worker, 0
        self._jumps = self._all_jumps[worker] if self._all_jumps else {}
        dataset = cast(Any, get_worker_info()).dataset
        self._dataset = DatasetState(dataset, _LARGEST_STATE)
        found = reachable_generators([dataset, self._collate, self._init])
        # A forked worker must not touch a generator on an accelerator.
        self._generators = {k: v for k, v in found.items() if _device_type(v) == "cpu"}
        self._follow_jump()
        # Only persistent workers carry a cache into the next pass. The first batch shows one.
        self._at_start = (Caches(dataset), self._capture()) if self._persistent else None

    def __call__(self, samples: Any) -> "_Envelope":
        batch = self._collate(samples)
        states, keeps_samples = self._capture(), False
        if self._at_start is not None:
            (caches, before), self._at_start = self._at_start, None
            keeps_samples = states != before and caches.have_grown()
        report = pickle.dumps({"rng": states, "dataset": self._dataset.state_dict()})
        self._count += 1
        self._follow_jump()
        return _Envelope(self.mailbox.name, batch, self._worker, report, keeps_samples)

    def _capture(self) -> StateDict:
        return {name: _as_bytes(each) for name, each in rng.capture(_CPU, self._generators).items()}

    def _follow_jump(self) -> None:
        if jump := self._jumps.pop(self._count, None):
            self._count, report = jump[0], pickle.loads(jump[1])
            if report is not None:
                if report["dataset"] is not None:
                    self._dataset.load_state_dict(report["dataset"])
                states = {name: _as_tensor(each) for name, each in report["rng"].items()}
                rng.restore(states, _CPU, self._generators)


class _Envelope:
    """A batch and a report. Unpickling it hands the report to the mailbox and gives the batch.

    So the loader's iterator yields plain batches, to the engine and to anyone who uses it later.
    """

    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Callable[..., Batch], tuple[object, ...]]:
        return _deliver, self._contents


def _deliver(name: str, batch: Batch, worker: int, report: bytes, keeps_samples: bool) -> Batch:
    if mailbox := _mailboxes.get(name):
        mailbox.receive(worker, report)
        mailbox.keeps_samples |= keeps_samples
    return batch


@contextmanager
def reporting(loader: DataLoader[Batch], jumps: Jumps | None) -> Iterator[Mailbox | None]:
    """Make the workers of a pass that is started inside this block report.

    It gives None if they are persistent workers that were started without reports.
    """
    running: Any = loader._iterator if loader.persistent_workers else None
    if running is None:
        mailbox = Mailbox(loader.num_workers)
        mailbox.start_pass(jumps)
        reporter = _Reporter(loader, mailbox, jumps)
        with replaced(loader, collate_fn=reporter, worker_init_fn=reporter.start):
            yield mailbox
    elif isinstance(running._collate_fn, _Reporter):
        mailbox = running._collate_fn.mailbox

        def first_index() -> object:
            # Only now has torch collected what the workers still owed from the pass before.
            del running._next_index
            mailbox.start_pass(jumps)
            return running._next_index()

        with replaced(running, _next_index=first_index):
            yield mailbox
    else:
        yield None


@contextmanager
def replaced(holder: object, **attributes: object) -> Iterator[None]:
    """Set attributes for a while. A DataLoader's iterator copies them as it is made."""
    live = vars(holder)  # A DataLoader refuses some of them through setattr.
    before = {name: live[name] for name in attributes if name in live}
    live.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            live.pop(name, None)
        live.update(before)


def jumps_between(stops: Sequence[tuple[int, Entry]]) -> Jumps:
    """Each worker's jumps, from the round at which it leaves off to the entry where it goes on."""
    return [
        {turn: (to["counts"][worker], pickle.dumps(to["reports"][worker])) for turn, to in stops}
        for worker in range(len(stops[0][1]["counts"]))
    ]


def _device_type(generator: object) -> str:
    return generator.device.type if isinstance(generator, torch.Generator) else "cpu"


def _as_bytes(state: object) -> object:
    """The state of a torch generator as bytes, which pickle many times faster than a tensor."""
    return ctypes.string_at(state.data_ptr(), state.nbytes) if isinstance(state, Tensor) else state


def _as_tensor(state: object) -> object:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8) if type(state) is bytes else state
