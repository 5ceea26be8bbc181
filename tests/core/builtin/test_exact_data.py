"""Coming back to a place in the data: exactly and in silence, or with a warning."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from hookfit import ResumeWarning, SkipEpoch, finish, fit, hookimpl, init, snapshot, train_epoch
from loaders import (
    EXACT,
    WITH_WORKERS,
    Augmented,
    Counting,
    Positioned,
    ShuffleBuffer,
    Uncounted,
    stateful,
)
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    sgd,
    timeless,
)


def train(make_data, seed=0, **options):
    model = make_model(seed, dropout=0.3)
    return fit(model, make_data(), **{"optimizer": sgd, "epochs": 3, "progress": False, **options})


def saving(make_data, plugins=(), **options):
    """A run, and its snapshot at every save point but the last."""
    saved = []

    @hookimpl
    def on_save_point(state):
        saved.append(snapshot(state))

    return train(make_data, plugins=[*plugins, on_save_point], **options), saved[:-1]


def assert_same_run(state, unbroken):
    assert_same_weights(state.model, unbroken.model)
    assert timeless(state.history) == timeless(unbroken.history)


def assert_resumes(make_data, picks=None, **options):
    unbroken, saved = saving(make_data, **options)
    for index in picks or range(len(saved)):
        assert_same_run(train(make_data, 5, resume=saved[index], **options), unbroken)


@pytest.mark.parametrize("name", EXACT)
def test_noting_the_position_changes_no_draw(name):
    model = make_model(dropout=0.3)
    hand_loop(model, EXACT[name](), sgd, epochs=3)
    assert_same_weights(saving(EXACT[name])[0].model, model)


@pytest.mark.parametrize("name", EXACT)
def test_every_place_in_an_epoch_resumes_exactly(name):
    assert_resumes(EXACT[name], picks=range(6, 14))
    assert_resumes(EXACT[name], picks=[3, 4], accumulate=4)  # The second window is short.


@pytest.mark.parametrize("name", EXACT)
def test_a_resumed_run_resumes_again(name):
    unbroken, saved = saving(EXACT[name])
    for _ in range(3):
        saved = saving(EXACT[name], seed=5, resume=saved[2])[1]
    assert_same_run(train(EXACT[name], 6, resume=saved[0]), unbroken)


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_resume_at_the_end_of_an_epoch(name):
    assert_resumes(WITH_WORKERS[name], picks=[13])


@hookimpl
def on_gradients(state):
    if state.epoch < 3 and state.batch_index == 1:
        raise SkipEpoch


@pytest.mark.parametrize("name", ["persistent workers", "stateful, persistent workers"])
def test_persistent_workers_after_epochs_that_were_cut(name):
    assert_resumes(WITH_WORKERS[name], picks=[4, 8], plugins=[on_gradients])


@pytest.mark.parametrize("name", EXACT)
def test_epochs_that_were_cut(name):
    assert_resumes(EXACT[name], picks=[2, 4, 5], plugins=[on_gradients])


@pytest.mark.parametrize("peek", [False, True])
def test_persistent_workers_that_were_already_running(peek):
    def make_data():
        data = make_loader(24, shuffle=True, num_workers=1, persistent_workers=True)
        if peek:
            next(iter(data))
        return data

    unbroken, data = train(make_data), make_data()
    stopped = train(make_data if peek else lambda: data, plugins=[StopAt(8)])
    assert_same_run(train(lambda: data, 5, resume=stopped), unbroken)


@pytest.mark.parametrize("make_data", [Positioned, lambda: stateful(Augmented(), shuffle=True)])
def test_a_loader_that_knows_its_position_is_not_replayed(make_data):
    data = make_data()
    stopped = train(make_data, plugins=[StopAt(4)])
    train(lambda: data, 5, resume=stopped, steps=5)
    assert getattr(data, "dataset", data).reads == 2 * 4  # One batch on trial, and one to train.


def test_an_ordinary_loader_reads_one_batch_to_resume_after_an_epoch():
    loaded = []

    class Logging(Augmented):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    data = DataLoader(Logging(), 4, shuffle=True)
    stopped = train(lambda: DataLoader(Logging(), 4, shuffle=True), epochs=2)
    loaded.clear()
    train(lambda: data, 5, resume=stopped)
    assert (len(loaded), data.dataset.reads) == (4 + 24, 3 * 24)  # The count itself is restored.


@pytest.mark.parametrize(
    "make_data",
    [
        Counting,
        lambda: Counting(at_end=True),
        lambda: DataLoader(Augmented(hidden=torch.Generator().manual_seed(0)), 4),
    ],
)
def test_a_counter_or_a_hidden_generator_in_the_data_resumes_exactly(make_data):
    unbroken, saved = saving(make_data)
    for each in saved:
        assert_same_run(train(make_data, 5, resume=each), unbroken)


def test_a_shuffle_buffer_that_shares_its_generator_with_dropout():
    def make_data():
        return DataLoader(ShuffleBuffer(), 1)

    unbroken, saved = saving(make_data, epochs=1)
    assert_same_run(train(make_data, 5, resume=saved[8], epochs=1), unbroken)
    for each in saved[10:20]:
        with pytest.warns(ResumeWarning, match="of this epoch differs"):
            train(make_data, 5, resume=each, epochs=1)


def test_the_same_object_goes_on_from_where_it_stands():
    data = Counting()
    resumed = train(lambda: data, 5, resume=train(lambda: data, epochs=2))
    assert_same_run(resumed, train(Counting))


def test_the_same_generator_goes_on_and_a_new_one_is_replayed():
    def stream():
        yield from make_batches(*[4] * 8)

    data, options = stream(), {"epochs": None, "steps": 6}
    stopped = snapshot(train(lambda: data, epochs=None, steps=3))
    for make_data in (lambda: data, stream):
        assert_same_run(train(make_data, 5, resume=stopped, **options), train(stream, **options))


def test_changed_data_is_noticed_after_a_whole_epoch():
    stopped = train(lambda: make_loader(shuffle=True), epochs=1)
    with pytest.warns(ResumeWarning, match="batch 1 of the last epoch differs"):
        train(lambda: make_loader(seed=9, shuffle=True), resume=stopped, plugins=["no:describe"])


def test_a_loader_without_an_order_warns():
    def make_data():
        return make_loader(num_workers=2, in_order=False)

    with pytest.warns(ResumeWarning, match="in_order=False"):
        train(make_data, resume=train(make_data, plugins=[StopAt(2)]), epochs=1)


def test_other_data_for_each_epoch_is_no_cause_for_alarm():
    def run(seed, epochs, resume=None):
        state = init(make_model(seed, dropout=0.3), epochs=epochs, resume=resume, progress=False)
        while state.stop_reason is None:
            generator = torch.Generator().manual_seed(state.epoch)
            data = make_loader(seed=state.epoch, shuffle=True, generator=generator)
            state = train_epoch(state, data)
        return finish(state)

    for stop in (1, 2):
        assert_same_run(run(5, 3, resume=run(0, stop)), run(0, 3))


@pytest.mark.parametrize("make_data", [Uncounted, Positioned])
def test_state_that_a_hook_changes_between_passes_is_loaded(make_data):
    def run(seed, **options):
        data = make_data()

        @hookimpl
        def on_epoch_end():
            data.passes += 10

        return train(lambda: data, seed, plugins=[on_epoch_end], **options)

    assert_same_run(run(5, resume=run(0, epochs=2)), run(0))


EDITS = {
    "torch": lambda batch: batch[0].mul_(2),
    "numpy": lambda batch: batch[0].numpy().__imul__(2),
    "item": lambda batch: batch.__setitem__(0, batch[0] * 2),
}


def editing(how):
    @hookimpl
    def transform_batch(batch):
        EDITS[how](batch)

    return [transform_batch]


@pytest.mark.parametrize("how", EDITS)
def test_batches_edited_in_place_resume_in_silence(how):
    assert_resumes(EXACT["shuffled"], picks=[0, 1, 2, 6, 10], plugins=editing(how))


@pytest.mark.parametrize("how", EDITS)
def test_edits_do_not_hide_changed_data(how):
    x, y = make_tensors(24)
    changed = torch.cat([x[:12], -x[12:]])
    stopped = train(lambda: DataLoader(TensorDataset(x, y), 4), plugins=[*editing(how), StopAt(4)])
    with pytest.warns(ResumeWarning, match="batch 4 of this epoch"):
        train(
            lambda: DataLoader(TensorDataset(changed, y), 4),
            resume=stopped,
            plugins=["no:describe"],
        )


def test_edits_that_last_in_a_list_need_that_list():
    def make_data():
        return make_batches(4, 4, 4)

    data, plugins = make_data(), editing("torch")
    stopped = snapshot(train(lambda: data, plugins=[*plugins, StopAt(2)]))
    with pytest.warns(ResumeWarning, match="batch 1 of this epoch"):
        train(make_data, resume=stopped, plugins=plugins)
    resumed = train(lambda: data, resume=stopped, plugins=plugins)
    assert_same_run(resumed, train(make_data, plugins=plugins))


def test_batches_of_any_type_are_compared():
    import numpy

    class Graph:
        def __init__(self, x):
            self.store = {"x": x, "names": numpy.array([str(x), [1]], dtype=object)}

    def run(seed, **options):
        return train(
            lambda: [Graph(x) for x, _ in make_batches(4, 4, seed=seed)],
            forward=lambda model, batch: model(batch.store["x"]).sum(),
            weight=lambda batch: 4,
            **options,
        )

    stopped = snapshot(run(1, plugins=[StopAt(1)]))
    assert_same_run(run(1, resume=stopped), run(1))
    with pytest.warns(ResumeWarning, match="batch 1 of this epoch"):
        run(2, resume=stopped)
