"""`LazyLogits` on the tiny Transformers and PEFT models, against hand-written loops."""

import pytest
import torch
import transformers as tf
from core.test_other_libraries_transformers import (
    CASES,
    DECODER,
    ENCODER,
    make,
    split,
    text,
    without_dropout,
)
from plugins.speed.lazy_logits.parts import by_hand, lazy

from hookfit import accuracy, evaluate, fit
from reference import assert_same_weights, sgd

LANGUAGE_MODELS = {
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8, "final_logit_softcapping": 0.5}),
    "cohere": ("CohereForCausalLM", DECODER | {"bos_token_id": 1}),
    "granite": ("GraniteForCausalLM", DECODER | {"logits_scaling": 3.0}),
    "phi": ("PhiForCausalLM", DECODER),
    "roberta": ("RobertaForMaskedLM", ENCODER),
    "deberta": ("DebertaV2ForMaskedLM", ENCODER),
    **{
        name: CASES[name][:2]
        for name in ("gpt2", "llama", "experts", "bert decoder", "masked", "t5", "bart")
    },
}


def compare(make_model, batch, plugin):
    data = split(batch) * 2
    expected = by_hand(without_dropout(make_model()), data, lambda model, part: model(**part))
    model = without_dropout(make_model())
    fit(model, data, optimizer=sgd, plugins=[plugin], progress=False)
    assert_same_weights(model, expected, atol=1e-5)
    return model


def build(name):
    torch.manual_seed(0)
    kind, config = getattr(tf, LANGUAGE_MODELS[name][0]), LANGUAGE_MODELS[name][1]
    return kind(kind.config_class(**config))


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_a_hand_loops(name):
    compare(lambda: make(name)[0], make(name)[1], lazy())


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_do_less_work(name):
    torch.manual_seed(0)
    batch, plugin = text(), lazy()
    model = compare(lambda: build(name), batch, plugin)
    assert plugin.work.done < 0.9 * plugin.work.plain
    options = {"metrics": {"acc": accuracy}, "progress": False}
    found = evaluate(model, split(batch), plugins=[plugin], **options)
    assert found == pytest.approx(evaluate(model, split(batch), **options)) and plugin.work.plain


@pytest.mark.parametrize(
    ("options", "saves_work"),
    [
        ({}, True),
        ({"modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["lm_head"]}, False),
    ],
    ids=["frozen head", "trained head", "adapted head"],
)
def test_lora(options, saves_work):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    torch.manual_seed(0)
    compare(lambda: peft.get_peft_model(build("llama"), config), text(), plugin := lazy())
    assert (plugin.work.done < 0.9 * plugin.work.plain) == saves_work
