"""Fine-tune a language model with LoRA, into a folder that `pipeline` generates from.

    python docs/examples/lora.py [--data pairs.jsonl | --data texts.txt] [--keep 0.5]

Each line of a .txt file is one text. Each line of any other is {"prompt": ..., "answer": ...}, and
only the answer is scored. Without a file, the model learns to say what a function of Python's
standard library does. If the run is killed, the same command resumes it. It needs `peft`.
"""

import argparse
import importlib
import inspect
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hookfit import evaluate, fit
from hookfit_checkpoint import Checkpoint
from hookfit_distill import AdapterOff, Distill
from hookfit_recipes import Clip
from hookfit_schedulers import WarmupStableDecay
from hookfit_transformers import SavePretrained

MAX_TOKENS = 512


def train(arguments, tokenizer, data, val):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    plugins = [WarmupStableDecay(warmup=0.1, decay=0.3), Clip(1.0), SavePretrained(tokenizer)]
    plugins.append(Checkpoint(every_steps=4, monitor="val/loss", trainable_only=True))
    if arguments.keep:  # The same model, with its adapter off, is the teacher.
        plugins.append(Distill(AdapterOff(), temperature=1.0, alpha=arguments.keep))
    return fit(
        model.train(),
        data,
        val=val,
        val_every_steps=4,
        optimizer=torch.optim.AdamW(model.parameters(), lr=arguments.lr),
        steps=arguments.steps,
        run_dir=arguments.out,
        plugins=plugins,
        device="auto",
    )


def docstring_pairs() -> list[dict[str, str]]:
    pairs = []
    for module in map(importlib.import_module, ("math", "operator", "os", "shutil", "statistics")):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            line = (inspect.getdoc(function) or "").partition("\n")[0]
            if name[0] != "_" and line.endswith(".") and not line.startswith("Same as"):
                pairs.append({"prompt": f"What does {module.__name__}.{name} do?", "answer": line})
    return pairs


def read_pairs(path: Path | None) -> list[dict[str, str]]:
    """A plain text is an answer without a prompt."""
    if path is None:
        return docstring_pairs()
    try:
        lines = filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
        rows = ({"prompt": "", "answer": line} for line in lines)
        rows = rows if path.suffix == ".txt" else map(json.loads, lines)
        pairs = [{key: str.strip(row[key]) for key in ("prompt", "answer")} for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(
            f"{path} must be a .txt file, or JSON lines with prompt and answer: {error!r}"
        ) from None
    if len(pairs) < 10:
        raise SystemExit(f"{path} has {len(pairs)} lines. Name a file with 10 or more.")
    return pairs


def prompt_text(tokenizer, prompt: str) -> str:
    if not (prompt and tokenizer.chat_template):
        return prompt and f"{prompt}\n"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def encode(tokenizer, pair: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and the labels. A label of -100 is not scored."""
    texts = [prompt_text(tokenizer, pair["prompt"]), pair["answer"]]
    prompt, answer = tokenizer(texts, add_special_tokens=False)["input_ids"]
    answer.append(tokenizer.eos_token_id)
    tokens, labels = prompt + answer, [-100] * len(prompt) + answer
    return torch.tensor(tokens[:MAX_TOKENS]), torch.tensor(labels[:MAX_TOKENS])


def pad(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens, labels = (pad_sequence(each, True, -100) for each in zip(*samples, strict=True))
    mask = (tokens != -100).long()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def report(source: str, start: str, val: DataLoader) -> None:
    generate = pipeline("text-generation", source, dtype=torch.float32)
    options = {"max_new_tokens": 24, "do_sample": False, "add_special_tokens": False}
    reply = generate(start, return_full_text=False, **options)[0]["generated_text"]
    loss = evaluate(generate.model, val, progress=False)["loss"]
    print(f"{source} has a held-out loss of {loss:.4f}, and says: {reply}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--keep", type=float, default=0, help="how close to stay to the base, 0-1")
    arguments = parser.parse_args()

    pairs = read_pairs(arguments.data)
    random.Random(0).shuffle(pairs)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples, held_out = [encode(tokenizer, pair) for pair in pairs], len(pairs) // 10
    data = DataLoader(samples[held_out:], batch_size=4, shuffle=True, collate_fn=pad)
    val = DataLoader(samples[:held_out], batch_size=8, collate_fn=pad)

    train(arguments, tokenizer, data, val)

    start = prompt_text(tokenizer, pairs[0]["prompt"]) or pairs[0]["answer"].split()[0]
    print(pairs[0]["prompt"] or start)
    report(arguments.model, start, val)
    report(str(arguments.out / "pretrained"), start, val)


if __name__ == "__main__":
    main()
