"""A character LSTM that carries its hidden state from batch to batch, and resumes exactly.

    python docs/examples/recurrent_lm.py [--text FILE]

Press Ctrl-C and run it again: it ends with the weights of an unbroken run. The hidden state is in
the checkpoint because the `forward=` object has `state_dict` and `load_state_dict`.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from hookfit import fit, hookimpl


class CharacterLSTM(nn.Module):
    def __init__(self, characters, width=128):
        super().__init__()
        self.embed = nn.Embedding(characters, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, characters)

    def forward(self, tokens, hidden):
        features, hidden = self.lstm(self.embed(tokens), hidden)
        return self.head(self.dropout(features)), hidden


class CarryHidden:
    """Starts each batch from where the one before ended. Validation has a state of its own."""

    def __init__(self):
        self.hidden = {"train": None, "val": None}

    def __call__(self, model, batch):
        inputs, targets, first = batch
        split = "train" if model.training else "val"
        # What load_state_dict receives is on the CPU.
        hidden = None if first else [part.to(inputs.device) for part in self.hidden[split]]
        logits, hidden = model(inputs, hidden)
        self.hidden[split] = [part.detach() for part in hidden]
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def state_dict(self):
        return {"hidden": self.hidden["train"]}

    def load_state_dict(self, saved):
        self.hidden["train"] = saved["hidden"]


def in_order(tokens, rows=32, length=64):
    """Batches of (inputs, targets, first), in which each row continues that of the batch before."""
    table = tokens[: len(tokens) // rows * rows].view(rows, -1)
    pieces = zip(table[:, :-1].split(length, 1), table[:, 1:].split(length, 1), strict=True)
    return [(inputs, targets, index == 0) for index, (inputs, targets) in enumerate(pieces)]


@hookimpl
def transform_record(record):
    if "val/loss" in record:
        return {**record, "val/perplexity": math.exp(record["val/loss"])}


def train(model, batches, val_batches, plugins=(), **options):
    return fit(
        model,
        batches,
        forward=CarryHidden(),
        weight=lambda batch: batch[1].numel(),  # A mean over characters: the last batch is short.
        optimizer=torch.optim.Adam(model.parameters(), lr=5e-3),
        val=val_batches,
        plugins=[transform_record, *plugins],
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the help topics that Python ships")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--run-dir", default="runs/recurrent_lm")
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8") if arguments.text else "".join(topics.values())
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([numbers[character] for character in text])
    cut = len(tokens) * 9 // 10
    if len(tokens) - cut < 64:
        parser.error("the text needs at least 640 characters")

    torch.manual_seed(0)
    state = train(
        CharacterLSTM(len(numbers)),
        in_order(tokens[:cut]),
        in_order(tokens[cut:]),
        plugins=["checkpoint"],
        epochs=arguments.epochs,
        run_dir=arguments.run_dir,
    )
    print(f"Perplexity: {state.history[-1]['val/perplexity']:.2f} a character")


if __name__ == "__main__":
    main()
