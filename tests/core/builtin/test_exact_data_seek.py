"""A resume reads a few batches, wherever the run stood, and is still exact."""

import random
import re

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hookfit import Restore, ResumeWarning, finish, fit, hookimpl, init, snapshot, train_epoch
from hookfit.builtin.exact_data import countdown
from hookfit_checkpoint import Checkpoint
from hookfit_speed import FastBatches
from loaders import Augmented, Long, LongStream, Stream, X, Y, seeded, stateful
from reference import StopAt, assert_same_weights, hand_loop, make_batches, make_model, sgd
from stand_in.waits import count_waits

TWO = {"num_workers": 2}
KEPT = {"num_workers": 2, "persistent_workers": True}


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    return make_model(seed, dropout=0.3)


def train(make_data, seed=0, **options):
    model = seed_all(seed)
    return fit(model, make_data(), **{"optimizer": sgd, "progress": False, **options})


def saving(make_data, stops, seed=0, **options):
    """A run, and its last snapshot at each of these steps."""
    saved = {}

    @hookimpl
    def on_save_point(state):
        if state.step in stops:
            saved[state.step] = snapshot(state)

    return train(make_data, seed, plugins=[on_save_point], **options), saved


def assert_seeks(make_data, stops, most=40, **options):
    """Each resume ends as the unbroken run does, and loads at most `most` batches more."""
    unbroken, saved = saving(make_data, stops, **options)
    for step in stops:
        made = []
        resumed = train(
            lambda m=made: m.append(make_data()) or m[0], 5, resume=saved[step], **options
        )
        assert_same_weights(resumed.model, unbroken.model)
        extra = made[0].dataset.loads.value - (resumed.samples - saved[step]["progress"]["samples"])
        assert 0 < extra <= most * (made[0].batch_size or 1), step
    return unbroken


@pytest.mark.parametrize("options", [{}, TWO, KEPT], ids=["no workers", "workers", "persistent"])
def test_a_shuffled_augmented_loader_late_in_its_second_epoch(options):
    def make_data():
        return DataLoader(Long(2 * 121), 2, shuffle=True, **options)

    unbroken = assert_seeks(make_data, [121, 230], most=14, steps=250)
    model, data = seed_all(0), make_data()
    optimizer = sgd(model)
    hand_loop(model, data, lambda _: optimizer, epochs=2)
    hand_loop(model, (batch for _, batch in zip(range(8), data, strict=False)), lambda _: optimizer)
    assert_same_weights(unbroken.model, model)


def own_generator(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.own = numpy.random.default_rng(info.seed)


class WithUnusableState(Long):
    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, saved):
        raise AssertionError


MAP_STYLE = {
    "unusable state": lambda: DataLoader(WithUnusableState(200), 2, shuffle=True),
    "generator": lambda: DataLoader(Long(200), 2, shuffle=True, generator=seeded()),
    "plain iterable as sampler": lambda: DataLoader(Long(200), 2, sampler=range(199, -1, -1)),
    "torchdata": lambda: stateful(Long(400), shuffle=True),
    "torchdata, persistent": lambda: stateful(Long(400), shuffle=True, **KEPT),
    "worker_init_fn": lambda: DataLoader(Long(200), 2, num_workers=3, worker_init_fn=own_generator),
}


@pytest.mark.parametrize("name", MAP_STYLE)
def test_other_map_style_loaders(name):
    assert_seeks(MAP_STYLE[name], [47], accumulate=2, steps=52)


@pytest.mark.parametrize("options", [{}, KEPT], ids=["no workers", "persistent"])
def test_a_resumed_run_seeks_again(options):
    def make_data():
        return DataLoader(Long(2 * 60), 2, shuffle=True, **options)

    unbroken, saved = saving(make_data, [50], steps=70)
    saved = saving(make_data, [51], 5, resume=saved[50], steps=51)[1]
    data = make_data()
    assert_same_weights(train(lambda: data, 6, resume=saved[51], steps=70).model, unbroken.model)
    assert data.dataset.loads.value <= 2 * (19 + 16)


