"""lora.py, from a pretrained model and texts to a folder that `pipeline` generates from."""

import inspect
import json
import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest
import transformers as hf
from docs.recipes import recipe, run_script
from plugins.distributed.ranks import launch
from plugins.transformers.models import build
from plugins.transformers.runs import assert_equal
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

WORDS = ("the", "cat", "dog", "sat", "ran", "on", "mat", "far")
_draw = random.Random(0)  # There is little to learn, so the last weights are not the best.
TEXTS = [" ".join(_draw.choices(WORDS, k=3 + n % 3)) for n in range(12)]
ARGUMENTS = ("--model", "base", "--data", "texts.txt", "--steps", 16, "--lr", 0.05)


@pytest.fixture(autouse=True)
def base_and_texts(in_empty_folder):
    names = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", *WORDS]
    vocabulary = {name: number for number, name in enumerate(names)}
    hf.BertTokenizer(vocabulary, eos_token="[SEP]").save_pretrained("base")
    build(vocab_size=len(names)).save_pretrained("base")
    Path("texts.txt").write_text("\n".join(TEXTS))


def killed_in_step_ten():
    steps = iter(range(1, sys.maxsize))
    register_optimizer_step_post_hook(
        lambda *_: next(steps) == 10 and os.kill(os.getpid(), signal.SIGKILL)
    )
    run_script("lora", *ARGUMENTS)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_best_adapter_of_an_unbroken_one(capsys):
    assert launch(1, killed_in_step_ten, check=False)[0] == [-signal.SIGKILL]
    assert not Path("runs/lora/pretrained").exists()
    printed = run_script("lora", *ARGUMENTS)
    assert "Resumed at step 9" in capsys.readouterr().err

    run_script("lora", *ARGUMENTS, "--out", "unbroken")
    file = "pretrained/adapter_model.safetensors"
    assert_equal(load_file(f"runs/lora/{file}"), load_file(f"unbroken/{file}"))
    manifest = json.loads(max(Path("unbroken").glob("checkpoints/*/manifest.json")).read_text())
    assert manifest["best"]["step"] < manifest["step"] == 16
    loss = re.search(r"pretrained has a held-out loss of ([\d.]+), and says:", printed)[1]
    assert float(loss) == pytest.approx(manifest["best"]["value"], abs=1e-4)


def test_only_the_answer_of_a_pair_is_scored():
    lora, tokenizer = recipe("lora"), hf.AutoTokenizer.from_pretrained("base")
    line = json.dumps({"prompt": "the cat", "answer": "sat"})
    Path("pairs.jsonl").write_text(f"{line}\r\n" * 10, encoding="utf-8-sig")
    tokens, labels = lora.encode(tokenizer, lora.read_pairs(Path("pairs.jsonl"))[0])
    assert tokens.tolist() == [5, 6, 8, 2]
    assert labels.tolist() == [-100, -100, 8, 2]


def test_the_training_part_is_under_twenty_lines():
    assert len(inspect.getsourcelines(recipe("lora").train)[0]) < 20
