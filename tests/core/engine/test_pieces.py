"""The `compute` of `run_gradients` and `run_inference`, without any installed plugin."""

import pytest
import torch
from small_memory import limited_model, partly_ignored

from hookfit import PluginError, SkipStep, evaluate, fit, hookimpl
from reference import assert_same_weights, hand_loop, joined, make_batches, sgd


def in_fours(batch):
    return list(zip(*(each.split(4) for each in batch), strict=True))


def train(model, data, *plugins, **options):
    return fit(model, data, optimizer=sgd, plugins=plugins, progress=False, **options)


class Fours:
    def __init__(self):
        self.seen = []

    @hookimpl
    def run_gradients(self, compute):
        if error := compute(lambda batch: [batch]):
            self.seen.append(str(error).partition(" (")[0])
            assert compute(in_fours) is None

    @hookimpl
    def run_inference(self, compute):
        assert compute(in_fours) is None

    @hookimpl
    def on_out_of_memory(self):
        self.seen.append("out")

    @hookimpl
    def on_batch_end(self, state, batch):
        self.seen.append((state.batch_index, state.piece_index, len(batch[0]), state.accumulating))

    @hookimpl
    def on_gradients(self, state):
        self.seen.append(("gradients", state.batch_index, state.piece_index, state.accumulating))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_what_hooks_see_of_a_step_that_is_tried_again(where):
    data, plugin = partly_ignored(4, 9), Fours()
    state = train(limited_model(4, where), data, plugin, accumulate=2)
    assert plugin.seen == [
        *[(0, 0, 4, True), "out", "No room for 9 rows"],
        *[(1, 0, 4, True), (1, 1, 4, True), (1, 2, 1, False), ("gradients", 1, 0, False)],
    ]
    assert_same_weights(state.model, hand_loop(limited_model(), [joined(data)]), atol=1e-6)


def test_what_hooks_see_of_validation_in_pieces():
    plugin = Fours()
    evaluate(limited_model(4), make_batches(6, 3), plugins=[plugin], progress=False)
    assert plugin.seen == [(0, 0, 4, False), (0, 1, 2, False), (1, 0, 3, False)]


def test_a_skip_from_a_piece_drops_the_whole_step():
    @hookimpl
    def on_batch_end(state):
        if state.step == 1 and state.piece_index == 1:
            raise SkipStep

    data = make_batches(9, 9)
    state = train(limited_model(4), data, Fours(), on_batch_end)
    assert_same_weights(state.model, hand_loop(limited_model(), data[1:]), atol=1e-6)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda compute: None, "returned before its batches were done"),
        (lambda compute: compute(lambda batch: [batch]), "returned before its batches were done"),
        (lambda compute: [compute(in_fours), compute(in_fours)], "again after it had succeeded"),
        (lambda compute: compute(lambda batch: []), "returned no pieces"),
    ],
)
def test_a_misused_compute_makes_no_update(use, message):
    @hookimpl
    def run_gradients(compute):
        use(compute)

    model = limited_model(4)
    with pytest.raises(PluginError, match=message):
        train(model, make_batches(9), run_gradients)
    assert_same_weights(model, limited_model())


def test_without_the_hook_the_error_ends_the_run():
    with pytest.raises(torch.OutOfMemoryError, match="No room for 9 rows"):
        train(limited_model(4), make_batches(9))
