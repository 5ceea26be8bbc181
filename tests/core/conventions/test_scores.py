"""Metrics give the value of the whole set, at any batch size, whatever the scores look like."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn

from hookfit import HookfitWarning, Output, UsageError, accuracy, evaluate, fit

any_size = pytest.mark.parametrize("size", [1, 3, 40])


def scores_and_tags(*shape):
    """Logits, of which those of the first samples lie between 0 and 1, and binary targets."""
    logits = torch.randn(40, *shape, generator=torch.manual_seed(0))
    logits[:7] = logits[:7].sigmoid() / 2
    return logits, (logits + torch.randn(40, *shape) > 0).float()


def score(data, size, metrics, loss=F.mse_loss, predict=lambda scores: scores):
    def forward(model, batch):
        return Output(loss(batch[0], batch[1].float()), predict(batch[0]), batch[1])

    options = {"batch_size": size, "forward": forward, "metrics": metrics, "progress": False}
    return evaluate(nn.Identity(), data, **options)


def no_loss(scores, target):
    return scores.sum()


class OwnRecall(tm.classification.BinaryRecall):
    pass


METRICS = {
    "binary": (lambda: tm.Accuracy("binary"), ()),
    "ranking": (lambda: tm.AUROC("binary"), ()),
    "several labels": (lambda: tm.F1Score("multilabel", num_labels=3), (3,)),
    "collection": (lambda: tm.MetricCollection({"of": tm.Recall("binary")}), ()),
    "subclass": (OwnRecall, ()),
    "arithmetic": (lambda: (tm.Recall("binary") + tm.Precision("binary")) / 2, ()),
}


@any_size
@pytest.mark.parametrize("squash", [torch.clone, torch.sigmoid], ids=["logits", "probabilities"])
@pytest.mark.parametrize("name", METRICS)
def test_torchmetrics_gives_the_whole_sets_value(name, squash, size):
    make, shape = METRICS[name]
    logits, tags = scores_and_tags(*shape)
    data = squash(logits), tags.long()
    (whole := make()).update(*data)
    expected = whole.compute()
    *_, value = score(data, size, {"metric": make()}).values()
    assert value == pytest.approx(float(expected["of"] if name == "collection" else expected))


@any_size
def test_torchmetrics_of_several_classes_beside_a_metric_of_another_kind(size):
    logits, classes = scores_and_tags(3)[0], torch.arange(40) % 3
    metrics = {"auc": tm.AUROC("multiclass", num_classes=3)}
    expected = tm.functional.auroc(logits, classes, "multiclass", num_classes=3).item()
    assert score((logits, classes), size, metrics, no_loss)["auc"] == pytest.approx(expected)

    logits, tags = scores_and_tags()
    scores = score(
        (logits, tags), size, {"acc": tm.Accuracy("binary"), "mse": tm.MeanSquaredError()}
    )
    assert scores["acc"] == pytest.approx(((logits > 0) == tags).float().mean().item())
    assert scores["mse"] == pytest.approx(F.mse_loss(logits, tags).item())


@any_size
def test_a_value_for_each_class(size):
    logits, classes = scores_and_tags(3)[0], torch.arange(40) % 3
    metrics = {
        "recall": tm.Recall("multiclass", num_classes=3, average=None),
        "table": tm.ConfusionMatrix("multiclass", num_classes=3),
    }
    scores, answers = score((logits, classes), size, metrics, no_loss), logits.argmax(1)
    for each in range(3):
        given = answers[classes == each]
        assert scores[f"recall/{each}"] == pytest.approx((given == each).float().mean().item())
        assert scores["table"][each, 0] == (given == 0).sum()


@any_size
@pytest.mark.parametrize("shape", [(), (3,)], ids=["one label", "several labels"])
@pytest.mark.parametrize(
    ("loss", "predict"),
    [
        (F.binary_cross_entropy_with_logits, torch.clone),
        (F.binary_cross_entropy_with_logits, torch.sigmoid),
        (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y), torch.sigmoid),
        (F.mse_loss, torch.clone),
        (F.mse_loss, lambda x: (x > 0).float()),
    ],
    ids=["logits", "probabilities", "a loss of probabilities", "another loss", "answers"],
)
def test_accuracy_from_ones_own_forward(loss, predict, shape, size):
    logits, tags = scores_and_tags(*shape)
    tags[0] = 1
    expected = ((logits > 0) == tags).float().mean().item()
    value = score((logits, tags), size, {"acc": accuracy}, loss, predict)["acc"]
    assert value == pytest.approx(expected)


def test_accuracy_says_when_it_cannot_tell_and_its_advice_works():
    data = logits, tags = scores_and_tags()
    with pytest.warns(HookfitWarning, match="took the scores for logits") as said:
        score(data, 3, {"acc": accuracy}, predict=torch.sigmoid)
    assert len(said) == 1
    value = score(data, 3, {"acc": partial(accuracy, threshold=0.5)}, predict=torch.sigmoid)["acc"]
    assert value == pytest.approx(((logits > 0) == tags).float().mean().item())


def test_several_labels_that_first_look_like_one_class():
    logits, tags = scores_and_tags(3)
    tags[:3] = torch.eye(3)
    with pytest.warns(HookfitWarning, match="class probabilities"):
        score((logits, tags), 3, {"acc": accuracy})


def test_in_training_the_graph_shows_that_scores_are_probabilities():
    x, y = scores_and_tags(1)
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    expected = ((model(x) > 0.5) == y).float().mean().item()
    options = {"loss": F.mse_loss, "metrics": {"acc": accuracy}, "progress": False}
    assert fit(model, [(x, y)], **options).history[-1]["train/acc"] == pytest.approx(expected)


@any_size
def test_a_mean_over_sequences_on_batches_that_are_weighed_by_tokens(size):
    logits = scores_and_tags(2, 4)[0]
    tags = torch.randint(2, (40, 4)).masked_fill(torch.rand(40, 4) < 0.6, -100)
    tags[5] = -100

    def all_right(logits, tags):
        return ((logits.argmax(1) == tags) | (tags == -100)).all(1).float().mean(), len(tags)

    metrics = {"exact": all_right}
    scores = evaluate(nn.Identity(), (logits, tags), batch_size=size, metrics=metrics)
    assert scores["exact"] == pytest.approx(all_right(logits, tags)[0].item())


class Answerer(nn.Linear):
    def forward(self, x, start):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, start), "start_logits": logits}


@pytest.mark.parametrize("metric", [accuracy, tm.Accuracy("multiclass", num_classes=3)])
def test_metrics_of_a_model_that_has_no_labels_are_refused_or_computed(metric):
    model, batch = Answerer(3, 3), {"x": scores_and_tags(3)[0], "start": torch.arange(40) % 3}
    with pytest.raises(UsageError, match=r"no 'labels'.*forward="):
        fit(model, [batch], val=[batch], metrics={"acc": metric}, progress=False)

    def forward(model, batch):
        result = model(**batch)
        return Output(result["loss"], result["start_logits"], batch["start"])

    right = model(**batch)["start_logits"].argmax(1) == batch["start"]
    scores = evaluate(model, [batch], forward=forward, metrics={"acc": metric}, progress=False)
    assert scores["acc"] == pytest.approx(right.float().mean().item())


@pytest.mark.parametrize("batch_size", [1, 7, 256, 600])
def test_small_and_large_batches_are_counted_alike(batch_size):
    scores, labels = torch.randint(3, (600, 4)).float(), torch.randint(4, (600,))  # With ties.
    labels[300::9] = -100
    expected = (scores.argmax(1) == labels).sum().item() / (labels != -100).sum().item()
    options = {"batch_size": batch_size, "metrics": {"acc": accuracy}, "progress": False}
    assert evaluate(nn.Identity(), (scores, labels), **options)["acc"] == expected
