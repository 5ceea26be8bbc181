"""Fine-tune a pretrained Transformers model to classify sentences.

    python docs/examples/finetune.py [--model NAME_OR_FOLDER] [--csv FILE]

The model takes a padded batch as keyword arguments and returns its own loss, so `fit` needs
neither `loss=` nor `forward=`. Without a file, the task is to tell which package of Python's
standard library the first line of a docstring comes from.
"""

import argparse
import ast
import csv
import random
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

from hookfit import accuracy, evaluate, fit
from hookfit_recipes import Clip
from hookfit_schedulers import Schedule


def docstring_lines():
    labels = {}
    for package in ("asyncio", "email", "logging", "unittest"):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    labels[text.splitlines()[0]] = package
    return list(labels.items())


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def make_loader(rows, names, tokenizer, shuffle=False):
    samples = [
        {**tokenizer(text, truncation=True, max_length=64), "labels": names.index(label)}
        for text, label in rows
    ]
    return DataLoader(samples, 16, shuffle, collate_fn=DataCollatorWithPadding(tokenizer))


def warm_up_and_decay(optimizer, total_steps):
    return get_linear_schedule_with_warmup(optimizer, total_steps // 10, total_steps)


def train(model, loader, val_loader, epochs):
    return fit(
        model,
        loader,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        val=val_loader,
        metrics={"acc": accuracy},
        epochs=epochs,
        plugins=[Clip(1.0), Schedule(warm_up_and_decay)],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--csv", help="a file with the columns text and label")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="runs/finetune", help="where the model is saved")
    arguments = parser.parse_args()

    rows = read_csv(arguments.csv) if arguments.csv else docstring_lines()
    random.Random(0).shuffle(rows)
    names, cut = sorted({label for _, label in rows}), len(rows) * 4 // 5
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, id2label=dict(enumerate(names))
    )
    loader = make_loader(rows[:cut], names, tokenizer, shuffle=True)
    val_loader = make_loader(rows[cut:], names, tokenizer)

    before = evaluate(model, val_loader, metrics={"acc": accuracy})["acc"]
    after = train(model, loader, val_loader, arguments.epochs).history[-1]["val/acc"]
    print(f"Accuracy on {len(rows) - cut} sentences: {before:.3f} before, {after:.3f} after")
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
