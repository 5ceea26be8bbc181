"""One script for one process or for many.

    python docs/examples/distributed.py
    torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py
    torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py --plugin fsdp

The batch is divided by the number of processes, so all three print the same scores. Start it
again with the same --run-dir and it goes on from its last checkpoint.
"""

import argparse
import os

import torch
from torch import nn

from hookfit import accuracy, evaluate, fit
from hookfit_checkpoint import Checkpoint


def spirals(count, seed):
    """Points on three arms of a spiral, and the arm of each."""
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (count,), generator=generator)
    radius = torch.rand(count, generator=generator)
    angle = 2.1 * arm + 4 * radius + 0.2 * torch.randn(count, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), arm


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plugin", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--run-dir")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    )
    shared = {
        "batch_size": 96 // int(os.environ.get("WORLD_SIZE", "1")),
        "metrics": {"acc": accuracy},
        "device": "auto",
    }
    state = fit(
        model,
        spirals(1000, seed=0),
        val=spirals(101, seed=1),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        epochs=arguments.epochs,
        run_dir=arguments.run_dir,
        plugins=[arguments.plugin, "csv", Checkpoint(every_minutes=10)],
        **shared,
    )
    scores = evaluate(model, spirals(333, seed=2), plugins=[arguments.plugin], **shared)
    if state.world.rank == 0:
        print(f"test loss {scores['loss']:.4f}, accuracy {scores['acc']:.4f}")


if __name__ == "__main__":
    main()
