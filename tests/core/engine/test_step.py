import gc
import math
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.optimization import Adafactor

from hookfit import (
    NonFiniteLossError,
    Output,
    SkipEpoch,
    SkipStep,
    UsageError,
    finish,
    fit,
    hookimpl,
    init,
    train_epoch,
    train_step,
)
from reference import (
    Records,
    adam,
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_model,
    sgd,
)


def train(data, model=None, **options):
    return fit(model or make_model(), data, **{"optimizer": sgd, "progress": False, **options})


def test_micro_batches_with_1_and_7_targets():
    data = make_batches(8, 8)
    data[0][1][1:] = -100
    data[1][1][0] = -100
    expected = hand_loop(make_model(), [joined(data)])
    assert_same_weights(train(data, accumulate=2).model, expected, atol=1e-7)


@pytest.mark.parametrize("weight", [None, torch.tensor([0.1, 1.0, 5.0])])
def test_micro_batches_of_4_4_and_2(weight):
    data, loss = make_batches(4, 4, 2), nn.CrossEntropyLoss(weight)
    expected = hand_loop(make_model(), [joined(data)], loss=loss)
    assert_same_weights(train(data, loss=loss, accumulate=3).model, expected, atol=1e-7)


def test_a_short_last_window_is_a_plain_step():
    data = make_batches(4, 4, 4, 4, 4)
    expected = hand_loop(make_model(), [joined(data[:4]), data[4]])
    assert_same_weights(train(data, accumulate=4).model, expected, atol=1e-7)


def test_totals_count_short_windows():
    state = init(make_model(), make_batches(*[4] * 5), accumulate=2, epochs=3, progress=False)
    assert (state.steps_per_epoch, state.total_steps, state.total_epochs) == (3, 9, 3)
    assert train(make_batches(*[4] * 5), accumulate=2, epochs=3).step == 9


def test_a_fully_masked_micro_batch_adds_nothing():
    data = make_batches(4, 4)
    data[0][1][:] = -100
    state = train(data, accumulate=2)
    assert_same_weights(state.model, hand_loop(make_model(), data[1:]))
    assert state.history[0]["train/loss"] == F.cross_entropy(make_model()(data[1][0]), data[1][1])


def test_a_masked_mean_of_nothing_sends_no_nan_back():
    def masked_mean(prediction, target):
        kept = target >= 0
        return (F.cross_entropy(prediction, target, reduction="none") * kept).sum() / kept.sum()

    data = make_batches(4, 4)
    data[1][1][:] = -100
    state = train(data, loss=masked_mean, weight=lambda batch: (batch[1] >= 0).sum(), accumulate=2)
    assert_same_weights(state.model, hand_loop(make_model(), data[:1]))


def test_a_fully_masked_step_moves_by_momentum_as_in_a_hand_loop():
    data = make_batches(4, 4, 4)
    data[1][1][:] = -100
    assert_same_weights(train(data).model, hand_loop(make_model(), data))


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_that_is_not_finite_stops_before_the_update(bad, accumulate):
    data, calls = make_batches(*[4] * 12), iter(range(1, 13))

    def loss(prediction, target):
        return F.cross_entropy(prediction, target) * (bad if next(calls) == 5 * accumulate else 1)

    model = make_model()
    with pytest.raises(NonFiniteLossError, match=f"{bad} at step 5 "):
        train(data, model, loss=loss, accumulate=accumulate)
    assert_same_weights(model, train(data, steps=4, accumulate=accumulate).model)


def test_check_finite_can_be_turned_off():
    data = make_batches(4, 4)
    data[0][0][0, 0] = float("nan")
    assert train(data, check_finite=False).step == 2


@pytest.mark.parametrize("hook", ["transform_batch", "on_batch_end", "on_gradients"])
def test_a_skipped_step_leaves_no_trace(hook):
    seen = []

    @hookimpl(specname=hook)
    def skip(state):
        if state.step == 2:
            raise SkipStep

    @hookimpl
    def on_step_end(skipped):
        seen.append(skipped)

    data = make_batches(4, 4, 4)
    state, without = train(data, plugins=[skip, on_step_end]), train([data[0], data[2]])
    assert_same_weights(state.model, hand_loop(make_model(), [data[0], data[2]]))
    assert seen == [False, True, False]
    assert state.history[0]["train/loss"] == without.history[0]["train/loss"]


