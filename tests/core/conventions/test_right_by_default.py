"""Scores and updates do not depend on how the data is batched, with nothing declared."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from hookfit import HookfitWarning, Output, SkipStep, UsageError, evaluate, fit, hookimpl, predict
from hookfit.conventions import whole_set
from hookfit.toolkit import count_samples
from reference import assert_same_weights, hand_loop, make_batches, make_model, make_tensors, sgd

metrics = pytest.importorskip("sklearn.metrics")

X, Y = make_tensors(40)
MASK = (torch.arange(40) % 7 > 1).float() * (torch.arange(40) > 8)


def cut(sizes, *columns):
    return list(zip(*(column.split(sizes) for column in columns), strict=True))


def each_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


LOSSES = {
    "masked mean": lambda m, b: (each_loss(m, b) * b[2]).sum() / b[2].sum(),
    "clamped count": lambda m, b: 2 * (each_loss(m, b) * b[2]).sum() / (b[2].sum() + 1e-9),
    "count as a number": lambda m, b: (each_loss(m, b) * b[2]).sum() / max(b[2].sum().item(), 1e-9),
    "chosen items": lambda m, b: each_loss(m, b)[b[2] > 0].mean(),
    "ignored targets": lambda m, b: F.cross_entropy(m(b[0]), b[1].where(b[2] > 0, -100)),
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.tensor([1.0, 5, 0.1])),
    "ratio of sums": lambda m, b: 1 - m(b[0]).sigmoid()[:, 0].sum() / m(b[0]).exp().sum(),
    "sum": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum"),
    "two sums": lambda m, b: each_loss(m, b).sum() + 0.5 * m(b[0]).square().sum(),
    "two masked means": lambda m, b: sum(
        (x * b[2]).sum() / b[2].sum() for x in (each_loss(m, b), m(b[0])[:, 0].abs())
    ),
    "times one over n": lambda m, b: (1 / len(b[0])) * each_loss(m, b).sum(),
    "divided first": lambda m, b: (each_loss(m, b) / len(b[0])).sum(),
    "two divisors": lambda m, b: each_loss(m, b).sum() / 2 / len(b[0]),
    "mean of means": lambda m, b: m(b[0]).abs().mean(0).mean(),
    "a term for some batches": lambda m, b: (
        F.l1_loss(m(b[0]), b[0][:, :3]) + (0 * each_loss(m, b).mean() if len(b[0]) > 9 else 0)
    ),
    "weights for each output": lambda m, b: (
        (
            m(b[0]).abs().mean(0)
            * (w := torch.rand(7, generator=torch.Generator().manual_seed(0)))[:3]
        ).sum()
        / w.sum()
    ),
    "under vmap": lambda m, b: torch.vmap(F.cross_entropy)(m(b[0]), b[1]).mean(),
    "stacked means": lambda m, b: torch.stack([each_loss(m, b).mean(), m(b[0]).abs().mean()]).sum(),
}


@pytest.mark.parametrize("sizes", [[3, 5, 32], [13, 27]])
@pytest.mark.parametrize("name", LOSSES)
def test_a_validation_loss_is_that_of_the_joined_batch(name, sizes):
    model, forward = make_model(), LOSSES[name]
    expected = forward(model, (X, Y, MASK)).item() / (40 if name in ("sum", "two sums") else 1)
    found = evaluate(model, cut(sizes, X, Y, MASK), forward=forward, progress=False)
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_batches_of_a_sum_add_up_with_no_declaration():
    def total(scores, target):
        return F.cross_entropy(scores, target, reduction="none").sum()

    state = fit(make_model(), cut([9, 31], X, Y), loss=total, optimizer=sgd, accumulate=2)
    assert_same_weights(state.model, hand_loop(make_model(), [(X, Y)], loss=total), atol=1e-5)
    assert state.history[-1]["train/loss"] == pytest.approx(
        F.cross_entropy(make_model()(X), Y).item()
    )


def test_watching_the_loss_leaves_the_models_fast_path_alone():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(4, 5, 8)
    with torch.no_grad():
        expected = layer(x).abs().mean().item()
    assert evaluate(layer, [x], forward=lambda model, x: model(x).abs().mean())["loss"] == expected


def macro_f1(scores, target):
    return metrics.f1_score(target, scores.argmax(1), average="macro")


def area(scores, target):
    return metrics.roc_auc_score(target == 0, scores[:, 0])


def error(scores, target):
    return (scores[:, 0] - target).abs().mean()


@pytest.mark.parametrize("first_bytes", [2**26, 200])
@pytest.mark.parametrize("function", [macro_f1, error])
def test_a_metric_function_gets_the_whole_set(function, first_bytes, monkeypatch):
    monkeypatch.setattr(whole_set, "_FIRST_BYTES", first_bytes)
    model = make_model()
    found = evaluate(model, cut(3, X, Y), metrics={"score": function}, progress=False)
    assert found["score"] == pytest.approx(float(function(model(X).detach(), Y)))


def test_a_metric_gets_a_large_set_on_the_device(device, monkeypatch):
    monkeypatch.setattr(whole_set, "_FIRST_BYTES", 200)
    model, scale = make_model(), torch.tensor([1.0, 2, 3], device=device)
    expected = (model(X) * scale.cpu()).max().item()
    given = {"top": lambda scores, target: (scores * scale).max()}
    found = evaluate(model, cut(3, X, Y), metrics=given, device=device)
    assert found["top"] == pytest.approx(expected)


def test_a_metric_that_has_no_value_for_one_batch():
    state = fit(make_model(), make_batches(4), val=cut(1, X, Y), val_metrics={"area": area})
    assert state.history[-1]["val/area"] == pytest.approx(area(state.model(X).detach(), Y))


@pytest.mark.parametrize("class_dim", [1, -1])
def test_batches_of_different_lengths_are_scored_as_one_set_of_positions(class_dim):
    def token_f1(scores, target):
        kept = target != -100
        return metrics.f1_score(target[kept], scores.argmax(class_dim)[kept], average="macro")

    def whole_rows(scores, target):
        return (scores.argmax(class_dim) >= target).all(1).float().mean()

    def forward(model, batch):
        scores = model(batch[0]).movedim(-1, class_dim)
        return Output(scores.mean(), scores, batch[1])

    model, y = make_model(), Y.where(MASK > 0, -100)
    data = [(x.view(2, -1, 6), y.view(2, -1)) for x, y in cut([12, 8, 4, 16], X, y)]
    found = evaluate(model, data, forward=forward, metrics={"f1": token_f1, "rows": whole_rows})
    assert found["f1"] == pytest.approx(macro_f1(model(X)[MASK > 0].detach(), Y[MASK > 0]))
    by_batch = [whole_rows(forward(model, batch).prediction, batch[1]).item() for batch in data]
    assert found["rows"] == pytest.approx(sum(by_batch) / 4)


def test_a_ranking_with_ties_is_of_the_whole_set():
    def average_precision(scores, target):
        hits = (target == 0)[scores[:, 0].argsort(descending=True, stable=True)]
        return (hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits].mean()

    tied = (X[:, :3] * 2).round()
    found = evaluate(nn.Identity(), cut(8, tied, Y), metrics={"ap": average_precision})
    assert found["ap"] == pytest.approx(average_precision(tied, Y).item())


def test_a_large_set_is_not_kept_for_a_mean_and_is_named_for_anything_else(monkeypatch):
    monkeypatch.setattr(whole_set, "_FIRST_BYTES", 200)
    monkeypatch.setattr(whole_set, "_MOST_BYTES", 400)
    assert evaluate(make_model(), cut(3, X, Y), metrics={"error": error})["error"] > 0
    with pytest.warns(HookfitWarning, match=r"metrics\['f1'\] is no mean"):
        evaluate(make_model(), cut(3, X, Y), metrics={"f1": macro_f1})


def test_a_metric_that_compares_the_halves_of_a_batch_gets_each_batch():
    def wins(scores, target):
        first, second = scores[:, 0].chunk(2)
        return (first - second).sigmoid().mean()

    model, data = make_model(), cut(10, X, Y)
    expected = sum(wins(model(x), y).item() for x, y in data) / 4
    assert evaluate(model, data, metrics={"wins": wins})["wins"] == pytest.approx(expected)


def test_a_matrix_and_a_curve_come_back_whole_and_stay_out_of_the_record():
    given = {
        "table": lambda scores, target: metrics.confusion_matrix(target, scores.argmax(1)),
        "curve": lambda scores, target: metrics.roc_curve(target == 0, scores[:, 0]),
    }
    state = fit(make_model(), make_batches(4), val=cut(7, X, Y), val_metrics=given)
    found, scores = evaluate(state.model, cut(7, X, Y), metrics=given), state.model(X).detach()
    assert found["table"].tolist() == given["table"](scores, Y).tolist()
    assert found["curve"][1].tolist() == given["curve"](scores, Y)[1].tolist()
    assert [key for key in state.history[-1] if key.startswith("val/")] == ["val/loss"]


def test_each_set_has_its_own_metrics():
    options = {"val": {"a": [(X, Y)], "b": [(X, Y)], "c": [(X, Y)]}, "progress": False}
    given = {"a": {"f1": macro_f1}, "b": {"error": error}}
    record = fit(make_model(), make_batches(4), val_metrics=given, **options).history[-1]
    assert [key for key in record if "val/" in key and "loss" not in key] == [
        "val/a/f1",
        "val/b/error",
    ]
    with pytest.raises(UsageError, match="no set of that name"):
        fit(make_model(), make_batches(4), val_metrics={"d": {"f1": macro_f1}}, **options)


def test_a_skipped_step_adds_nothing_to_the_logged_means():
    @hookimpl
    def on_gradients(state):
        state.log("step", math.nan if state.step == 2 else state.step)
        if state.step == 2:
            raise SkipStep

    state = fit(make_model(), make_batches(4, 4, 4), plugins=[on_gradients])
    assert state.history[-1]["train/step"] == 2


def test_samples_of_nested_batches_packed_sequences_and_graphs():
    class Graphs:
        num_graphs, x = 3, torch.zeros(17, 4)

    packed = pack_sequence([torch.zeros(5, 2), torch.zeros(3, 2)])
    boxes = (
        [torch.zeros(3, 8, 8), torch.zeros(3, 9, 9)],
        [{"boxes": torch.zeros(n, 4)} for n in (1, 5)],
    )
    batches = {"a": (X, Y), "b": (X[:16], Y[:16])}, (packed, Y[:8]), Graphs(), boxes
    assert list(map(count_samples, batches)) == [40, 2, 3, 2]


def test_a_model_that_is_given_shift_labels_is_scored_and_weighed_by_those():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=3, num_attention_heads=2, **sizes)
    )
    text = torch.randint(3, (4, 9))
    following = text[:, 1:].clone()
    following[:2, :6] = -100
    whole = {"input_ids": text[:, :-1], "labels": text[:, :-1].clone(), "shift_labels": following}
    parts = [
        {key: value[rows].contiguous() for key, value in whole.items()}
        for rows in (slice(2), slice(2, 4))
    ]

    def right(scores, target):
        return (scores.argmax(-1) == target)[target != -100].float().mean()

    found, by_hand = evaluate(model, parts, metrics={"right": right}), model(**whole)
    expected = {"loss": by_hand.loss.item(), "right": right(by_hand.logits, following).item()}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_loader_may_refill_its_buffers(slots):
    class Refilling:
        def __iter__(self):
            buffers = [(torch.empty(4, 6), torch.empty(4, dtype=torch.long)) for _ in range(slots)]
            for index, (x, y) in enumerate(cut(4, X, Y)):
                yield buffers[index % slots][0].copy_(x), buffers[index % slots][1].copy_(y)

    model = fit(make_model(), Refilling(), optimizer=sgd, accumulate=5, epochs=2).model
    assert_same_weights(model, hand_loop(make_model(), cut(20, X, Y), epochs=2), atol=1e-6)


@pytest.mark.parametrize("size", [2, 7])
def test_predict_joins_a_list_of_heads_head_by_head(size):
    def forward(model, x):
        return [model(x), model(x).sum(1)]

    model = make_model()
    found = predict(model, list(X.split(size)), forward=forward)
    torch.testing.assert_close(found, forward(model, X))


def test_predict_joins_packed_sequences_as_sequences():
    model, sequences = nn.GRU(6, 2), X.split([3, 9, 5, 11, 12])
    data = [pack_sequence(part, enforce_sorted=False) for part in (sequences[:2], sequences[2:])]
    found = predict(model, data, forward=lambda model, batch: model(batch)[0])
    torch.testing.assert_close(unpack_sequence(found), [model(one)[0] for one in sequences])


def test_an_optimizer_that_moves_the_weights_through_data_gets_new_gradients():
    class Sharpness(torch.optim.SGD):
        def step(self, closure):
            moves = [(weight, weight.grad / 2) for weight in self.param_groups[0]["params"]]
            for weight, move in moves:
                weight.data += move
            closure()
            for weight, move in moves:
                weight.data -= move
            super().step()

    def gradients(model):
        model.zero_grad()
        F.cross_entropy(model(X), Y).backward()

    twin = copy.deepcopy(model := make_model())
    gradients(twin)
    Sharpness(twin.parameters(), lr=0.1).step(lambda: gradients(twin))
    fit(model, [(X, Y)], optimizer=Sharpness(model.parameters(), lr=0.1))
    assert_same_weights(model, twin)


def test_perplexity_beside_a_classification_metric():
    torchmetrics = pytest.importorskip("torchmetrics")

    def forward(model, batch):
        scores = model(batch[0])
        return Output(scores.mean(), scores, batch[1], class_dim=-1)

    model, data = make_model(), [(X.view(8, 5, 6), Y.view(8, 5))]
    given = {"ppl": torchmetrics.text.Perplexity()}
    given["acc"] = torchmetrics.Accuracy("multiclass", num_classes=3)
    found = evaluate(model, data, forward=forward, metrics=given)
    assert found["ppl"] == pytest.approx(F.cross_entropy(model(X), Y).exp().item())
    assert found["acc"] == pytest.approx((model(X).argmax(1) == Y).float().mean().item())
