"""A GAN whose two optimizers take turns on each batch.

    python docs/examples/gan.py

One object is both `forward=` and a plugin. The engine computes the discriminator's gradients.
The plugin replaces `run_optimizer`: it steps the discriminator, has `closure()` compute the
generator's gradients against the new discriminator, and steps the generator.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn

from hookfit import fit, hookimpl

NOISE = 8


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = mlp(NOISE, 2)
        self.discriminator = mlp(2, 1)

    def sample(self, count, device=None):
        return self.generator(torch.randn(count, NOISE, device=device))


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class TakeTurns:
    """`train/loss` is the discriminator's loss, and `train/generator` the generator's."""

    def __init__(self):
        self.generators_turn = False

    def __call__(self, model, batch):
        (real,) = batch
        fake = model.sample(len(real), real.device)
        if self.generators_turn:
            return F.softplus(-model.discriminator(fake)).mean()
        missed = F.softplus(-model.discriminator(real)).mean()
        fooled = F.softplus(model.discriminator(fake.detach())).mean()
        return missed + fooled

    @hookimpl
    def run_optimizer(self, state, closure):
        for_discriminator, for_generator = state.optimizers
        for_discriminator.step()
        self.generators_turn = True
        try:
            state.log("generator", closure())
        finally:
            self.generators_turn = False
        for_generator.step()


def train(model, points, epochs):
    turns = TakeTurns()
    optimizers = [
        torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.5, 0.999))
        for part in (model.discriminator, model.generator)
    ]
    return fit(
        model,
        points,
        forward=turns,
        optimizer=optimizers,
        batch_size=128,
        epochs=epochs,
        plugins=[turns],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    angles = torch.rand(8192) * 2 * math.pi
    ring = torch.stack([angles.cos(), angles.sin()], dim=1) * (2 + 0.1 * torch.randn(8192, 1))
    model = GAN()
    train(model, ring, arguments.epochs)
    with torch.no_grad():
        for name, points in (("Real", ring), ("Generated", model.sample(8192))):
            radii = points.norm(dim=1)
            print(f"{name} points: radius {radii.mean():.2f}, deviation {radii.std():.2f}")


if __name__ == "__main__":
    main()
