"""Training data of every kind that a run must resume in. Each pass has 6 batches of 4."""

import multiprocessing
import random

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from reference import make_batches, make_loader, make_tensors

X, Y = make_tensors(24)


def seeded():
    return torch.Generator().manual_seed(3)


def noise():
    return torch.randn(6) + random.random() + numpy.random.rand()


class Augmented:
    """Draws from torch, Python and NumPy, or from a generator that the engine cannot see."""

    def __init__(self, hidden=None):
        self.noise = noise if hidden is None else lambda: torch.randn(6, generator=hidden)
        self.reads = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.reads += 1
        return X[index] + self.noise(), Y[index]


class PrivatelyAugmented(Augmented):
    def __init__(self):
        self.generators = [
            random.Random(0),
            numpy.random.RandomState(0),
            numpy.random.default_rng(0),
            numpy.random.Generator(numpy.random.Philox(0)),
        ]

    def __getitem__(self, index):
        return X[index] + sum(each.random() for each in self.generators), Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        order = torch.randperm(len(X)).tolist()
        for index in order[worker.id :: worker.num_workers] if worker else order:
            yield X[index] + noise(), Y[index]


class ShuffleBuffer(IterableDataset):
    """Its order depends on every draw so far, and dropout draws in between."""

    def __iter__(self):
        left = list(range(len(X)))
        while left:
            index = left.pop(torch.randint(len(left), ()).item())
            yield X[index], Y[index]


class StatefulStream(IterableDataset):
    """Starts where a loaded state says, and else at the beginning of its next order."""

    def __init__(self):
        self.passes, self.position, self.loaded = 0, 0, False

    def __iter__(self):
        if not self.loaded or not self.position:
            self.passes, self.position = self.passes + 1, 0
        self.loaded = False
        order = torch.randperm(len(X), generator=torch.Generator().manual_seed(self.passes))
        for index in order[self.position :]:
            self.position += 1
            yield X[index], Y[index]

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, saved):
        self.passes, self.position, self.loaded = saved["passes"], saved["position"], True


class Positioned(StatefulStream):
    """A loader of its own whose state is its position."""

    reads = 0

    def __iter__(self):
        samples = super().__iter__()
        for batch in zip(*[samples] * 4, strict=True):
            self.reads += 4
            yield torch.utils.data.default_collate(batch)


class Counting:
    """Counts its passes, and tells no one."""

    def __init__(self, at_end=False):
        self.passes, self.at_end = 0, at_end

    def __iter__(self):
        self.passes += not self.at_end
        yield from make_batches(*[4] * 6, seed=self.passes)
        self.passes += self.at_end


class Uncounted(Counting):
    """Its state has its passes, and no position."""

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, saved):
        self.passes = saved["passes"]


class Noisy:
    """Its state changes with every batch, and still has no position."""

    def __init__(self):
        self.generator = seeded()

    def __iter__(self):
        for x, y in make_batches(*[4] * 6):
            yield x + torch.randn(6, generator=self.generator), y

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, saved):
        self.generator.set_state(saved["generator"])


class WithEpoch(Counting):
    def set_epoch(self, epoch):
        self.passes = epoch


class Long:
    """Many samples, augmented from every kind of generator. It counts loads in all processes."""

    def __init__(self, samples):
        self.samples, self.own = samples, numpy.random.default_rng(0)
        self.loads = multiprocessing.Value("q", 0)

    def __len__(self):
        return self.samples

    def count(self):
        with self.loads.get_lock():
            self.loads.value += 1

    def __getitem__(self, index):
        self.count()
        return X[index % 24] + index / self.samples + noise() + self.own.random(), Y[index % 24]


class LongStream(IterableDataset):
    """A stream with a position. Its workers get shares of unequal length."""

    def __init__(self, samples, augments=True, first=0):
        self.source, self.augments, self.first = Long(samples), augments, first
        self.loads, self.position, self.start = self.source.loads, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        indices = range(self.first, len(self.source))
        if worker:
            cut = len(indices) * 2 // 5
            indices = indices[cut:] if worker.id else indices[:cut]
        self.position, self.start = self.start, 0
        for index in indices[self.position :]:
            self.position += 1
            if self.augments:
                yield self.source[index]
            else:
                self.source.count()
                yield X[index % 24] + index / 100, Y[index % 24]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.start = saved["position"]


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, 4, **options)


def weighted(**options):
    return WeightedRandomSampler(torch.arange(1.0, 25), 24, **options)


def _seeding(makers):
    # As a training script would, whose seed for torch comes with the model.
    def seeding(make):
        def call():
            random.seed(torch.initial_seed())
            numpy.random.seed(torch.initial_seed())
            return make()

        return call

    return {name: seeding(make) for name, make in makers.items()}


EXACT = _seeding(
    {
        "list": lambda: make_batches(*[4] * 6),
        "shuffled": lambda: make_loader(24, shuffle=True),
        "generator": lambda: make_loader(24, shuffle=True, generator=seeded()),
        "weighted": lambda: make_loader(24, sampler=weighted()),
        "weighted, generator": lambda: make_loader(24, sampler=weighted(generator=seeded())),
        "augmented": lambda: DataLoader(Augmented(), 4, shuffle=True),
        "private generator": lambda: DataLoader(PrivatelyAugmented(), 4, shuffle=True),
        "iterable": lambda: DataLoader(Stream(), 4),
        "set_epoch": WithEpoch,
        "own position": Positioned,
        "state without position": Uncounted,
        "changing state without position": Noisy,
        "stateful": lambda: stateful(Augmented(), shuffle=True),
        "stateful, generator": lambda: stateful(Augmented(), shuffle=True, generator=seeded()),
        "stateful, weighted": lambda: stateful(Augmented(), sampler=weighted()),
        "stateful, iterable": lambda: stateful(Stream()),
        "stateful, stateful stream": lambda: stateful(StatefulStream()),
    }
)
_TWO = {"num_workers": 2}
_KEPT = {"num_workers": 2, "persistent_workers": True}
WITH_WORKERS = _seeding(
    {
        "workers": lambda: DataLoader(Augmented(), 4, shuffle=True, **_TWO),
        "workers, generator": lambda: DataLoader(Augmented(), 4, True, generator=seeded(), **_TWO),
        "workers, iterable": lambda: DataLoader(Stream(), 4, **_TWO),
        "persistent workers": lambda: DataLoader(Augmented(), 4, shuffle=True, **_KEPT),
        "persistent, iterable": lambda: DataLoader(Stream(), 4, **_KEPT),
        "stateful, workers": lambda: stateful(Augmented(), shuffle=True, **_TWO),
        "stateful, persistent workers": lambda: stateful(Augmented(), shuffle=True, **_KEPT),
    }
)
