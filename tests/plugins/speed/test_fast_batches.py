import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from hookfit import UsageError, evaluate, fit, hookimpl, predict, snapshot
from hookfit_speed import FastBatches
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_loader,
    make_model,
    make_tensors,
    sgd,
    timeless,
)


def transformed(data, **options):
    """What the plugin makes of `data` in a run."""

    class Seen(Exception):
        pass

    @hookimpl(trylast=True)
    def transform_data(data):
        raise Seen(data)

    with pytest.raises(Seen) as caught:
        evaluate(torch.nn.Identity(), data, plugins=[FastBatches(**options), transform_data])
    return caught.value.args[0]


def trace(loader):
    """Two passes: every batch, and the generators' states at every point that a loop can see."""

    def generators():
        held = [loader.generator, getattr(loader.sampler, "generator", None)]
        return [each.get_state() for each in [torch.default_generator, *held] if each is not None]

    torch.manual_seed(0)
    seen = []
    for _ in range(2):
        batches = iter(loader)
        seen.append(generators())
        for batch in batches:
            assert type(batch) is list
            seen += [batch, generators()]
            torch.rand(1)  # As dropout does.
        seen.append(generators())
    return seen


def assert_equivalent(build):
    loader = build()
    fast = transformed(loader)
    assert fast is not loader
    assert len(fast) == len(loader)
    torch.testing.assert_close(trace(fast), trace(build()), rtol=0, atol=0, check_stride=True)


def seeded():
    return torch.Generator().manual_seed(5)


