"""Train an embedding model on in-batch negatives, at a batch larger than memory holds.

    python docs/examples/embeddings.py
    torchrun --standalone --nproc-per-node 2 docs/examples/embeddings.py

MicroBatch sends 32 rows at a time through the model, and the loss still compares all 256 pairs.
Two processes take half of each batch and use each other's negatives, so they print the same score.
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import distributed, nn

from hookfit import fit
from hookfit_speed import MicroBatch

BATCH = 256


def pairs(count, seed):
    """Two noisy views of each point. Only the first 8 of the 32 numbers are shared."""
    generator = torch.Generator().manual_seed(seed)
    views = torch.randn(2, count, 32, generator=generator)
    views[..., :8] = 0.1 * views[..., :8] + torch.randn(count, 8, generator=generator)
    return views[0], views[1]


class Gather(torch.autograd.Function):
    """The rows of all processes. Gradients flow back to the process that made each row."""

    @staticmethod
    def forward(context, rows):
        parts = [torch.empty_like(rows) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context, gradient):
        distributed.all_reduce(gradient := gradient.contiguous().clone())
        return gradient.chunk(distributed.get_world_size())[distributed.get_rank()]


def forward(model, batch):
    queries, keys = (F.normalize(model(view)) for view in batch)
    first = 0
    if distributed.is_initialized():
        first, keys = distributed.get_rank() * len(keys), Gather.apply(keys)
    answers = torch.arange(first, first + len(queries), device=queries.device)
    return F.cross_entropy(queries @ keys.T / 0.1, answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--piece", type=int, default=32, help="The most rows that fit in memory.")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 16))
    state = fit(
        model,
        pairs(8 * BATCH, seed=0),
        batch_size=BATCH // int(os.environ.get("WORLD_SIZE", "1")),
        forward=forward,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.2),
        epochs=arguments.epochs,
        plugins=["ddp", MicroBatch(arguments.piece)],
    )
    queries, keys = (F.normalize(model(view)) for view in pairs(BATCH, seed=1))
    found = ((queries @ keys.T).argmax(1) == torch.arange(BATCH)).float().mean()
    if state.world.rank == 0:
        print(f"loss {state.history[-1]['train/loss']:.4f}, found {found:.3f} of the partners")


if __name__ == "__main__":
    main()
