"""One plugin declares a hook of its own, and another implements it.

    python docs/examples/custom_hook.py

`WatchBest` knows when a score is the best so far, and `KeepWeights` knows what to do about it.
Neither imports the other. The new hook is checked and ordered like the engine's own.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from hookfit import Monitor, evaluate, fit, get_weights, hookimpl, hookspec, set_weights


class BestHooks:
    @hookspec
    def on_new_best(self, state, value):
        """The watched value is the best so far, and `state.model` is what scored it."""


class WatchBest:
    hookspecs = BestHooks

    def __init__(self, monitor="val/loss", mode=None):
        self.monitor = Monitor(monitor, mode)

    @hookimpl
    def on_fit_setup(self, state):
        self.monitor.check(state)
        self.best = None

    @hookimpl
    def on_record(self, state, record):
        value = self.monitor.read(state, record)
        if value is not None and self.monitor.improves(value, self.best):
            self.best = value
            state.hooks.on_new_best(state=state, value=value)

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, saved):
        self.best = saved["best"]


class KeepWeights:
    @hookimpl
    def on_fit_setup(self):
        self.epoch = self.weights = None

    @hookimpl
    def on_new_best(self, state):
        self.epoch = state.epoch
        self.weights = {name: value.clone() for name, value in get_weights(state.model).items()}

    def state_dict(self):
        return {"epoch": self.epoch, "weights": self.weights}

    def load_state_dict(self, saved):
        self.epoch, self.weights = saved["epoch"], saved["weights"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    data, val = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    kept = KeepWeights()
    fit(
        model,
        data,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
        val=val,
        batch_size=64,
        epochs=arguments.epochs,
        plugins=[WatchBest(), kept],
    )
    set_weights(model, kept.weights)
    loss = evaluate(model, val, batch_size=64)["loss"]
    print(f"The weights of epoch {kept.epoch} are back, with a validation loss of {loss:.4f}")


if __name__ == "__main__":
    main()
