"""The reading ahead is the same code on any device, so most of it is tested on the CPU."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from hookfit import fit, hookimpl, snapshot
from hookfit_speed import FastBatches, Prefetch
from hookfit_speed.prefetch import prefetched
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    sgd,
)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(6), y


DATA = {
    "list": lambda: make_batches(4, 4, 2),
    "shuffled": lambda: make_loader(10, shuffle=True),
    "shared generator": lambda: make_loader(12, shuffle=True, generator=torch.default_generator),
    "augmented": lambda: DataLoader(Noisy(*make_tensors(10)), 4, shuffle=True),
    "stateful": lambda: StatefulDataLoader(TensorDataset(*make_tensors(10)), 4),
}


@hookimpl(trylast=True, specname="transform_data")
def prefetch_anywhere(state, data):
    return prefetched(data, state.device)


def run(data, *plugins, seed=0, **options):
    model = make_model(seed, dropout=0.3)
    return fit(model, data, optimizer=sgd, epochs=2, plugins=plugins, progress=False, **options)


def test_on_the_cpu_the_data_is_left_alone():
    data, seen = make_loader(), []

    @hookimpl(trylast=True)
    def transform_data(data):
        seen.append(data)

    run(data, "prefetch", transform_data)
    assert seen == [data]


@pytest.mark.parametrize("fast", [[], [FastBatches()]])
@pytest.mark.parametrize("name", DATA)
def test_draws_keep_their_order_and_any_stop_resumes_exactly(name, fast):
    plugins = [prefetch_anywhere, *fast]
    expected = hand_loop(make_model(dropout=0.3), DATA[name](), epochs=2)
    state = run(DATA[name](), *plugins)
    assert state.total_steps == 6
    assert_same_weights(state.model, expected)
    for step in range(1, 6):
        saved = snapshot(run(DATA[name](), *plugins, StopAt(step)))
        assert_same_weights(run(DATA[name](), *plugins, seed=9, resume=saved).model, expected)


def test_workers_that_augment_are_read_ahead_exactly():
    def loader():
        data = Noisy(*make_tensors(10))
        return DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True)

    expected = hand_loop(make_model(dropout=0.3), loader(), epochs=2)
    saved = snapshot(run(loader(), prefetch_anywhere, StopAt(4)))
    assert_same_weights(run(loader(), prefetch_anywhere, seed=9, resume=saved).model, expected)


def test_one_batch_is_moved_ahead_and_its_error_waits_for_its_turn():
    moved = []

    class Batch(int):
        def to(self, device):
            if self == 2:
                raise OSError("unreadable")
            moved.append(self)

    batches = iter(prefetched([Batch(0), Batch(1), Batch(2)], torch.device("cpu")))
    assert (next(batches), moved) == (0, [0, 1])
    assert next(batches) == 1
    with pytest.raises(OSError, match="unreadable"):
        next(batches)


@pytest.mark.parametrize("name", DATA)
def test_on_a_gpu(device, name):
    expected = run(DATA[name](), device=device).model
    saved = snapshot(run(DATA[name](), Prefetch(), FastBatches(), StopAt(4), device=device))
    state = run(DATA[name](), Prefetch(), seed=9, resume=saved, device=device)
    assert_same_weights(state.model, expected)
