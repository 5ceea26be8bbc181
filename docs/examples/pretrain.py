"""Pre-train a small language model on an endless stream under FSDP, through a kill.

    torchrun --standalone --nproc-per-node 2 docs/examples/pretrain.py --run-dir runs/unbroken
    torchrun --standalone --nproc-per-node 2 --max-restarts 1 docs/examples/pretrain.py \
        --run-dir runs/killed --kill-at 170

In the second run a process gets SIGKILL at step 170. torchrun starts all of them again, they go on
from the last sharded checkpoint, and the run prints the same last line as the first.
The text is the source of Python's standard library, or the files that --files matches.
"""

import argparse
import glob
import os
import random
import signal
import sysconfig
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from hookfit import fit, hookimpl
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_distributed import FSDP
from hookfit_recipes import Clip
from hookfit_schedulers import WarmupCosine

CONTEXT, ROWS = 64, 16


class Stream:
    """Endless batches of bytes from random places in the files. Its state is its position."""

    def __init__(self, files, seed):
        self.files, self.seed, self.position = files, seed, 0
        self.sizes = [os.path.getsize(file) for file in files]

    def __iter__(self):
        while True:
            chance = random.Random(f"{self.seed} {self.position}")
            self.position += 1
            rows = torch.tensor([self.read_row(chance) for _ in range(ROWS)])
            yield rows[:, :-1], rows[:, 1:]

    def read_row(self, chance):
        (index,) = chance.choices(range(len(self.files)), self.sizes)
        with open(self.files[index], "rb") as file:
            file.seek(chance.randrange(self.sizes[index] - CONTEXT))
            return list(file.read(CONTEXT + 1))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


class ByteModel(nn.Module):
    def __init__(self, width, depth=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def next_byte_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", default=f"{sysconfig.get_path('stdlib')}/*.py")
    parser.add_argument("--run-dir", type=Path, default="runs/pretrain")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--kill-at", type=int, help="the step, in a run that has not resumed")
    arguments = parser.parse_args()

    @hookimpl
    def on_step_end(state):
        is_last_rank = state.world.rank == state.world.size - 1
        if state.step == arguments.kill_at and is_last_rank and not state.resumed:
            os.kill(os.getpid(), signal.SIGKILL)

    files = [file for file in sorted(glob.glob(arguments.files)) if os.path.getsize(file) > CONTEXT]
    held_out = iter(Stream(files[::10], seed="val"))
    torch.manual_seed(0)
    checkpoint = Checkpoint(every_steps=arguments.save_every, sharded=True, background=True)
    state = fit(
        ByteModel(arguments.width),
        # Each process draws its own batches, so the plugin is told not to deal them out.
        Stream([file for file in files if file not in files[::10]], os.environ.get("RANK", "0")),
        val=[next(held_out) for _ in range(4)],
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        loss=next_byte_loss,
        steps=arguments.steps,
        val_every_steps=100,
        run_dir=arguments.run_dir,
        device="auto",
        plugins=[
            FSDP(nn.TransformerEncoderLayer, shard={"train": False}),
            WarmupCosine(0.05),
            Clip(1.0),
            "csv",
            checkpoint,
            on_step_end,
        ],
    )

    if state.world.rank == 0:
        plain = ByteModel(arguments.width)
        load_weights(plain, checkpoint.last)  # One process reads all the shards.
        checksum = zlib.crc32(repr([each.tolist() for each in plain.parameters()]).encode())
        print(f"val loss {state.history[-1]['val/loss']:.4f}, weights {checksum:08x}")


if __name__ == "__main__":
    main()
