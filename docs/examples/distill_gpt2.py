"""Distil DistilGPT2 into a smaller GPT-2 on a text file, with padded batches and accumulation.

    python docs/examples/distill_gpt2.py book.txt --out runs/student

Each paragraph is a sample, and a long one is several. The last tenth of them validates. The saved
student loads with `AutoModelForCausalLM.from_pretrained("runs/student")`.
"""

import argparse
import math
import re
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from hookfit import Record, evaluate, fit, hookimpl
from hookfit_distill import Distill


def read_samples(path: Path, tokenizer, length: int) -> list[torch.Tensor]:
    if not path.is_file():
        raise SystemExit(f"{path} is not a file. Name a text file in UTF-8.")
    samples: list[torch.Tensor] = []
    for paragraph in re.split(r"\n\s*\n", path.read_text(encoding="utf-8")):
        tokens = tokenizer(" ".join(paragraph.split()), verbose=False)["input_ids"]
        samples += [piece for piece in torch.tensor(tokens).split(length) if len(piece) > 1]
    if len(samples) < 10:
        raise SystemExit(f"{path} gives {len(samples)} samples. Name a text with 10 or more.")
    return samples


def pad(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = pad_sequence(samples, batch_first=True, padding_value=-100)
    mask = (labels != -100).long()
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}


@hookimpl
def transform_record(record: Record) -> dict | None:
    if "val/loss" not in record:
        return None
    return {**record, "val/perplexity": math.exp(record["val/loss"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--teacher", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/student"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a sample")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
    samples = read_samples(arguments.text, tokenizer, arguments.length)
    cut = len(samples) - len(samples) // 10
    train = DataLoader(samples[:cut], batch_size=2, shuffle=True, collate_fn=pad)
    val = DataLoader(samples[cut:], batch_size=2, collate_fn=pad)

    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=teacher.config.vocab_size,
        bos_token_id=teacher.config.bos_token_id,
        eos_token_id=teacher.config.eos_token_id,
        n_positions=arguments.length,
        n_embd=128,
        n_layer=2,
        n_head=4,
    )
    student = GPT2LMHeadModel(config)

    before = math.exp(evaluate(student, val, device="auto")["loss"])
    state = fit(
        student,
        train,
        val=val,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=2e-3),
        epochs=arguments.epochs,
        accumulate=2,
        plugins=[Distill(teacher), transform_record],
        device="auto",
    )
    print(f"Validation perplexity: {before:.1f} -> {state.history[-1]['val/perplexity']:.1f}")

    student.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    loaded = AutoModelForCausalLM.from_pretrained(arguments.out)
    again = math.exp(evaluate(loaded, val, device="auto")["loss"])
    print(f"Loaded from {arguments.out}: {again:.1f}")


if __name__ == "__main__":
    main()
