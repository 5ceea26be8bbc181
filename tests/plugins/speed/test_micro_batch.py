import dataclasses
import gc
import random
import weakref
from collections import UserDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_memory import SmallMemory, limited_model, partly_ignored
from torch import nn

from hookfit import (
    HookfitWarning,
    ResumeWarning,
    UsageError,
    accuracy,
    evaluate,
    fit,
    hookimpl,
    predict,
    snapshot,
)
from hookfit_recipes import Mixup
from hookfit_speed import AMP, MicroBatch, Profile
from hookfit_speed.cutting import Cutter
from reference import StopAt, assert_same_weights, hand_loop, joined, make_batches, sgd, timeless

anywhere = pytest.mark.parametrize("where", ["forward", "backward"])


def train(model, data, *plugins, optimizer=sgd, **options):
    return fit(model, data, optimizer=optimizer, plugins=plugins, progress=False, **options)


def counted(batch):
    return (batch[1] != -100).sum()


@anywhere
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))},
        {"loss": nn.CrossEntropyLoss(reduction="sum"), "atol": 1e-5},
        {"loss": lambda prediction, y: F.cross_entropy(prediction, y), "weight": counted},
    ],
    ids=["plain", "class-weights", "sum", "weight"],
)
def test_the_update_is_that_of_the_whole_batch(where, options, capsys):
    data, plugin, options = partly_ignored(24, 24, 24, 7), MicroBatch(), dict(options)
    atol = options.pop("atol", 1e-6)
    model = train(limited_model(5, where), data, plugin, **options).model
    expected = hand_loop(limited_model(), data, loss=options.get("loss", F.cross_entropy))
    assert_same_weights(model, expected, atol=atol)
    assert (model[1].failed, plugin.size, sum(model[1].fitted)) == ([24, 12, 6], 3, 79)
    assert "Step 1 ran out of memory with 6 samples" in capsys.readouterr().err


class Counts:
    def __init__(self):
        self.rows = []

    @hookimpl
    def transform_batch(self, state, batch):
        state.log("before", batch[0].mean(), len(batch[0]))

    @hookimpl
    def on_batch_end(self, state, batch):
        self.rows += batch[0].tolist()
        state.log("after", batch[0].square().mean(), len(batch[0]))


@anywhere
def test_each_sample_counts_once_when_a_later_batch_of_the_step_fails(where):
    def run(rows, *plugins):
        options = {"accumulate": 3, "val": data[1:3], "metrics": {"acc": accuracy}}
        state = train(limited_model(rows, where), data, counts := Counts(), *plugins, **options)
        return state, counts.rows

    data = partly_ignored(5, 24, 4, 11, 5)
    (split, rows), (whole, all_rows) = run(5, MicroBatch()), run(1000)
    assert rows == all_rows
    assert timeless(split.history) == [pytest.approx(timeless(whole.history)[0], abs=1e-6)]
    expected = hand_loop(limited_model(), [joined(data[:3]), joined(data[3:])])
    assert_same_weights(split.model, expected, atol=1e-6)


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        random.seed(0)

    def forward(self, x):
        return x * random.uniform(0.5, 1) + torch.randn(x.shape, generator=self.generator)


@anywhere
def test_a_failed_try_leaves_nothing_in_generators_or_buffers(where):
    def run(rows, plugin):
        model = limited_model(1000, where, nn.BatchNorm1d(8), nn.Dropout(0.3), Noise())
        model.append(SmallMemory(rows, where))
        with pytest.warns(HookfitWarning, match="BatchNorm1d '2' takes its statistics from each"):
            return train(model, make_batches(24, 24), plugin).model

    assert_same_weights(run(7, MicroBatch()), run(1000, MicroBatch(6)))


def test_a_run_that_fits_is_unchanged():
    def run(*plugins):
        model = limited_model(1000, "forward", nn.BatchNorm1d(8), nn.Dropout(0.3))
        return train(model, partly_ignored(24, 9, 6), *plugins, accumulate=2, val=make_batches(5))

    with_plugin, without = run(MicroBatch()), run()
    assert_same_weights(with_plugin.model, without.model)
    assert timeless(with_plugin.history) == timeless(without.history)


def test_a_given_size_makes_even_pieces_from_the_first_step():
    model = train(limited_model(5), make_batches(11, 5), MicroBatch(5)).model
    assert (model[1].fitted, model[1].failed) == ([4, 4, 3, 5], [])


