"""Sharpness-aware minimization (SAM), as a plugin that replaces the optimizer step.

    python docs/examples/sam.py

The update uses the gradient at the worst point nearby. `closure()` recomputes it over all the
step's batches, so the plugin also works with `accumulate=`.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from hookfit import accuracy, fit, hookimpl


class SAM:
    """`radius` is how far away the worst point is. BatchNorm statistics see both passes."""

    def __init__(self, radius=0.05):
        self.radius = radius

    @hookimpl
    @torch.no_grad()
    def run_optimizer(self, state, closure):
        parameters = [p for p in state.model.parameters() if p.grad is not None]
        originals = [p.clone() for p in parameters]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            p += p.grad * (self.radius / (norm + 1e-12))
        try:
            closure()
        finally:  # A hook may skip the step from inside the closure.
            for p, original in zip(parameters, originals, strict=True):
                p.copy_(original)
        for optimizer in state.optimizers:
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    for name, plugins in (("SGD", []), ("SGD with SAM", [SAM(radius=0.2)])):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        state = fit(
            model,
            (images / 16, labels),
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
            val=0.3,
            metrics={"acc": accuracy},
            batch_size=64,
            epochs=arguments.epochs,
            plugins=plugins,
            progress=False,
        )
        print(f"{name}: accuracy {state.history[-1]['val/acc']:.3f}")


if __name__ == "__main__":
    main()
