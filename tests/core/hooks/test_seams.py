"""Small guarantees, each written as a plugin on the hooks that the built-in plugins use."""

import pytest
import torch
import torch.nn.functional as F
from small_memory import limited_model

from hookfit import Feed, PluginError, builtin_plugins, fit, hookimpl
from hookfit_speed import MicroBatch
from reference import StopAt, assert_same_weights, hand_loop, make_batches, make_model, sgd

ALL_OFF = [f"no:{builtin.name}" for builtin in builtin_plugins()]


def train(model, data, *plugins, **options):
    return fit(model, data, plugins=plugins, optimizer=sgd, progress=False, **options)


class Seeking(Feed):
    """For a list of batches, a resume need not read those that are done."""

    def catch_up(self, state, saved, *, in_epoch, may_replay):
        if in_epoch:
            self.open()
            self.taken = saved["taken"]
            self.batches = (self.data[index] for index in range(self.taken, len(self.data)))


def test_a_feed_of_ones_own_finds_the_place():
    @hookimpl
    def transform_feed(state, feed):
        return Seeking(feed.given, feed.data, state.devices, feed.is_borrowed)

    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read, data = [], make_batches(4, 4, 4, 4, 4)
    first = train(make_model(), data, transform_feed, "no:exact-data", StopAt(3))
    resumed = train(make_model(5), Watched(data), transform_feed, "no:exact-data", resume=first)
    assert read == [3, 4]
    with pytest.raises(PluginError, match=r"'transform_feed' has replaced .* add 'no:exact-data'"):
        train(make_model(), data, transform_feed)
    assert_same_weights(resumed.model, hand_loop(make_model(), data))


def test_each_loss_of_a_split_step_is_shown_with_its_share_before_it_is_scaled():
    seen = []

    @hookimpl
    def on_split_loss(state, output, share):
        assert output.loss.requires_grad
        seen.append((state.step, share.place, share.samples, share.ends_epoch, output.loss.item()))

    data = make_batches(4, 2, 3, 5, 1)
    train(make_model(), data, on_split_loss, accumulate=2)
    assert [row[:4] for row in seen] == [
        (1, 0, 4, False),
        (1, 1, 2, False),
        (2, 0, 3, False),
        (2, 1, 5, False),
    ]
    x, y = data[1]
    assert seen[1][4] == F.cross_entropy(make_model()(x), y).item()


class KeepCounter:
    """Keeps validation, records and failed tries from moving a counter of the model's calls."""

    def __init__(self, model):
        self.count = 0
        model.register_forward_pre_hook(self.add_one)

    def add_one(self, *_):
        self.count += 1

    def kept(self):
        before = self.count
        try:
            return (yield)
        finally:
            self.count = before

    @hookimpl(wrapper=True)
    def run_pause(self):
        return (yield from self.kept())

    @hookimpl(wrapper=True)
    def on_record(self):
        return (yield from self.kept())

    @hookimpl(wrapper=True)
    def run_gradients(self):
        self.before_step = self.count
        return (yield)

    @hookimpl
    def on_failed_try(self):
        self.count = self.before_step


@pytest.mark.parametrize("off", [[], ALL_OFF], ids=["beside the built-in ones", "alone"])
def test_a_plugin_can_undo_what_happens_outside_training(off):
    @hookimpl
    def on_record(state):
        with torch.no_grad():
            state.model(torch.zeros(1, 6))

    model = limited_model(5)
    counter = KeepCounter(model)
    data, val = make_batches(8, 8), make_batches(4, 4, 4)
    train(model, data, counter, on_record, MicroBatch(), *off, val=val, log_every_steps=1)
    assert model[1].failed == [8]
    assert counter.count == 4  # Two steps of two pieces.
