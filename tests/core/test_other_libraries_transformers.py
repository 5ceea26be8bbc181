"""Tiny models from Transformers and PEFT, built from configs, against hand-written loops."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers as tf

from hookfit import HookfitWarning, accuracy, evaluate, fit, snapshot
from reference import StopAt, adam, assert_same_weights, timeless

SAMPLES, LENGTH, WORDS = 5, 8, 32
SIZES = [2, 3]
ENCODER = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
BOTH = {"vocab_size": WORDS, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BOTH |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
BOTH |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
GPT2 = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
AUDIO = ENCODER | {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "mask_time_prob": 0.0}
AUDIO |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = BOTH | {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
VIT = ENCODER | {"image_size": 8, "patch_size": 4, "num_labels": 3}
SEGFORMER = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8]}
SEGFORMER |= {"patch_sizes": [3], "strides": [2], "num_attention_heads": [1], "mlp_ratios": [1]}
SEGFORMER |= {"decoder_hidden_size": 8, "num_labels": 3}


def words(*shape):
    return torch.randint(3, WORDS, (SAMPLES, *shape))


def padded(labels):
    """Each sample keeps another number of its labels."""
    kept = torch.tensor([2, 3, 8, 5, 7]).unsqueeze(1)
    return labels.masked_fill(torch.arange(labels.shape[1]) >= kept, -100)


def text():
    ids = words(LENGTH)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": padded(ids)}


def translations():
    return {"input_ids": words(6), "labels": padded(words(LENGTH))}


def tags():
    return {"input_ids": words(LENGTH), "labels": padded(words(LENGTH) % 2)}


def classes():
    return {"input_ids": words(LENGTH), "labels": words() % 2}


def several_classes():
    return {"input_ids": words(LENGTH), "labels": (words(2) % 2).float()}


def values():
    return {"input_ids": words(LENGTH), "labels": torch.randn(SAMPLES)}


def choices():
    return {"input_ids": words(3, LENGTH), "labels": words() % 3}


def answers():
    start = words() % 4
    return {"input_ids": words(LENGTH), "start_positions": start, "end_positions": start + 2}


def answers_out_of_reach():
    """The model ignores a position beyond the end of the text."""
    batch = answers()
    batch["start_positions"][0] = batch["end_positions"][0] = 99
    return batch


def sentence_pairs():
    return text() | {"next_sentence_label": words() % 2}


def speech():
    return {"input_values": torch.randn(SAMPLES, 80), "labels": padded(words(LENGTH))}


def spectrograms():
    return {"input_features": torch.randn(SAMPLES, 4, 12), "labels": padded(words(LENGTH))}


def images():
    return {"pixel_values": torch.randn(SAMPLES, 3, 8, 8), "labels": words() % 3}


def masks(void=None):
    labels = words(8, 8) % 3
    if void:
        labels[0, :6] = void
    return {"pixel_values": torch.randn(SAMPLES, 3, 8, 8), "labels": labels}


class Case(NamedTuple):
    """`warning` is part of the warning that a split step gets. Without one, the step is exact."""

    model: str
    config: dict
    batch: Callable
    warning: str | None = None
    adapter: tuple[str, dict] | None = None


def adapter(kind, task="CAUSAL_LM", **options):
    return kind, {"task_type": task, **options}


COUNTS = "are means over"
LORA = adapter("LoraConfig", r=2, lora_dropout=0.1, init_lora_weights=False)
PROMPT = adapter("PromptTuningConfig", num_virtual_tokens=3)
CASES = {
    "gpt2": Case("GPT2LMHeadModel", GPT2, text),
    "llama": Case("LlamaForCausalLM", DECODER, text),
    "experts": Case("MixtralForCausalLM", EXPERTS, text),
    "experts, balanced": Case(
        "MixtralForCausalLM",
        EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
        text,
        "weight=",
    ),
    "bart decoder": Case("BartForCausalLM", BOTH, text),
    "bert decoder": Case("BertLMHeadModel", ENCODER | {"is_decoder": True}, text),
    "masked": Case("BertForMaskedLM", ENCODER, text),
    "masked and next sentence": Case("BertForPreTraining", ENCODER, sentence_pairs, COUNTS),
    "t5": Case("T5ForConditionalGeneration", T5, translations),
    "bart": Case("BartForConditionalGeneration", BOTH, translations),
    "whisper": Case("WhisperForConditionalGeneration", WHISPER, spectrograms),
    "tokens": Case("BertForTokenClassification", ENCODER, tags),
    "tokens, causal": Case("LlamaForTokenClassification", DECODER, tags),
    "sequences": Case("RobertaForSequenceClassification", ENCODER, classes),
    "sequences, causal": Case("LlamaForSequenceClassification", DECODER, classes),
    "several labels": Case("BertForSequenceClassification", ENCODER, several_classes),
    "regression": Case("BertForSequenceClassification", ENCODER | {"num_labels": 1}, values),
    "multiple choice": Case("BertForMultipleChoice", ENCODER, choices),
    "answers": Case("BertForQuestionAnswering", ENCODER, answers),
    "answers, some ignored": Case(
        "BertForQuestionAnswering", ENCODER, answers_out_of_reach, COUNTS
    ),
    "ctc, mean": Case("Wav2Vec2ForCTC", AUDIO | {"ctc_loss_reduction": "mean"}, speech),
    "ctc, sum": Case("Wav2Vec2ForCTC", AUDIO | {"ctc_loss_reduction": "sum"}, speech, "is a sum"),
    "vit": Case("ViTForImageClassification", VIT, images),
    "segmentation": Case("SegformerForSemanticSegmentation", SEGFORMER, masks),
    "segmentation, void pixels": Case(
        "SegformerForSemanticSegmentation", SEGFORMER, functools.partial(masks, 255), COUNTS
    ),
    "lora": Case("LlamaForCausalLM", DECODER, text, adapter=LORA),
    "prompt tuning": Case("LlamaForCausalLM", DECODER, text, adapter=PROMPT),
    "prefix tuning": Case(
        "LlamaForCausalLM", DECODER, text, None, adapter("PrefixTuningConfig", num_virtual_tokens=3)
    ),
    "prompt tuning, t5": Case(
        "T5ForConditionalGeneration",
        T5,
        translations,
        adapter=adapter("PromptTuningConfig", "SEQ_2_SEQ_LM", num_virtual_tokens=3),
    ),
}
each_model = pytest.mark.parametrize("name", CASES)


@functools.cache
def _built(name):
    case = CASES[name]
    torch.manual_seed(0)
    kind = getattr(tf, case.model)
    model = kind(kind.config_class(**case.config))
    if case.adapter:
        peft = pytest.importorskip("peft")
        config, options = case.adapter
        model = peft.get_peft_model(model, getattr(peft, config)(**options))
    return model.train()


def make(name):
    """A model and a batch. It also seeds the global generator, so what follows is repeatable."""
    model = copy.deepcopy(_built(name))
    torch.manual_seed(1)
    return model, CASES[name].batch()


def split(batch, sizes=SIZES):
    columns = (each.split(sizes) for each in batch.values())
    return [dict(zip(batch, parts, strict=True)) for parts in zip(*columns, strict=True)]


def without_dropout(model):
    """Also without batch norm's statistics, which depend on how a batch is split."""
    model.register_forward_pre_hook(lambda module, _: module.eval() and None)
    return model


