"""The recipes that train on text, against the loops that one would write by hand."""

import copy
import csv
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import snapshot
from reference import (
    StopAt,
    assert_same_weights,
    timeless,
)

from .recipes import recipe, run_script, seeded


class TestRecurrent:
    @pytest.fixture(autouse=True)
    def problem(self):
        self.lm, self.tokens = recipe("recurrent_lm"), seeded(torch.randint, 7, (66,))
        self.batches = self.lm.in_order(self.tokens[:44], rows=2, length=8)
        self.val_batches = self.lm.in_order(self.tokens[44:], rows=2, length=8)

    def train(self, **options):
        model = seeded(self.lm.CharacterLSTM, 7, 8)
        return self.lm.train(
            model, self.batches, self.val_batches, epochs=2, val_every_steps=2, **options
        )

    def test_against_a_hand_loop(self):
        state = self.train()

        model, text = seeded(self.lm.CharacterLSTM, 7, 8), self.tokens[:44].view(2, 22)
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
        for _ in range(2):
            hidden = None
            for start in (0, 8, 16):
                piece = text[:, start : start + 9]
                optimizer.zero_grad()
                logits, hidden = model(piece[:, :-1], hidden)
                F.cross_entropy(logits.flatten(0, 1), piece[:, 1:].flatten()).backward()
                optimizer.step()
                hidden = tuple(part.detach() for part in hidden)
        assert_same_weights(state.model, model)

        # Carried state and weights by character make it the score of the text in one piece.
        text = self.tokens[44:].view(2, 11)
        logits, _ = model.eval()(text[:, :-1], None)
        loss = F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).item()
        assert state.history[-1]["val/perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)

    @pytest.mark.parametrize("step", range(1, 6))
    def test_resumes_exactly(self, step):
        unbroken = self.train()
        from_memory = self.train(resume=snapshot(self.train(plugins=[StopAt(step)])))
        self.train(plugins=["checkpoint", StopAt(step)], run_dir="run")
        from_files = self.train(plugins=["checkpoint"], run_dir="run")
        for resumed in (from_memory, from_files):
            assert resumed.resumed
            assert_same_weights(resumed.model, unbroken.model)
            assert timeless(resumed.history) == timeless(unbroken.history)

    def test_script(self):
        Path("text.txt").write_text("the cat sat on the mat. " * 40)
        printed = run_script("recurrent_lm", "--text", "text.txt", "--epochs", 8)
        assert float(re.search(r"Perplexity: ([\d.]+)", printed)[1]) < 5  # Of 11 characters.


class TestFinetune:
    WORDS = ("good", "fine", "bad", "poor", "very", "film")

    @pytest.fixture(autouse=True)
    def tiny_bert(self, in_empty_folder):
        import transformers

        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *self.WORDS]
        self.tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)})
        config = transformers.BertConfig(
            vocab_size=len(vocabulary),
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            initializer_range=0.5,  # Gradients large enough to be clipped.
        )
        self.model = seeded(transformers.BertForSequenceClassification, config)
        self.load = transformers.AutoModelForSequenceClassification.from_pretrained
        self.rows = [
            (f"{'very ' * (n % 5)}{self.WORDS[n % 4]} film", "up" if n % 4 < 2 else "down")
            for n in range(90)
        ]

    def test_against_a_hand_loop(self):
        finetune, names = recipe("finetune"), ["down", "up"]
        loader = finetune.make_loader(self.rows[:70], names, self.tokenizer, shuffle=True)
        val_loader = finetune.make_loader(self.rows[70:], names, self.tokenizer)
        # from_pretrained gives a model in eval mode.
        state = finetune.train(seeded(copy.deepcopy, self.model).eval(), loader, val_loader, 2)

        model, step = seeded(copy.deepcopy, self.model).train(), 0
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            for batch in loader:
                optimizer.param_groups[0]["lr"] = 1e-4 * ((10 - step) / 9 if step else 0)
                optimizer.zero_grad()
                model(**batch).loss.backward()
                assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
                optimizer.step()
                step += 1
        assert_same_weights(state.model, model)

        texts, labels = zip(*self.rows[70:], strict=True)
        logits = model.eval()(**self.tokenizer(texts, padding=True, return_tensors="pt")).logits
        targets = torch.tensor([names.index(label) for label in labels])
        last = state.history[-1]
        assert last["val/acc"] == pytest.approx((logits.argmax(1) == targets).sum().item() / 20)
        assert last["val/loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-5)

    def test_script_saves_what_transformers_loads(self):
        self.model.bert.save_pretrained("tiny")
        self.tokenizer.save_pretrained("tiny")
        with open("rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *self.rows])
        printed = run_script("finetune", "--model", "tiny", "--csv", "rows.csv", "--epochs", 1)
        assert "Accuracy on 18 sentences" in printed
        tuned = self.load("runs/finetune")
        assert tuned.config.id2label == {0: "down", 1: "up"}
        assert not torch.equal(tuned.bert.pooler.dense.weight, self.model.bert.pooler.dense.weight)

    def test_default_task(self):
        labels = [label for _, label in recipe("finetune").docstring_lines()]
        assert min(map(labels.count, ("asyncio", "email", "logging", "unittest"))) > 50