ORDERS = {
    "in turn": lambda data: {},
    "shuffled": lambda data: {"shuffle": True},
    "own generator": lambda data: {"shuffle": True, "generator": seeded()},
    "global generator": lambda data: {"shuffle": True, "generator": torch.default_generator},
    "only a base seed": lambda data: {"sampler": RandomSampler(data), "generator": seeded()},
    "with replacement": lambda data: {"sampler": RandomSampler(data, True, 40)},
    "more than once": lambda data: {"sampler": RandomSampler(data, False, 2 * len(data) + 1)},
    "weighted": lambda data: {"sampler": WeightedRandomSampler([1.0] * len(data), 9)},
    "some": lambda data: {"sampler": SubsetRandomSampler(np.arange(0, len(data), 2))},
    "tensor indices": lambda data: {"sampler": SubsetRandomSampler(torch.arange(len(data)))},
    "from the end": lambda data: {"sampler": [-1, 0, -len(data)] * 3},
    "a shard": lambda data: {"sampler": DistributedSampler(data, 2, 1)},
}
SUBSETS = [
    lambda data: data,
    lambda data: Subset(data, range(0, len(data), 2)),
    lambda data: Subset(Subset(data, [-1, 0, 0, len(data) // 2]), np.array([3, 0, 1])),
    lambda data: Subset(data, torch.arange(len(data)).flip(0)),
]


@pytest.mark.parametrize("order", ORDERS)
@given(st.integers(1, 13), st.integers(1, 6), st.booleans(), st.sampled_from(SUBSETS))
def test_batches_and_draws_are_the_loaders_own(order, samples, size, drop_last, subset):
    def build():
        data = subset(TensorDataset(*make_tensors(samples)))
        return DataLoader(data, size, drop_last=drop_last, **ORDERS[order](data))

    assert_equivalent(build)


@pytest.mark.parametrize(
    "column",
    [
        torch.arange(7 * 24.0).view(7, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.arange(7 * 9, dtype=torch.uint8).view(7, 1, 3, 3),
        torch.arange(21.0).view(3, 7).T,
        torch.arange(7).bool(),
        torch.arange(7.0).to(torch.bfloat16)[:, None].expand(7, 3),
        torch.arange(7.0) * 1j,
    ],
)
def test_any_dtype_and_layout_of_tensor(column):
    assert_equivalent(lambda: DataLoader(TensorDataset(column), 3, shuffle=True))


def test_a_batch_sampler_that_draws_as_it_starts_and_as_it_goes():
    class Ragged:
        def __len__(self):
            return 3

        def __iter__(self):
            return (torch.randint(20, (size,)).numpy() for size in torch.randint(1, 5, (3,)))

    assert_equivalent(lambda: DataLoader(TensorDataset(*make_tensors()), batch_sampler=Ragged()))


def test_a_loader_with_workers():
    assert_equivalent(lambda: make_loader(10, shuffle=True, num_workers=1))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * each for each in super().__getitem__(index))


class OwnLoader(DataLoader):
    pass


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(Doubled(*make_tensors()), 4),
        DataLoader(Subset(Doubled(*make_tensors()), [0, 1]), 4),
        DataLoader(Subset(TensorDataset(*make_tensors()), [0, 20]), 4),
        DataLoader(TensorDataset(torch.eye(4).to_sparse()), 2),
        DataLoader(TensorDataset(torch.eye(4).requires_grad_()), 2),
        DataLoader(list(zip(*make_tensors(), strict=True)), 4),
        OwnLoader(TensorDataset(*make_tensors()), 4),
        make_loader(collate_fn=list),
        make_loader(batch_size=None),
        make_loader(num_workers=1, persistent_workers=True),
        make_loader(num_workers=1, worker_init_fn=print),
        make_loader(num_workers=1, shuffle=True, generator=seeded()),
        [make_tensors()],
    ],
)
def test_what_cannot_be_proved_equivalent_passes_through(data):
    assert transformed(data) is data


def test_resident_given_as_text_is_refused():
    with pytest.raises(UsageError, match=r"resident='false'. is text"):
        FastBatches(resident="false")


def test_an_index_out_of_range_fails_as_in_the_loader():
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        list(transformed(make_loader(sampler=[0, 20])))


@pytest.mark.parametrize("resident", [False, True])
def test_edits_between_passes_are_seen_and_edits_of_a_batch_are_not(resident):
    x = torch.arange(4.0)
    subset = Subset(TensorDataset(x), [0, 1])
    fast = transformed(DataLoader(subset, 4), resident=resident)
    next(iter(fast))[0].zero_()
    x += 10
    subset.indices = [1, 2, 3]
    assert [batch[0].tolist() for batch in fast] == [[11, 12, 13]]
    subset.dataset = Doubled(x)
    assert [batch[0].tolist() for batch in fast] == [[22, 24, 26]]


@pytest.mark.parametrize("generator", [lambda: None, seeded])
def test_weights_are_those_of_the_hand_loop(generator):
    def loader():
        return make_loader(22, shuffle=True, generator=generator())

    expected = hand_loop(make_model(dropout=0.3), loader(), epochs=3)
    model = make_model(dropout=0.3)
    options = {"val": make_loader(6), "val_every_steps": 2, "epochs": 3, "progress": False}
    fit(model, loader(), optimizer=sgd, plugins=["fast-batches"], **options)
    assert_same_weights(model, expected)


@pytest.mark.slow
def test_arrays_and_a_held_out_fraction_never_go_sample_by_sample():
    x, y = (column.numpy() for column in make_tensors(30))

    def run(plugins):
        with torch.profiler.profile() as profile:
            model = make_model(dropout=0.3)
            state = fit(model, (x, y), val=0.2, batch_size=4, epochs=2, plugins=plugins)
            predictions = predict(model, x, batch_size=4, plugins=plugins)
        used_loader = any("DataLoader" in event.name for event in profile.events())
        return timeless(state.history), predictions.tolist(), used_loader

    slow, fast = run([]), run([FastBatches()])
    assert fast[:2] == slow[:2]
    assert slow[2] and not fast[2]


@pytest.mark.parametrize("generator", [lambda: None, seeded])
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_stop_at_any_step_resumes_exactly_with_or_without_it(generator, before, after):
    def run(fast, *plugins, seed=0, **options):
        data = make_loader(10, shuffle=True, generator=generator())
        plugins = [*plugins, *[FastBatches()] * fast]
        model = make_model(seed, dropout=0.3)
        return fit(model, data, optimizer=sgd, epochs=2, plugins=plugins, progress=False, **options)

    expected = run(False).model
    for step in range(1, 6):
        saved = snapshot(run(before, StopAt(step)))
        assert_same_weights(run(after, seed=9, resume=saved).model, expected)


@pytest.mark.parametrize("first", [False, True])
def test_it_follows_a_plugin_that_rebuilds_the_loader_in_either_order(first):
    @hookimpl
    def transform_data(data):
        assert type(data) is DataLoader
        shard = BatchSampler(DistributedSampler(data.dataset, 2, 0), 4, False)
        return DataLoader(data.dataset, batch_sampler=shard)

    def run(*plugins):
        return fit(make_model(), make_loader(), optimizer=sgd, epochs=3, plugins=plugins).model

    pair = [FastBatches(), transform_data]
    assert_same_weights(run(*(pair if first else pair[::-1])), run(transform_data))


@pytest.mark.parametrize("resident", [False, True])
def test_on_a_gpu(device, resident):
    def run(*plugins):
        data = make_loader(22, shuffle=True, pin_memory=True)
        return fit(make_model(), data, optimizer=sgd, epochs=2, device=device, plugins=plugins)

    assert_same_weights(run(FastBatches(resident)).model, run().model)