STREAMS = {
    "DataLoader": lambda: DataLoader(LongStream(301), 2),
    "DataLoader, workers": lambda: DataLoader(LongStream(301), 2, **TWO),
    "DataLoader, persistent": lambda: DataLoader(LongStream(301), 2, **KEPT),
    "torchdata": lambda: stateful(LongStream(602)),
    "torchdata, workers": lambda: stateful(LongStream(602), **TWO),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_with_a_position(name):
    # With workers, one has run out by step 140. Step 151 has the short last batch.
    assert_seeks(STREAMS[name], [90, 140, 151], steps=156)


def hugging_face(shuffled=False, **options):
    datasets = pytest.importorskip("datasets")
    source = Long(240)
    rows = datasets.Dataset.from_dict({"index": list(range(240))}).to_iterable_dataset(num_shards=4)
    rows = rows.shuffle(seed=0, buffer_size=16) if shuffled else rows

    def collate(samples):
        return torch.utils.data.default_collate([source[each["index"]] for each in samples])

    rows.loads = source.loads
    source.own = random  # The dataset does not hold `source`, so give it no generator of its own.
    return DataLoader(rows, 2, collate_fn=collate, **options)


@pytest.mark.parametrize("options", [{}, TWO], ids=["no workers", "workers"])
def test_a_hugging_face_stream(options):
    assert_seeks(lambda: hugging_face(**options), [100, 120], steps=130)


def test_a_shuffle_buffer_that_its_state_leaves_out_is_replayed_unless_that_is_declined():
    def make_data():
        return hugging_face(shuffled=True)

    unbroken, saved = saving(make_data, [100], steps=125)
    assert_same_weights(train(make_data, 5, resume=saved[100], steps=125).model, unbroken.model)
    data = make_data()
    with pytest.warns(ResumeWarning, match="replay=False"):
        train(lambda: data, resume=saved[100], steps=101, restore=Restore(replay=False))
    assert data.dataset.loads.value <= 2 * 33


class Aging(Augmented):
    """Its samples depend on how many it has loaded."""

    def __getitem__(self, index):
        self.reads += 1
        return X[index] + self.reads / 10, Y[index]


class AgingWithState(Aging):
    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, saved):
        self.reads = saved["reads"]


def rarely_augmented():
    hidden = random.Random(1)

    class Rare(Augmented):
        def __getitem__(self, index):
            noise = hidden.random()
            return X[index] + noise * (index == 23), Y[index]

    return Rare()


@pytest.mark.parametrize(
    ("make_dataset", "step"),
    [
        (Aging, 9),
        (lambda: Augmented(hidden=seeded()), 9),
        (rarely_augmented, 9),
        (AgingWithState, 21),
    ],
)
def test_state_inside_a_dataset_is_not_lost_by_a_seek(make_dataset, step):
    def make_data():
        return DataLoader(make_dataset(), 2)

    unbroken, saved = saving(make_data, [step], epochs=2)
    assert_same_weights(train(make_data, 5, resume=saved[step], epochs=2).model, unbroken.model)