def descent(model):
    return torch.optim.SGD(model.parameters(), lr=1)


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@each_model
def test_the_weights_are_a_hand_loops(name):
    expected, batch = make(name)
    optimizer = adam(expected)
    for part in split(batch) * 2:
        optimizer.zero_grad()
        expected(**part).loss.backward()
        optimizer.step()
    model, batch = make(name)
    fit(model, split(batch), val=[batch], optimizer=adam, epochs=2, progress=False)
    assert_same_weights(model, expected)


@each_model
def test_a_split_step_is_the_joined_one_or_warns(name):
    joined, batch = make(name)
    before = flat(joined)
    without_dropout(joined)(**batch).loss.backward()
    descent(joined).step()
    model = without_dropout(make(name)[0])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", HookfitWarning)
        fit(model, split(batch), optimizer=descent, accumulate=2, progress=False)
    messages = [str(each.message) for each in said if each.category is HookfitWarning]
    error = (flat(model) - flat(joined)).norm() / (flat(joined) - before).norm()
    if expected := CASES[name].warning:
        assert error > 1e-3
        assert len(messages) == 1 and expected in messages[0] and "weight=" in messages[0]
    else:
        assert error < 1e-4 and not messages


@each_model
def test_a_resume_is_exact_and_has_no_warning(name):
    def run(**options):
        model, batch = make(name)
        if "resume" in options:
            torch.manual_seed(2)
        options |= {"val": [batch], "optimizer": adam, "epochs": 2, "progress": False}
        return fit(model, split(batch), **options)

    whole = run()
    resumed = run(resume=snapshot(run(plugins=[StopAt(3)])))
    assert_same_weights(resumed.model, whole.model)
    assert timeless(resumed.history) == timeless(whole.history)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.warning])
def test_the_validation_loss_is_the_joined_batchs(name):
    model, batch = make(name)
    expected = model.eval()(**batch).loss.item()
    assert evaluate(model, split(batch), progress=False)["loss"] == pytest.approx(expected, 1e-5)


# Which logits meet which labels.
PAIRINGS = {
    "llama": (slice(-1), slice(1, None)),
    "experts, balanced": (slice(-1), slice(1, None)),
    "prefix tuning": (slice(-1), slice(1, None)),
    "prompt tuning": (slice(2, -1), slice(None)),
    "bart decoder": (slice(None), slice(None)),
    "masked": (slice(None), slice(None)),
    "tokens, causal": (slice(None), slice(None)),
    "t5": (slice(None), slice(None)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loss", [None, F.cross_entropy], ids=["its own loss", "loss="])
@pytest.mark.parametrize("name", PAIRINGS)
def test_labels_are_shifted_as_the_model_shifts_them(name, loss, dtype):
    model, batch = make(name)
    without_dropout(model.to(dtype))
    positions, labels = PAIRINGS[name]
    expected = model(**batch).logits[:, positions], batch["labels"][:, labels]
    rounding = {"rtol": 0, "atol": 0.05} if dtype == torch.bfloat16 else {}
    seen = []

    def see(*pair):
        seen.append(pair)
        return 0, 1

    options = {"loss": loss, "metrics": {"see": see, "acc": accuracy}, "progress": False}
    scores = evaluate(model, [batch], **options)
    fit(model, [batch], **options)
    torch.testing.assert_close([seen[0], seen[-1]], [expected] * 2, check_dtype=False, **rounding)
    right = (seen[0][0].argmax(-1) == expected[1])[expected[1] != -100]
    assert scores["acc"] == pytest.approx(right.float().mean().item())
