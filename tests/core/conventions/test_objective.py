import functools
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from hookfit import HookfitWarning, UsageError, accuracy, evaluate, fit, predict, to_device
from reference import assert_same_weights, hand_loop, joined, make_batches, make_model, sgd

Pair = namedtuple("Pair", "left right")
META = torch.device("meta")


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = make_model()

    def forward(self, a, b):
        return self.inner(a + b)


@pytest.mark.parametrize(
    "pack", [lambda x: (x, 0 * x), lambda x: [x, 0 * x], lambda x: {"b": x, "a": 0 * x}]
)
def test_inputs_are_unpacked(pack):
    data = make_batches(4, 2)
    model = fit(Sum(), [[pack(x), y] for x, y in data], optimizer=sgd, progress=False).model
    assert_same_weights(model.inner, hand_loop(make_model(), data))


@pytest.mark.parametrize(
    "batch", [(torch.ones(4, 6),) * 3, (torch.ones(4, 6),), torch.ones(4, 6), "text"]
)
def test_other_shapes_show_the_forward_to_write(batch):
    with pytest.raises(UsageError, match=r"def forward\(model, batch\)"):
        fit(make_model(), [batch], weight=lambda batch: 1, progress=False)


@pytest.mark.parametrize(
    "kind", [dict, OrderedDict, UserDict, MappingProxyType, functools.partial(defaultdict, list)]
)
def test_a_move_keeps_types_and_leaves_the_original(kind):
    x = torch.ones(2)
    batch = kind(
        {"pair": Pair(x, None), "deep": [("text", Sample(x, "a"))], "d": AttributeDict(x=x)}
    )
    moved = to_device(batch, META)
    assert type(moved) is type(batch) and batch["pair"].left is x
    assert (
        type(moved["pair"]) is Pair and moved["pair"].left.is_meta and moved["pair"].right is None
    )
    ((text, sample),) = moved["deep"]
    assert (text, sample.name, sample.x.is_meta) == ("text", "a", True)
    assert moved["d"].x.is_meta and moved["d"]["x"].is_meta


def test_a_move_prefers_an_objects_own_to():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    moved = to_device([packed], META)[0]
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


def test_odd_batches_arrive_as_they_are_and_are_counted():
    seen = []

    def forward(model, batch):
        seen.append(batch)
        return model(torch.ones(6)).sum()

    data = [
        Pair(["a", "b"], None),
        {"id": 7, "x": torch.ones(3, 2)},
        SimpleNamespace(x=torch.ones(5)),
        ["a", "b", "c", "d"],
        ([torch.ones(3, 8, 8)] * 6, [{"boxes": torch.ones(1, 4)}] * 6),
    ]
    assert fit(make_model(), data, forward=forward, progress=False).samples == 2 + 3 + 5 + 4 + 6
    assert [type(batch) for batch in seen] == [type(batch) for batch in data]
    assert seen[0] == data[0]
    with pytest.warns(HookfitWarning, match="pass weight="):
        fit(make_model(), [7], forward=forward, progress=False)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(ignore_index=0),
        functools.partial(F.cross_entropy, ignore_index=0, weight=torch.tensor([1.0, 2.0, 7.0])),
        nn.NLLLoss(ignore_index=0),
    ],
)
def test_cross_entropy_weighs_by_its_own_denominator(loss):
    data, model = make_batches(7, 3, 600), make_model()
    x, y = joined(data)
    scores = evaluate(model, data, loss=loss, metrics={"acc": accuracy}, progress=False)
    assert scores["loss"] == pytest.approx(loss(model(x), y).item())
    assert scores["acc"] == pytest.approx((model(x).argmax(1) == y)[y != 0].float().mean().item())


def tiny(kind):
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(vocab_size=7, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=7, **sizes))
    for module in model.modules():
        module.training = module is model  # No dropout, and the engine keeps it so.
    return model


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_hugging_face_models_are_weighed_by_their_tokens(kind, loss):
    ids = torch.randint(7, (4, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0, 2:] = labels[2, 5:] = -100
    data = [{"input_ids": ids[rows], "labels": labels[rows]} for rows in (slice(1), slice(1, 4))]
    options = {"loss": loss, "optimizer": sgd, "metrics": {"acc": accuracy}, "progress": False}
    state = fit(tiny(kind), data, accumulate=2, **options)

    expected = tiny(kind)
    whole = expected(input_ids=ids, labels=labels)
    whole.loss.backward()
    sgd(expected).step()
    guess = whole.logits.argmax(-1)
    guess, labels = (guess[:, :-1], labels[:, 1:]) if kind == "gpt2" else (guess, labels)
    assert_same_weights(state.model, expected, atol=1e-5)
    assert state.history[0]["train/loss"] == pytest.approx(whole.loss.item(), rel=1e-5)
    right = (guess == labels)[labels != -100].float().mean().item()
    assert state.history[0]["train/acc"] == pytest.approx(right)
    assert predict(state.model, data, progress=False).shape == (4, 8, 7)
    metrics = {"own": accuracy, "theirs": MulticlassAccuracy(7, average="micro", ignore_index=-100)}
    scores = evaluate(state.model, data, metrics=metrics, progress=False)
    assert scores["own"] == pytest.approx(scores["theirs"])


def test_a_classifier_on_a_language_model_is_not_shifted():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny("gpt2").eval()

        def forward(self, input_ids):
            return SimpleNamespace(logits=self.inner(input_ids).logits[:, -1])

    model, ids = Classifier(), torch.arange(12).view(4, 3) % 7
    data = [{"input_ids": ids, "labels": model(ids).logits.argmax(1)}]
    assert evaluate(model, data, loss=F.cross_entropy, metrics={"acc": accuracy})["acc"] == 1


def test_predict_leaves_out_a_base_models_cache():
    found = predict(tiny("gpt2").transformer, [{"input_ids": torch.ones(2, 3).long()}] * 2)
    assert {key: value.shape for key, value in found.items()} == {"last_hidden_state": (4, 3, 8)}


def test_padding_under_a_loss_of_your_own_is_counted_with_no_warning():
    data = make_batches(4, 4)
    data[0][1][0] = -100
    state = fit(make_model(), data, val=data, loss=lambda p, y: F.cross_entropy(p, y))
    assert state.history[-1]["val/loss"] == pytest.approx(evaluate(state.model, data)["loss"])