class Keeping(Augmented):
    """Augments each sample once."""

    def __init__(self):
        self.generator, self.kept = seeded(), {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = X[index] + torch.randn(6, generator=self.generator), Y[index]
        return self.kept[index]


@pytest.mark.parametrize("options", [{}, KEPT], ids=["no workers", "persistent"])
def test_random_samples_that_a_dataset_keeps_are_made_again(options):
    def make_data():
        return DataLoader(Keeping(), 2, **options)

    unbroken, saved = saving(make_data, [11], epochs=2)
    assert_same_weights(train(make_data, 5, resume=saved[11], epochs=2).model, unbroken.model)


class Fading:
    """A wrapper whose count of batches shows only late in the epoch."""

    def __init__(self, loader):
        self.dataset = loader

    def __iter__(self):
        return ((x * (number < 10), y) for number, (x, y) in enumerate(self.dataset))


def test_no_seek_goes_through_a_wrapper_that_does_not_allow_it():
    def make_data():
        return Fading(DataLoader(Augmented(), 2))

    unbroken, saved = saving(make_data, [9])
    assert_same_weights(train(make_data, 5, resume=saved[9]).model, unbroken.model)


def test_a_run_saved_with_fast_batches_seeks_with_or_without_them():
    asked = []

    class Counted(TensorDataset):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    def make_data(kind=TensorDataset):
        return DataLoader(kind(X, Y), 1, shuffle=True)

    unbroken, fast = train(make_data), {"plugins": [FastBatches()]}
    saved = snapshot(train(make_data, steps=20, **fast))
    assert_same_weights(train(make_data, 5, resume=saved, **fast).model, unbroken.model)
    assert_same_weights(train(lambda: make_data(Counted), 5, resume=saved).model, unbroken.model)
    assert len(asked) == 3 + 4


def test_a_checkpoint_holds_the_states_of_workers():
    def make_data():
        return DataLoader(Long(2 * 50), 2, shuffle=True, **KEPT)

    train(make_data, run_dir="run", plugins=[Checkpoint(), StopAt(45)])
    data = make_data()
    resumed = train(lambda: data, 5, run_dir="run", plugins=[Checkpoint()])
    assert_same_weights(resumed.model, train(make_data).model)
    assert data.dataset.loads.value <= 2 * (5 + 6)


def test_a_stream_whose_state_is_of_no_use_is_replayed():
    class Unready(IterableDataset):
        def __iter__(self):
            self.samples = zip(X, Y, strict=True)
            return self.samples

        def state_dict(self):
            return {"samples": self.samples}

        def load_state_dict(self, saved):
            raise AssertionError

    unbroken, saved = saving(lambda: DataLoader(Unready(), 2), [9])
    resumed = train(lambda: DataLoader(Unready(), 2), 5, resume=saved[9])
    assert_same_weights(resumed.model, unbroken.model)


def test_the_state_of_another_stream_gives_a_warning():
    class Other(LongStream):
        def load_state_dict(self, saved):
            self.start = saved["shard"]

    saved = saving(lambda: DataLoader(LongStream(40), 2), [9])[1]
    with pytest.warns(ResumeWarning, match="batch 1 of this epoch differs"):
        train(lambda: DataLoader(Other(40, first=1), 2), resume=saved[9])


def test_the_loader_is_left_as_it_was_and_its_workers_go_on():
    def make_data():
        return DataLoader(Long(24), 2, shuffle=True, **KEPT)

    by_hand, data = make_data(), make_data()
    hand_loop(seed_all(0), by_hand, epochs=2)
    saved, before = snapshot(train(make_data, epochs=2, plugins=[StopAt(20)])), dict(vars(data))
    train(lambda: data, 5, resume=saved, epochs=2)
    assert vars(data) | {"_iterator": None} == before
    later = []
    for loader in (data, by_hand):
        torch.manual_seed(1)
        later.append(list(loader))
    torch.testing.assert_close(*later, rtol=0, atol=0)


def test_a_replay_says_how_long_it_will_take(monkeypatch, capsys):
    monkeypatch.setattr(countdown, "_MEASURED_S", 0)
    monkeypatch.setattr(countdown, "_WORTH_SAYING_S", 0)
    for make_data, lines in [(lambda: DataLoader(Stream(), 2), 1), (MAP_STYLE["generator"], 0)]:
        train(make_data, resume=train(make_data, steps=9), steps=10)
        pattern = r"9 batches are loaded again, which will take about \d.*replay=False"
        assert len(re.findall(pattern, capsys.readouterr().err)) == lines


def test_a_declined_replay_warns_only_where_there_is_no_seek():
    declined = {"restore": Restore(replay=False), "steps": 12}
    unbroken, saved = saving(MAP_STYLE["generator"], [9], steps=12)
    resumed = train(MAP_STYLE["generator"], 5, resume=saved[9], **declined)
    assert_same_weights(resumed.model, unbroken.model)

    stream = LongStream(100)
    stream.state_dict = None
    saved = snapshot(train(lambda: DataLoader(stream, 2), steps=9))
    with pytest.warns(ResumeWarning, match="cannot seek.*starts again"):
        assert train(lambda: DataLoader(stream, 2), resume=saved, **declined).step == 12
    assert stream.loads.value <= 2 * (10 + 4)


def test_batches_on_a_device_are_checked_without_a_wait(device):
    def make_data(shift=0, place=device):
        wide = torch.arange(150_000.0) + shift  # Too large to be copied whole.
        return iter(
            [(x.to(place), y.to(place), wide.to(place)) for x, y in make_batches(*[2] * 12)]
        )

    def forward(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    options = {"device": device, "check_finite": False, "log_every_steps": None, "progress": False}
    options |= {"optimizer": sgd, "forward": forward, "weight": lambda batch: 2}
    state = init(make_model(), make_data(), steps=11, **options)
    with count_waits(device) as waits:
        state = train_epoch(state)
    assert not [each for each in waits if "fingerprint" in each]
    saved = snapshot(finish(state))
    for place in (device, "cpu"):
        fit(make_model(), make_data(0, place), steps=12, resume=saved, **options)
    with pytest.warns(ResumeWarning, match="batch 1 of this epoch differs"):
        fit(make_model(), make_data(1), steps=12, resume=saved, **options)
