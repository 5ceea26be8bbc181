"""A search with Optuna, in which a plugin ends the trials that fall behind.

    python docs/examples/optuna_pruning.py

`TrialPruned` passes through `fit` like any error: the other plugins are told, and clean up.
"""

import argparse

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

from hookfit import accuracy, fit, hookimpl


class Prune:
    def __init__(self, trial, key):
        self.trial, self.key = trial, key

    @hookimpl
    def on_record(self, record):
        if record["kind"] == "epoch":
            self.trial.report(record[self.key], record["epoch"])
            if self.trial.should_prune():
                raise optuna.TrialPruned


def objective(trial, data, val, epochs):
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    width = trial.suggest_int("width", 8, 128, log=True)
    torch.manual_seed(trial.number)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    state = fit(
        model,
        data,
        optimizer=torch.optim.Adam(model.parameters(), lr=lr),
        val=val,
        metrics={"acc": accuracy},
        batch_size=64,
        epochs=epochs,
        plugins=[Prune(trial, "val/acc")],
        progress=False,
    )
    return state.history[-1]["val/acc"]


def make_study():
    return optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    data, val = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])
    study = make_study()
    study.optimize(lambda trial: objective(trial, data, val, arguments.epochs), arguments.trials)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}; {pruned} trials pruned")


if __name__ == "__main__":
    main()
