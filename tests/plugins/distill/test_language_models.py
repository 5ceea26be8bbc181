"""Tiny random models of Transformers."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from hookfit import UsageError, fit
from hookfit_distill import Distill
from reference import assert_same_weights, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)
TEXTS = [torch.arange(start, start + length) % 23 for start, length in [(1, 2), (7, 8), (3, 5)]]


def gpt2(width, seed=0, vocabulary=23):
    torch.manual_seed(seed)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": vocabulary, "n_positions": 16, "n_embd": width, "n_layer": 1}
    config = transformers.GPT2Config(n_head=2, initializer_range=0.3, **sizes, **drops)
    return transformers.GPT2LMHeadModel(config).double()


def t5(width, seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 23, "d_model": width, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(num_heads=2, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).double()


def bert(width, seed=0):
    torch.manual_seed(seed)
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {"vocab_size": 23, "hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(num_attention_heads=2, initializer_range=0.3, **sizes, **drops)
    return transformers.BertForSequenceClassification(config).double()


def pad(texts, extra=0, labels="same"):
    tokens = F.pad(pad_sequence(texts, True, -100), (0, extra), value=-100)
    batch = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}
    if labels == "class":
        return batch | {"labels": torch.tensor([len(text) % 2 for text in texts])}
    if labels == "other":  # As wide as the input in some batches, but padded elsewhere.
        return batch | {"labels": pad_sequence([TEXTS[2] for _ in texts], True)}
    return batch | {"labels": tokens} if labels else batch


@pytest.mark.parametrize("teacher_forward", [None, lambda model, batch: model(**batch)])
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_next_token_divergence_over_the_real_tokens(teacher_forward, loss):
    student, teacher = gpt2(8), gpt2(8, seed=1)
    soft, hidden = [], []
    for text in TEXTS:
        ours, theirs = (each.transformer(text[None, :-1])[0][0] for each in (student, teacher))
        log_q, p = (
            (student.lm_head(ours) / 2).log_softmax(1),
            (teacher.lm_head(theirs) / 2).softmax(1),
        )
        soft += (4 * (p * (p.log() - log_q)).sum(1)).tolist()
        hidden += (ours - theirs).square().mean(1).tolist()
    features = {"transformer.ln_f": "transformer.ln_f"}
    plugin = Distill(teacher, teacher_forward=teacher_forward, features=features)
    record = run(student, [pad(TEXTS)], loss=loss, plugins=[plugin]).history[0]
    assert record["train/soft_loss"] == pytest.approx(sum(soft) / 12)
    assert record["train/feature_loss"] == pytest.approx(sum(hidden) / 12)


@pytest.mark.parametrize(
    ("build", "layers", "labels"),
    [
        (gpt2, ["transformer.h.0"], "same"),
        (gpt2, ["transformer.h.0"], None),
        (bert, ["bert.encoder.layer.0", "bert.pooler"], "class"),
        (t5, ["encoder.block.0", "decoder.block.0"], "other"),
    ],
)
def test_neither_padding_nor_accumulation_nor_the_cache_changes_the_update(build, layers, labels):
    def train(data, **options):
        features = {name: name for name in layers}
        plugin = Distill(build(12, 1), alpha=0.5 if labels else 1, features=features, **options)
        return run(build(8), data, accumulate=3, epochs=2, plugins=[plugin]).model

    whole = train([pad(TEXTS, 3, labels)], cache=True)
    assert_same_weights(train([pad([text], 0, labels) for text in TEXTS]), whole, atol=1e-5)
    assert not torch.equal(next(whole.parameters()), next(build(8).parameters()))


def test_the_cache_splits_a_tokenizers_batch():
    teacher, asked = gpt2(12), []
    teacher.lm_head.register_forward_hook(lambda module, inputs, output: asked.append(len(output)))
    data = [transformers.BatchEncoding(pad(texts)) for texts in (TEXTS[:2], TEXTS[1:])]
    run(gpt2(8), data, epochs=2, plugins=[Distill(teacher, cache=True)])
    assert asked == [2, 1]


def test_mismatched_vocabularies():
    teacher = gpt2(8, vocabulary=32)
    with pytest.raises(UsageError, match="vocabulary of 32 tokens and the student one of 23"):
        run(gpt2(8), [pad(TEXTS)], plugins=[Distill(teacher)])
    cut = Distill(teacher, teacher_forward=lambda model, batch: model(**batch).logits[..., :23])
    assert run(gpt2(8), [pad(TEXTS)], plugins=[cut]).history[0]["train/soft_loss"] > 0


class Bigram(torch.nn.Embedding):
    """Nothing but its loss shows whether it shifts its labels. With `shift=None` it has no loss."""

    def __init__(self, shift, seed):
        torch.manual_seed(seed)
        super().__init__(23, 23)
        self.shift = shift

    def forward(self, input_ids, attention_mask, labels=None):
        logits = super().forward(input_ids)
        if labels is None or self.shift is None:
            return {"logits": logits}
        scored, targets = logits[:, : logits.shape[1] - self.shift], labels[:, self.shift :]
        return {"loss": F.cross_entropy(scored.flatten(0, 1), targets.flatten()), "logits": logits}


@pytest.mark.parametrize("teacher_shift", [None, 0, 1])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_student_alone_decides_whether_labels_are_shifted(shift, teacher_shift):
    student, teacher = Bigram(shift, 0), Bigram(teacher_shift, 1)
    tokens = torch.cat([text[: len(text) - shift] for text in TEXTS])
    p, log_q = teacher.weight[tokens].softmax(1), student.weight[tokens].log_softmax(1)
    expected = F.kl_div(log_q, p, reduction="batchmean").item()
    record = run(student, [pad(TEXTS)], plugins=[Distill(teacher, temperature=1)]).history[0]
    assert record["train/soft_loss"] == pytest.approx(expected)


def test_a_student_with_virtual_prompt_tokens_needs_a_teacher_forward():
    peft = pytest.importorskip("peft")

    def student():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(gpt2(8), config)

    def lined_up(teacher, batch):
        return teacher(**batch).logits.roll(1, dims=1)

    batch = pad(TEXTS)
    batch["labels"][:, 0] = -100
    with pytest.raises(UsageError, match=r"prompt tuning.*teacher_forward="):
        run(student(), [batch], plugins=[Distill(gpt2(8, 1))])
    assert run(student(), [batch], plugins=[Distill(gpt2(8, 1), teacher_forward=lined_up)]).step