def test_a_resume_goes_on_with_the_size_that_fits():
    def model():
        return limited_model(5, "backward", nn.Dropout(0.3))

    data = make_batches(24, 10, 10)  # On its own, a batch of 10 would settle at 5.
    unbroken = train(model(), data, MicroBatch())
    saved = snapshot(train(model(), data, MicroBatch(), StopAt(1)))
    resumed = train(model(), data, MicroBatch(), resume=saved)
    assert_same_weights(resumed.model, unbroken.model)
    assert resumed.model[1].failed == [24, 12, 6]  # These are the first run's, from the snapshot.
    with pytest.warns(ResumeWarning, match=r"MicroBatch\.size was None and is now 5"):
        assert train(model(), data, MicroBatch(5), resume=saved).model[1].fitted[-4:] == [5] * 4


@anywhere
def test_the_tensors_of_a_failed_try_are_freed_before_the_next(where):
    class Watch(nn.Module):
        def forward(self, x):
            assert not alive
            alive.add(x)
            held.append(len(x))
            return x.sin()  # This saves x for the backward pass.

    held, alive = [], weakref.WeakSet()
    model = limited_model(5, where)
    model.insert(1, Watch())
    gc.disable()
    try:
        train(model, make_batches(24), MicroBatch(), AMP("bf16"), Profile())
    finally:
        gc.enable()
    assert len(held) == 3 + 8


def test_validation_evaluate_and_predict_are_split_and_leave_training_whole():
    data, val, plugin = make_batches(5, 5), partly_ignored(24, 7), MicroBatch()
    state = train(limited_model(5), data, plugin, val=val, epochs=2)
    plain = hand_loop(limited_model(), data, epochs=2)
    x, y = joined(val)
    loss = pytest.approx(F.cross_entropy(plain(x), y).item(), abs=1e-6)
    assert_same_weights(state.model, plain)
    assert (plugin.size, plugin.inference_size, state.history[-1]["val/loss"]) == (None, 3, loss)
    options = {"plugins": [MicroBatch()], "progress": False}
    assert evaluate(state.model, val, **options)["loss"] == loss
    torch.testing.assert_close(predict(state.model, val, **options), plain(x))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_a_language_model_whose_first_forward_pass_fails(loss):
    class Shifting(nn.Module):
        def __init__(self, rows):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Embedding(7, 4), SmallMemory(rows), nn.Linear(4, 7))

        def forward(self, input_ids, labels=None):
            logits = self.layers(input_ids)
            if labels is None:
                return {"logits": logits}
            return {"logits": logits, "loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}

    tokens = torch.randint(7, (2, 24, 6), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(6) > torch.arange(24)[:, None] % 7, -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    expected = Shifting(1000)
    optimizer = sgd(expected)
    for batch in data:
        optimizer.zero_grad()
        expected(**batch)["loss"].backward()
        optimizer.step()
    assert_same_weights(
        train(Shifting(5), data, MicroBatch(), loss=loss).model, expected, atol=1e-6
    )


def test_a_weight_that_does_not_add_up_is_divided_by_samples():
    data = make_batches(11, 4)
    options = {"weight": lambda batch: 1, "accumulate": 2}
    with pytest.warns(HookfitWarning, match="another weight than its pieces together"):
        split = train(limited_model(), data, MicroBatch(4), **options)
    assert_same_weights(split.model, train(limited_model(), data, **options).model, atol=1e-6)


def test_a_closure_repeats_the_pieces():
    @hookimpl(wrapper=True)
    def run_optimizer(closure):
        closure()
        return (yield)

    def run(*plugins):
        return train(limited_model(5, "backward"), data, MicroBatch(), Mixup(1.0), *plugins).model

    data = make_batches(24, 11)
    assert_same_weights(run(run_optimizer), run())


@anywhere
def test_one_sample_that_does_not_fit(where):
    model = limited_model(0, where)
    with pytest.raises(torch.OutOfMemoryError, match=r"Step 1 .* one sample at a time.*for 1 rows"):
        train(model, make_batches(5), MicroBatch())
    assert model[1].failed == [5, 3, 2, 1]
    assert_same_weights(model, limited_model())


def test_other_errors_are_not_tried_again():
    model = limited_model(1000, "forward", nn.Linear(5, 8))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        train(model, make_batches(5), MicroBatch())
    assert model[1].fitted == [5]


def test_a_batch_that_cannot_be_split_is_named_and_the_advice_works():
    def forward(model, batch):
        return F.cross_entropy(model(batch["x"] * batch["scale"]), batch["y"])

    def cut(batch, part):
        return {**batch, "x": batch["x"][part], "y": batch["y"][part]}

    pairs = make_batches(24)
    data = [{"x": x, "y": y, "scale": torch.ones(6)} for x, y in pairs]
    train(limited_model(), data, MicroBatch(), forward=forward)  # It fits, so it is never cut.
    with pytest.raises(UsageError, match=r"batch\['scale'\] has the shape \(6,\), .* 24 samples"):
        train(limited_model(5), data, MicroBatch(), forward=forward)
    plugin = MicroBatch(count=lambda batch: len(batch["y"]), cut=cut)
    model = train(limited_model(5), data, plugin, forward=forward).model
    assert_same_weights(model, hand_loop(limited_model(), pairs), atol=1e-6)
    plugin = MicroBatch(count=lambda batch: len(batch[1]), cut=lambda batch, part: batch)
    with pytest.raises(UsageError, match="asked for one sample"):
        train(limited_model(5), pairs, plugin)


class Pair(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass
class Fields:
    x: object
    flag: object


ROWS, BOXES = torch.arange(6).view(2, 3), [torch.zeros(1, 4), torch.zeros(3, 4)]


@pytest.mark.parametrize(
    ("batch", "second"),
    [
        ([ROWS, ROWS], [ROWS[1:], ROWS[1:]]),
        (([ROWS, ROWS], np.arange(2)), ([ROWS[1:], ROWS[1:]], np.arange(1, 2))),
        (Pair(ROWS, ["a", "b"]), Pair(ROWS[1:], ["b"])),
        (Fields(ROWS, torch.tensor(1)), Fields(ROWS[1:], torch.tensor(1))),
        (UserDict(x=ROWS, mask=None, task="a"), UserDict(x=ROWS[1:], mask=None, task="a")),
        ((ROWS, BOXES), (ROWS[1:], BOXES[1:])),
        ((BOXES, [{"n": ROWS}, {"n": ROWS + 1}]), (BOXES[1:], [{"n": ROWS + 1}])),
        (["a", "b"], ["b"]),
    ],
)
def test_layouts_of_a_batch(batch, second):
    piece = Cutter()(batch, 2, slice(1, 2))
    assert (type(piece), repr(piece)) == (type(second), repr(second))


def test_a_list_of_samples_stays_one_where_its_shapes_are_ambiguous():
    cutter = Cutter()
    cutter((ROWS, BOXES), 2, slice(1))
    assert [each.shape for each in cutter((ROWS, [ROWS, ROWS]), 2, slice(1))[1]] == [(2, 3)]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((ROWS, object()), r"batch\[1\] is a object"),
        ([ROWS.T, ROWS], r"batch\[0\] has the shape \(3, 2\)"),
        ({"graph": ROWS.to_sparse()}, "is a sparse tensor"),
    ],
)
def test_what_cannot_be_cut(batch, message):
    with pytest.raises(UsageError, match=message):
        Cutter()(batch, 2, slice(1))


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 2.5}, {"count": len}, {"cut": 3}])
def test_bad_options(options):
    with pytest.raises(UsageError, match="MicroBatch"):
        MicroBatch(**options)


