"""Models that take `labels`: what their loss is a mean over, and whether they shift them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, accuracy, evaluate, fit
from reference import assert_same_weights, sgd

WORDS = 11


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def by_sequence(logits, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / (labels != -100).sum(1)).mean()


LOSSES = {
    "plain": plain,
    "smoothed": lambda logits, labels: plain(logits, labels, label_smoothing=0.1),
    "with a penalty": lambda logits, labels: plain(logits, labels) + 0.01,
}


class Reader(nn.Module):
    """Nothing in its name or attributes says whether it shifts its labels."""

    def __init__(self, shift, loss=plain, gives_logits=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.calls = nn.Embedding(WORDS, WORDS), []
        self.cut = lambda logits, labels: (logits[:, : logits.shape[1] - shift], labels[:, shift:])
        self.loss, self.gives_logits = loss, gives_logits

    def forward(self, input_ids, labels=None):
        self.calls.append(labels)
        logits = self.table(input_ids)
        loss = None if labels is None else self.loss(*self.cut(logits, labels))
        return {"loss": loss, "logits": logits} if self.gives_logits else {"loss": loss}


class ReaderForCausalLM(Reader):
    pass


def text(*sizes):
    """The joined batch, and its parts."""
    ids, labels = torch.randint(WORDS, (2, sum(sizes), 9), generator=torch.manual_seed(1))
    labels[torch.arange(9) >= torch.arange(sum(sizes)).unsqueeze(1) % 6 + 3] = -100
    parts = zip(ids.split(sizes), labels.split(sizes), strict=True)
    return {"input_ids": ids, "labels": labels}, [{"input_ids": x, "labels": y} for x, y in parts]


def right_share(model, batch):
    logits, labels = model.cut(model.table(batch["input_ids"]), batch["labels"])
    return (logits.argmax(-1) == labels)[labels != -100].float().mean().item()


def stepped(model, loss):
    loss(model).backward()
    sgd(model).step()
    return model


@pytest.mark.parametrize("kind", [Reader, ReaderForCausalLM])
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("own", LOSSES)
class TestTheShiftIsObserved:
    def test_in_evaluate(self, kind, shift, own):
        model, (whole, parts) = kind(shift, LOSSES[own]), text(2, 20)
        scores = evaluate(model, parts, metrics={"acc": accuracy}, progress=False)
        assert scores["acc"] == pytest.approx(right_share(model, whole))
        assert scores["loss"] == pytest.approx(model(**whole)["loss"].item())

    def test_in_fit(self, kind, shift, own):
        model, (whole, parts) = kind(shift, LOSSES[own]), text(2, 5)
        fit(model, parts, optimizer=sgd, accumulate=2, progress=False)
        expected = stepped(kind(shift, LOSSES[own]), lambda model: model(**whole)["loss"])
        assert_same_weights(model, expected, atol=1e-6)
        assert len(model.calls) == 2

    def test_with_the_callers_loss(self, kind, shift, own):
        model, (whole, parts) = kind(shift, LOSSES[own]), text(2, 5)
        fit(model, parts, loss=F.cross_entropy, optimizer=sgd, accumulate=2, progress=False)
        expected = stepped(kind(shift), lambda model: model(**whole)["loss"])
        assert_same_weights(model, expected, atol=1e-6)


@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_a_first_batch_in_which_no_label_counts_decides_nothing(loss):
    model, (whole, parts) = Reader(shift=1), text(2, 5)
    whole["labels"][:2] = -100
    fit(model, parts, loss=loss, optimizer=sgd, accumulate=2, progress=False)
    expected = stepped(Reader(shift=1), lambda model: model(**whole)["loss"])
    assert_same_weights(model, expected, atol=1e-6)


def test_a_causal_model_whose_loss_is_a_mean_over_sequences():
    model, (whole, parts) = ReaderForCausalLM(1, by_sequence), text(2, 20)
    share = right_share(model, whole)
    options = {"optimizer": sgd, "accumulate": 2, "metrics": {"acc": accuracy}, "progress": False}
    assert fit(model, parts, **options).history[-1]["train/acc"] == pytest.approx(share)
    expected = stepped(ReaderForCausalLM(1, by_sequence), lambda model: model(**whole)["loss"])
    assert_same_weights(model, expected, atol=1e-6)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_model_that_returns_no_logits(shift):
    model, (whole, parts) = Reader(shift, gives_logits=False), text(2, 5)
    state = fit(model, parts, val=parts, optimizer=sgd, accumulate=2, progress=False)
    expected = stepped(Reader(shift), lambda model: model(**whole)["loss"])
    assert_same_weights(model, expected, atol=1e-6)
    assert state.history[-1]["val/loss"] == pytest.approx(expected(**whole)["loss"].item())
    with pytest.raises(UsageError, match="needs a prediction"):
        evaluate(model, parts, metrics={"acc": accuracy}, progress=False)
    with pytest.raises(UsageError, match="needs logits"):
        evaluate(model, parts, loss=F.cross_entropy, progress=False)
