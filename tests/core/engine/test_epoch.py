import json
import pickle

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from hookfit import UsageError, accuracy, finish, fit, hookimpl, init, train_epoch
from reference import (
    Records,
    StopAt,
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_model,
    make_tensors,
    sgd,
)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def train(data, model=None, **options):
    return fit(model or make_model(), data, **{"optimizer": sgd, "progress": False, **options})


def places(records):
    return [(record["kind"], record["epoch"], record["step"]) for record in records]


def test_means_are_per_sample():
    data = make_batches(4, 4, 1)
    x, y = joined(data)
    state = train(
        data,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0),
        val=data,
        metrics={"acc": accuracy},
    )
    for split in ("train", "val"):
        record, scores = state.history[0], state.model(x)
        assert record[f"{split}/loss"] == pytest.approx(F.cross_entropy(scores, y).item())
        assert record[f"{split}/acc"] == pytest.approx((scores.argmax(1) == y).sum().item() / 9)


def test_records_and_their_keys():
    records, data = Records(), make_batches(4, 4, 2)
    state = train(data, val=data, epochs=2, val_every_steps=2, log_every_steps=4, plugins=[records])
    assert places(records) == [
        ("val", 1, 2),
        ("epoch", 1, 3),
        ("step", 2, 4),
        ("val", 2, 4),
        ("epoch", 2, 6),
    ]
    assert list(state.history) == [record for record in records if record["kind"] != "step"]
    always, training = {"kind", "epoch", "step", "samples", "elapsed_s"}, {"lr", "samples_per_s"}
    assert records[0].keys() == always | {"val/loss"}
    assert records[1].keys() == always | training | {"train/loss", "val/loss"}
    assert records[2].keys() == always | training | {"train/loss"}
    assert [record["samples"] for record in records] == [8, 10, 14, 14, 20]


def test_step_records_hold_the_mean_since_the_last_one():
    records, losses = Records(), []

    @hookimpl
    def on_batch_end(batch, output):
        losses.append(output.loss.item() * len(batch[1]))

    train(make_batches(4, 4, 1), epochs=2, log_every_steps=2, plugins=[records, on_batch_end])
    means = [record["train/loss"] for record in records if record["kind"] == "step"]
    assert means == pytest.approx([sum(losses[:2]) / 8, sum(losses[2:4]) / 5, sum(losses[4:]) / 5])


def test_lr_is_the_one_that_the_step_used():
    @hookimpl
    def on_step_end(state):
        state.optimizers[0].param_groups[0]["lr"] /= 2

    records = Records()
    train(make_batches(4, 4), log_every_steps=1, plugins=[on_step_end, records])
    assert [record["lr"] for record in records] == [0.1, 0.05, 0.05]


def test_history_is_read_only_and_easy_to_keep():
    history = train(make_batches(4), epochs=2).history
    with pytest.raises(TypeError, match="transform_record"):
        history[0]["train/loss"] = 0
    assert pd.DataFrame(history)["epoch"].tolist() == [1, 2]
    assert json.loads(json.dumps(history)) == list(pickle.loads(pickle.dumps(history)))


def test_state_log_reports_a_mean_in_each_split():
    @hookimpl
    def on_batch_end(state):
        state.log("index", torch.tensor(state.batch_index))

    record = train(make_batches(4, 4, 4), val=make_batches(1, 9), plugins=[on_batch_end]).history[0]
    assert (record["train/index"], record["val/index"]) == (1.0, 0.5)