def test_a_large_buffer_that_training_writes_to_is_put_back_too():
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2**22 + 1), persistent=False)

        def forward(self, x):
            self.rows[0] += len(x)
            return x

    model = limited_model(5, "backward", Queue())
    train(model, make_batches(4, 4, 11), MicroBatch())
    assert model[2].rows[0] == 19


def test_val_predict_is_split_too():
    def val_predict(model, batch):
        return limit(model(batch[0])), batch[1]

    limit, val = SmallMemory(5), make_batches(24, 7)
    options = {"val": val, "val_predict": val_predict, "val_metrics": {"acc": accuracy}}
    state = train(limited_model(), make_batches(4), MicroBatch(), **options)
    x, y = joined(val)
    expected = (state.model(x).argmax(1) == y).float().mean().item()
    assert state.history[-1]["val/acc"] == pytest.approx(expected)


def test_sequences_are_not_cut_apart_in_silence():
    class Recurrent(nn.Module):
        def __init__(self, transposes):
            super().__init__()
            torch.manual_seed(0)
            self.gru, self.dims = nn.GRU(2, 2), (0, int(transposes))

        def forward(self, x):
            return self.gru(x.transpose(*self.dims))[0].transpose(*self.dims)

    def run(transposes, *plugins):
        options = {"loss": nn.MSELoss(), "weight": lambda batch: batch[1].numel()}
        return train(Recurrent(transposes), data, *plugins, **options).model

    data = [(torch.randn(9, 5, 2), torch.randn(9, 5, 2))]
    with pytest.warns(HookfitWarning, match="which the layer 'gru' reads as time"):
        run(False, MicroBatch(3))
    assert_same_weights(run(True, MicroBatch(5)), run(True), atol=1e-6)
    by_column = MicroBatch(
        3, count=lambda batch: 5, cut=lambda batch, part: [each[:, part] for each in batch]
    )
    assert_same_weights(run(False, by_column), run(False), atol=1e-6)
