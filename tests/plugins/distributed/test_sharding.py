"""Every sample goes to one process, once."""

import random

import numpy
import pytest
import torch
from plugins.distributed.ranks import Alone, assert_close, on_ranks, quiet_fit, rank
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from hookfit import UsageError, evaluate, hookimpl, predict
from hookfit_distributed import DDP
from reference import hand_loop, make_batches, make_model, make_tensors, sgd


class Numbers(Dataset):
    def __init__(self, count=23):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor(index)


class Stream(IterableDataset):
    """Shuffles as it goes, as a shuffle buffer does."""

    def __iter__(self):
        left = list(range(23))
        while left:
            draw = random.random() + numpy.random.rand() + torch.rand(()).item()
            yield torch.tensor(left.pop(int(draw * 1000) % len(left)))


class Buckets:
    """A batch sampler that draws when it is asked for an iterator."""

    def __init__(self):
        self.generator = numpy.random.default_rng(rank())

    def __len__(self):
        return 5

    def __iter__(self):
        order = torch.randperm(23)[self.generator.permutation(23)]
        return iter([part.tolist() for part in order.split([9, 2, 4, 7, 1])])


class Epochs(list):
    """The batches of each epoch, of all processes, in the order of their turns."""

    @hookimpl
    def on_epoch_start(self):
        self.mine = []

    @hookimpl
    def on_batch_end(self, batch):
        self.mine.append(batch.tolist())

    @hookimpl
    def on_epoch_end(self, state):
        shares = state.world.gather(self.mine)
        turns = range(max(map(len, shares)))
        self.append([share[turn] for turn in turns for share in shares if turn < len(share)])


def flat(batches):
    return [sample for batch in batches for sample in batch]


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    numpy.random.seed(value)


def epochs_of(data, plugin="ddp", epochs=2):
    def forward(model, batch):
        return model(batch.float().reshape(-1, 1)).mean()

    model, seen = nn.Linear(1, 1), Epochs()
    seed(rank())
    quiet_fit(model, data, plugin, seen, forward=forward, epochs=epochs)
    return seen


def ordinary_data():
    def own():
        return torch.Generator().manual_seed(rank())

    yield DataLoader(Numbers(), 4)
    yield DataLoader(Numbers(), 4, shuffle=True)
    yield DataLoader(Numbers(), 4, shuffle=True, drop_last=True, generator=own())
    yield DataLoader(Numbers(), 4, sampler=WeightedRandomSampler(range(1, 24), 17))
    yield DataLoader(Numbers(), batch_sampler=Buckets())
    yield DataLoader(
        torch.arange(23), None, sampler=BatchSampler(RandomSampler(range(23)), 4, False)
    )
    yield DataLoader(Numbers(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    yield DataLoader(Stream(), 4)
    yield list(torch.arange(23).split(4))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@on_ranks()
def test_the_order_is_that_of_one_process_seeded_as_rank_zero(size):
    for number, (data, twin) in enumerate(zip(ordinary_data(), ordinary_data(), strict=True)):
        seen = epochs_of(data, epochs=3)
        if rank() == 0:
            seed(0)
            assert seen == [[batch.tolist() for batch in twin] for _ in range(3)], number


@on_ranks(2)
def test_no_rank_loads_the_samples_of_another():
    from torchdata.stateful_dataloader import StatefulDataLoader

    for loader in (DataLoader, StatefulDataLoader):
        dataset = Numbers()
        (batches,) = epochs_of(loader(dataset, 4, shuffle=True), epochs=1)
        assert sorted(flat(batches)) == list(range(23))
        assert dataset.loaded == flat(batches[rank() :: 2])


class Noise(Numbers):
    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), numpy.random.rand()])


@on_ranks(2)
def test_augmentation_differs_between_ranks():
    for workers in (0, 1):
        generator = torch.Generator().manual_seed(0)
        data = DataLoader(Noise(4), 2, num_workers=workers, generator=generator)
        draws = torch.tensor(epochs_of(data))
        assert draws.unique().numel() == draws.numel() == 24


class OwnGenerators(Numbers):
    """One generator augments, and the other shuffles."""

    def __init__(self):
        self.noise, self.shuffler, self.order = random.Random(0), random.Random(1), list(range(8))

    def set_epoch(self, epoch):
        self.shuffler.shuffle(self.order)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor(self.order[index] + self.noise.random() / 2, dtype=torch.float64)


@on_ranks(2)
def test_a_datasets_own_generator_augments_differently_and_shuffles_alike():
    for workers in (0, 1):
        for epoch in epochs_of(DataLoader(OwnGenerators(), 2, num_workers=workers)):
            samples = torch.tensor(flat(epoch), dtype=torch.float64)
            assert sorted(samples.long().tolist()) == list(range(8))
            assert samples.frac().round(decimals=9).unique().numel() == 8


class OwnStream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(23)[rank() :: 2])


class SizedOwnStream(OwnStream):
    def __len__(self):
        return 12


@on_ranks(2)
def test_data_that_is_already_divided_is_respected():
    def mine(count):
        return range(rank(), count, 2)

    sampler = DistributedSampler(Numbers(), 2, rank())
    for data, count in [
        (DataLoader(Numbers(), 4, sampler=sampler), 23),  # Its padding would repeat a sample.
        (DataLoader(Subset(Numbers(), mine(22)), 4, shuffle=True), 22),
        (DataLoader(Numbers(), 4, sampler=list(mine(22))), 22),
        (DataLoader(OwnStream(), 4), 23),
        (list(torch.tensor(mine(22)).split(4)), 22),
    ]:
        for batches in epochs_of(data):
            assert sorted(flat(batches)) == list(range(count))
    first, second = epochs_of(DataLoader(Numbers(), 4, sampler=sampler))
    assert first != second


@on_ranks(2)
def test_shard_settles_what_cannot_be_seen_in_time():
    data = DataLoader(SizedOwnStream(), 4)
    with pytest.raises(UsageError, match=r"data= gives each process different .* shard=False"):
        epochs_of(data)
    for batches in epochs_of(data, DDP(shard={"train": False})):
        assert sorted(flat(batches)) == list(range(23))
    with pytest.raises(UsageError, match="shard=True, but data= differs"):
        epochs_of(DataLoader(Numbers(10 + rank()), 4), DDP(shard=True))


@on_ranks(3)
def test_a_distributed_sampler_scores_exactly_and_predicts_in_order():
    x, y = make_tensors(11)
    dataset, model = TensorDataset(x, y), make_model()
    data = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 3, rank()))
    expected = evaluate(model, [(x, y)], plugins=[Alone()], progress=False)
    assert evaluate(model, data, plugins=["ddp"], progress=False) == pytest.approx(expected)
    torch.testing.assert_close(predict(model, data, plugins=["ddp"], progress=False), model(x))


@on_ranks(3)
def test_a_generator_with_fewer_batches_than_processes():
    model = make_model()
    quiet_fit(model, (batch for batch in make_batches(5)), "ddp", optimizer=sgd)
    assert_close(model, hand_loop(make_model(), make_batches(5)))
    with pytest.raises(UsageError, match="has no batches"):
        quiet_fit(model, (batch for batch in ()), "ddp")