@pytest.mark.parametrize(
    ("totals", "reason", "history"),
    [
        ({}, "epochs", [("epoch", 1, 3)]),
        ({"steps": 4}, "steps", [("epoch", 1, 3), ("val", 2, 4)]),
        ({"steps": 6}, "steps", [("epoch", 1, 3), ("epoch", 2, 6)]),
        ({"steps": 2, "epochs": 5}, "steps", [("val", 1, 2)]),
        ({"steps": 9, "epochs": 1}, "epochs", [("epoch", 1, 3)]),
        ({"epochs": 0}, "epochs", []),
        ({"epochs": 2, "plugins": [StopAt(3)]}, "asked to", []),
    ],
)
def test_what_ends_a_run(totals, reason, history):
    state = train(make_batches(4, 4, 4), val=make_batches(4), **totals)
    assert (state.stop_reason, places(state.history)) == (reason, history)
    assert state.step == state.total_steps or reason == "asked to"


def test_a_stream_without_a_length():
    batches = make_batches(4, 4, 4)
    state = train(Stream(batches), epochs=2, accumulate=2)
    assert (state.step, state.steps_per_epoch, state.total_steps) == (4, None, None)
    expected = hand_loop(make_model(), [joined(batches[:2]), batches[2]], epochs=2)
    assert_same_weights(state.model, expected, atol=1e-6)


def test_no_batch_is_fetched_that_is_not_trained_on():
    batches = iter(make_batches(*[4] * 5))
    train(batches, steps=3)
    assert len(list(batches)) == 2


@pytest.mark.parametrize("totals", [{"epochs": 2}, {"steps": 3}])
def test_a_generator_cannot_serve_two_epochs(totals):
    with pytest.raises(UsageError, match="data= can be iterated only once"):
        train((batch for batch in make_batches(4, 4)), **totals)


@pytest.mark.parametrize("name", ["data", "val"])
@pytest.mark.parametrize(
    "empty", [[], Stream([]), DataLoader(TensorDataset(*make_tensors(3)), 4, drop_last=True)]
)
def test_empty_data_is_an_error(name, empty):
    with pytest.raises(UsageError, match=f"{name}= has no batches"):
        train(**{"data": make_batches(4), name: empty})


def test_set_epoch_reaches_whatever_offers_it():
    calls = []

    class Offering:
        def set_epoch(self, epoch):
            calls.append((type(self).__name__, epoch))

    class Data(Offering, TensorDataset):
        pass

    class Order(Offering, list):
        pass

    dataset = Subset(ConcatDataset([Data(*make_tensors(4))]), [0, 1])
    train(DataLoader(dataset, 2, sampler=Order([0, 1])), epochs=2)
    assert calls == [("Order", 0), ("Data", 0), ("Order", 1), ("Data", 1)]


def test_train_epoch_takes_other_data_and_goes_past_the_default_total():
    first, second = make_batches(4, 4), make_batches(2, seed=5)
    state = init(make_model(), first, optimizer=sgd, progress=False)
    for data in (None, second, None):
        state = train_epoch(state, data)
    assert finish(state).epoch == 3
    assert_same_weights(state.model, hand_loop(make_model(), first + second + first))


def test_lazy_modules():
    def lazy():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    data = make_batches(4, 4)
    assert_same_weights(train(data, lazy(), val=data).model, hand_loop(lazy(), data))
    assert train(data, lazy(), optimizer=None).step == 2


def test_on_batch_end_is_told_each_batchs_weight():
    weights, data = [], make_batches(4, 3)
    data[0][1][0] = data[1][1][:2] = -100

    @hookimpl
    def on_batch_end(output):
        weights.append(output.weight)

    train(data, val=data[::-1], plugins=[on_batch_end])
    assert weights == [3, 1, 1, 3]


def test_state_log_can_be_weighted_and_is_never_lost():
    @hookimpl
    def on_batch_end(state, output):
        state.log("again", output.loss, output.weight)

    (record,) = train(make_batches(4, 1), plugins=[on_batch_end]).history
    assert record["train/again"] == record["train/loss"]
    too_late = hookimpl(specname="on_epoch_end")(lambda state: state.log("late", 1))
    with pytest.raises(UsageError, match="from transform_record"):
        train(make_batches(4), plugins=[too_late])
