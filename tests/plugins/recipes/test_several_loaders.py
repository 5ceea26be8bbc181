import random
from collections import Counter

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hookfit import UsageError, fit, snapshot
from hookfit_recipes import Cycled, Sampled
from loaders import Augmented
from reference import StopAt, assert_same_weights, make_loader, make_model, make_tensors, sgd


def numbers(start, count):
    return DataLoader(range(start, start + count), batch_size=None, shuffle=True)


def test_cycled_repeats_the_shorter_loader_with_a_new_shuffle():
    torch.manual_seed(0)
    data = Cycled({"long": numbers(0, 20), "short": numbers(100, 8)})
    batches = list(data)
    assert len(batches) == len(data) == 20
    assert sorted(batch["long"] for batch in batches) == list(range(20))
    short = [batch["short"] for batch in batches]
    assert sorted(short[:8]) == sorted(short[8:16]) == list(range(100, 108))
    assert short[:8] != short[8:16]
    assert list(data) != batches
    assert list(Cycled([[1, 2, 3], [4, 5]])) == [[1, 4], [2, 5], [3, 4]]


def test_sampled_has_every_batch_once_and_mixes_them():
    torch.manual_seed(0)
    data = Sampled([numbers(0, 300), numbers(300, 100)])
    batches = list(data)
    assert sorted(batches) == list(range(len(data))) == list(range(400))
    assert 35 < sum(number >= 300 for number in batches[:200]) < 65
    assert list(data) != batches


@pytest.mark.parametrize(
    ("weights", "counts"),
    [([1, 1], {"a": 12, "b": 12}), ({"b": 0.1, "a": 0.9}, {"a": 27, "b": 3})],
)
def test_weights_give_the_shares_and_leave_no_batch_out(weights, counts):
    data = Sampled({"a": numbers(0, 12), "b": numbers(12, 3)}, weights)
    pairs = [pair for batch in data for pair in batch.items()]
    assert len(pairs) == len(data)
    assert Counter(name for name, _ in pairs) == counts
    assert {number for _, number in pairs} == set(range(15))


class Shuffled:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __len__(self):
        return 8

    def __iter__(self):
        self.shuffle(order := list(range(8)))
        return iter(order)


def short(**options):
    return DataLoader(TensorDataset(*make_tensors(8, seed=2)), 4, **options)


SHORT = {
    "torch": lambda: short(shuffle=True),
    "own generator": lambda: short(shuffle=True, generator=torch.Generator().manual_seed(1)),
    "random": lambda: short(sampler=Shuffled(lambda order: random.shuffle(order))),
    "numpy": lambda: short(sampler=Shuffled(lambda order: numpy.random.shuffle(order))),
    "set_epoch": lambda: short(sampler=DistributedSampler(range(8), num_replicas=1, rank=0)),
    "workers": lambda: short(shuffle=True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("several", [Cycled, lambda loaders: Sampled(loaders, [1, 1])])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "workers")) for kind in SHORT]
)
def test_a_resume_is_exact_although_the_model_draws_between_the_passes(several, kind):
    def forward(model, batch):
        scale = random.random() + numpy.random.rand()
        return scale * sum(F.cross_entropy(model(x), y) for x, y in batch.values())

    def train(seed=0, **options):
        data = several({"long": DataLoader(Augmented(), 4, shuffle=True), "short": SHORT[kind]()})
        model = make_model(seed, dropout=0.3)
        random.seed(seed), numpy.random.seed(seed)
        return fit(model, data, forward=forward, optimizer=sgd, epochs=3, **options)

    whole = train()
    for stop in (3, whole.steps_per_epoch, whole.steps_per_epoch + 5):
        resumed = train(seed=7, resume=snapshot(train(plugins=[StopAt(stop)])))
        assert not resumed.inexact
        assert_same_weights(resumed.model, whole.model)


def test_a_list_of_loaders_needs_no_forward_and_gets_set_epoch():
    loader = SHORT["set_epoch"]()
    assert fit(make_model(), Sampled([make_loader(), loader]), epochs=3).step == 21
    assert loader.sampler.epoch == 2


class Once(list):
    def __iter__(self):
        items, self.items = self.items, []
        return iter(items)

    items = (1,)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Cycled(make_loader()), "a list or a dict"),
        (lambda: Cycled({"a": [1], "b": []}), "'b' is empty"),
        (lambda: Cycled([[1], iter([1])]), "1 is empty or has no length"),
        (lambda: list(Cycled([[1, 2], Once([1])])), "cannot be repeated"),
        (lambda: Sampled([[1], [2]], [1]), "one number for each"),
        (lambda: Sampled({"a": [1]}, {"b": 1}), "one number for each"),
        (lambda: Sampled([[1], [2]], [1, 0]), "weights"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()