def test_skip_epoch_ends_the_epoch():
    seen = []

    class Cut:
        @hookimpl
        def on_gradients(self, state):
            if state.step == 2:
                raise SkipEpoch

        @hookimpl
        def on_epoch_end(self, state, skipped):
            seen.append((state.step, skipped))

    data = make_batches(4, 4, 4)
    state = train(data, epochs=2, plugins=[Cut()])
    assert seen == [(2, True), (5, False)]
    assert_same_weights(state.model, hand_loop(make_model(), [data[0], *data]))


def test_every_optimizer_of_a_list_is_stepped():
    def both(model):
        return [sgd(model[0]), adam(model[2])]

    data, expected = make_batches(4, 4, 4), make_model()
    optimizers = both(expected)
    for x, y in data:
        expected.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(train(data, optimizer=both).model, expected)


def test_an_optimizers_own_zero_grad_is_called():
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            """Gradients add up."""

    def keeping(model):
        return Keeping(model.parameters(), lr=0.1)

    data = make_batches(4, 4, 4)
    assert_same_weights(
        train(data, optimizer=keeping).model, hand_loop(make_model(), data, keeping)
    )


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def lbfgs_by_hand(model, data):
    optimizer = lbfgs(model)
    for x, y in data:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
    return model


def test_lbfgs_needs_no_plugin():
    data = make_batches(8, 8)
    model = train(data, make_model(dropout=0.2, norm=True), optimizer=lbfgs).model
    assert_same_weights(model, lbfgs_by_hand(make_model(dropout=0.2, norm=True), data))


def test_lbfgs_under_accumulation():
    data = make_batches(5, 3, 2, 6, dtype=torch.float64)
    model = train(data, make_model(dtype=torch.float64), optimizer=lbfgs, accumulate=2).model
    whole = [joined(data[:2]), joined(data[2:])]
    assert_same_weights(model, lbfgs_by_hand(make_model(dtype=torch.float64), whole), atol=1e-8)


def test_the_closure_reuses_transformed_batches_and_counts_them_once():
    calls = []

    class Twice:
        @hookimpl
        def transform_batch(self, batch):
            calls.append("transform")
            return batch[0] * 2, batch[1]

        @hookimpl
        def on_batch_end(self):
            calls.append("end")

        @hookimpl
        def run_optimizer(self, state, closure):
            with torch.no_grad():
                calls.append(closure().item())
            state.optimizers[0].step()

    ((x, y),) = data = make_batches(4)
    state = train(data, plugins=[Twice()])
    assert calls == ["transform", "end", F.cross_entropy(make_model()(x * 2), y).item()]
    assert_same_weights(state.model, hand_loop(make_model(), [(x * 2, y)]))


def test_a_summed_loss_in_named_parts():
    def forward(model, batch):
        prediction = model(batch[0])
        fit_part = F.cross_entropy(prediction, batch[1], reduction="sum")
        size_part = prediction.square().sum()
        logs = {"fit": fit_part, "size": size_part}
        return Output(fit_part + size_part, logs=logs, reduction="sum")

    data = make_batches(4, 4, 1)
    state = train(data, forward=forward, accumulate=3)
    whole = forward(make_model(), joined(data))
    expected = hand_loop(
        make_model(),
        [joined(data)],
        loss=lambda p, y: F.cross_entropy(p, y, reduction="sum") + p.square().sum(),
    )
    assert_same_weights(state.model, expected, atol=1e-6)
    for key, value in {"loss": whole.loss, **whole.logs}.items():
        assert state.history[0][f"train/{key}"] == pytest.approx(value.item() / 9)


def test_an_unreduced_loss_is_averaged():
    data = make_batches(4, 2)
    data[0][1][0] = -100
    state = train(data, loss=nn.CrossEntropyLoss(reduction="none"), accumulate=2)
    expected = hand_loop(
        make_model(),
        [joined(data)],
        loss=lambda p, y: F.cross_entropy(p, y, reduction="none").mean(),
    )
    assert_same_weights(state.model, expected, atol=1e-7)


