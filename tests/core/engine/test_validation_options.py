"""How much is validated, how often, and with what."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.text import WordErrorRate

from hookfit import Monitor, UsageError, accuracy, evaluate, fit, hookimpl, predict, snapshot
from reference import Records, StopAt, make_batches, make_model, sgd, timeless

DATA, VAL = make_batches(4, 4, 4), make_batches(2, 3, 5, seed=2)


def train(**options):
    return fit(make_model(), DATA, **{"optimizer": sgd, "val": VAL, "progress": False, **options})


class Endless:
    def __iter__(self):
        return itertools.cycle(VAL)


@pytest.mark.parametrize("make", [lambda: VAL, Endless, lambda: itertools.cycle(VAL[:2])])
def test_val_batches_limits_each_set(make):
    state = train(val={"a": make(), "b": VAL[:1]}, val_batches=2, epochs=2)
    assert state.history[-1]["val/a/loss"] == evaluate(state.model, VAL[:2])["loss"]
    assert state.history[-1]["val/b/loss"] == evaluate(state.model, VAL[:1])["loss"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": 5}, [6, 12, 15]),
        ({"steps": 9}, [6, 9]),
        ({"steps": 10}, [6, 10]),
        ({"epochs": 4, "val_every_steps": 9}, [6, 9, 12]),
    ],
)
def test_val_every_epochs_and_the_last(options, steps):
    history = train(val_every_epochs=2, **options).history
    assert [each["step"] for each in history if "val/loss" in each] == steps


def test_a_monitor_waits_for_validations_and_counts_the_scheduled_ones():
    def run(epochs, resume=None):
        @hookimpl
        def on_record(state, record):
            for method, seen in (("read", read), ("read_scheduled", scheduled)):
                if getattr(Monitor("val/loss"), method)(state, record) is not None:
                    seen.append(state.epoch)

        return train(epochs=epochs, val_every_epochs=2, plugins=[on_record], resume=resume)

    read, scheduled = [], []
    run(6, snapshot(run(3)))
    assert (read, scheduled) == ([2, 3, 4, 6], [2, 4, 6])


def test_val_metrics_run_only_in_validation():
    state = train(val_metrics={"acc": accuracy})
    expected = evaluate(state.model, VAL, metrics={"acc": accuracy})["acc"]
    assert state.history[0]["val/acc"] == expected and "train/acc" not in state.history[0]


def test_scoring_generated_text():
    def words(classes):
        return [f"class {each}" for each in classes.tolist()]

    def val_predict(model, batch):
        return words(model(batch[0]).argmax(1)), words(batch[1])

    def exact(texts, references):
        return sum(map(str.__eq__, texts, references)) / len(texts)

    metrics = {"exact": exact, "wer": WordErrorRate()}
    state = train(val_predict=val_predict, val_metrics=metrics, metrics={"acc": accuracy})
    record = state.history[0]
    assert record["val/exact"] == pytest.approx(record["val/acc"])
    assert record["val/wer"] == pytest.approx((1 - record["val/acc"]) / 2)
    assert record["val/loss"] == train().history[0]["val/loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": None, "val_batches": 2}, "val_batches= would be ignored"),
        ({"val": None, "val_every_epochs": 2}, "val_every_epochs= would be ignored"),
        ({"val_batches": 0}, "val_batches=0 is not allowed"),
        ({"val_predict": print}, "it feeds val_metrics="),
        ({"val_predict": lambda m, b: b[0], "val_metrics": {"a": accuracy}}, "returned a Tensor"),
        ({"metrics": {"a": accuracy}, "val_metrics": {"a": accuracy}}, "both have 'a'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(UsageError, match=message):
        train(**options)


class Bigram(nn.Embedding):
    def forward(self, ids, labels):
        logits = super().forward(ids)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def text(*lengths):
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(7, (2, length), generator=generator) for length in lengths]
    return [{"ids": each, "labels": each.masked_fill(each == 0, -100)} for each in ids]


def test_records_count_the_tokens_that_were_scored():
    def run(*plugins, resume=None):
        torch.manual_seed(0)
        options = {"log_every_steps": 1, "plugins": plugins, "resume": resume, "progress": False}
        return fit(Bigram(7, 7), data, val=data, epochs=2, **options)

    data = text(5, 9, 4)
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in data]
    unbroken = run(records := Records())
    steps = [each for each in records if each["kind"] == "step"]
    assert [each["tokens"] for each in steps] == list(itertools.accumulate(counts * 2))
    assert steps[1]["tokens_per_s"] / steps[1]["samples_per_s"] == pytest.approx(counts[1] / 2)
    assert timeless(run(resume=snapshot(run(StopAt(4)))).history) == timeless(unbroken.history)
    assert "tokens" not in train().history[0]


def test_predict_pads_outputs_of_unequal_length():
    data, model = text(2, 4), Bigram(7, 7)
    short, long = (model(**batch)["logits"] for batch in data)
    expected = torch.cat([F.pad(short, (0, 0, 0, 2), value=-100), long])
    assert torch.equal(predict(model, data), expected)
    ids, mask = predict(model, data, forward=lambda m, b: (b["ids"], b["ids"] >= 0), pad_value=-1)
    assert torch.equal(ids == -1, ~mask) and mask.sum() == 12