def test_train_step_joins_its_batches_and_leaves_the_old_state_alone():
    data, records = make_batches(4, 2, 3), Records()
    first = init(make_model(), optimizer=sgd, log_every_steps=1, plugins=[records])
    second = train_step(first, *data[:2])
    state = finish(train_step(second, data[2]))
    assert [(each.step, each.samples) for each in (first, second, state)] == [
        (0, 0),
        (1, 6),
        (2, 9),
    ]
    assert [record["step"] for record in records] == [1, 2]
    assert_same_weights(
        state.model, hand_loop(make_model(), [joined(data[:2]), data[2]]), atol=1e-7
    )
    with pytest.raises(AttributeError):
        state.step = 5


def test_a_failed_train_step_can_be_tried_again():
    good, bad = make_batches(4, 4)
    state = init(make_model(), optimizer=sgd)
    with pytest.raises(RuntimeError):
        train_step(state, good, (bad[0][:, :2], bad[1]))
    assert_same_weights(train_step(state, good).model, hand_loop(make_model(), [good]))


def test_calls_out_of_turn_are_refused():
    (batch,) = make_batches(4)
    first = init(make_model(), steps=2)
    with pytest.raises(UsageError, match="no batch"):
        train_step(first)
    with pytest.raises(UsageError, match="has no data"):
        train_epoch(first)
    second = train_step(first, batch)
    with pytest.raises(UsageError, match="Keep what each call returns"):
        train_step(first, batch)
    third = train_step(second, batch)
    with pytest.raises(UsageError, match="has stopped: steps"):
        train_step(third, batch)
    with pytest.raises(UsageError, match="finished run"):
        train_step(finish(third), batch)


def test_a_steps_graph_is_freed_before_the_next():
    alive, kept = [], []

    def forward(model, batch):
        assert not any(reference() is not None for reference in alive)
        hidden = model(batch[0])
        # The node lives as long as the graph does, and so does what it holds.
        hidden.grad_fn.metadata["marker"] = marker = torch.zeros(1)
        alive.append(weakref.ref(marker))
        return Output(F.cross_entropy(hidden, batch[1]), hidden, batch[1], {"mean": hidden.mean()})

    @hookimpl
    def on_batch_end(output):
        kept.append(output)

    gc.disable()
    try:
        train(make_batches(*[4] * 6), forward=forward, accumulate=2, plugins=[on_batch_end])
    finally:
        gc.enable()
    assert len(alive) == len(kept) == 6


@pytest.mark.slow
def test_memory_is_flat_over_100_000_steps():
    blocks = {}

    class Still(torch.optim.Optimizer):
        def __init__(self, model):
            self.param_groups, self.state = [{"params": list(model.parameters())}], {}

        def step(self):
            """Nothing of the optimizer's own is being measured."""

    @hookimpl
    def on_record(record):
        if record["step"] in (1_000, 100_000):
            gc.collect()
            blocks[record["step"]] = sys.getallocatedblocks()

    def forever():
        while True:
            yield torch.ones(1)

    model = nn.ParameterList([torch.ones(())])
    options = {"optimizer": lambda model: Still(model), "plugins": [on_record]}
    train(forever(), model, forward=lambda model, x: model[0], steps=100_000, **options)
    assert blocks[100_000] - blocks[1_000] < 500


def test_a_finished_run_frees_its_model_without_the_collector():
    gc.disable()
    try:
        model = weakref.ref(train(make_batches(4), val=make_batches(4)).model)
        assert model() is None
    finally:
        gc.enable()


def test_accumulate_is_not_ignored_in_a_loop_of_your_own():
    with pytest.raises(UsageError, match="Pass them together"):
        train_step(init(make_model(), accumulate=2), *make_batches(4))


def test_optimizers_without_a_rate_or_outside_the_model():
    scale = nn.Parameter(torch.ones(()))
    state = train(
        make_batches(4),
        loss=lambda prediction, target: F.cross_entropy(prediction * scale, target),
        optimizer=lambda model: [Adafactor(model.parameters()), torch.optim.SGD([scale], 0.1)],
    )
    assert scale != 1 and math.isnan(state.history[0]["lr"])


@pytest.mark.parametrize("metrics", [None, {"any": lambda prediction, target: 0}])
def test_logits_live_through_the_backward_pass_only_if_something_needs_them(metrics):
    def watch(module, inputs, logits):
        reference = weakref.ref(logits.untyped_storage())
        inputs[0].register_hook(lambda gradient: alive.append(reference() is not None))

    alive, model = [], make_model()
    model[2].register_forward_hook(watch)
    fit(model, make_batches(4, 4), metrics=metrics, progress=False)
    assert alive == [metrics is not None] * 2
