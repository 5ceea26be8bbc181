"""K-fold cross-validation, with one list of plugins for every fold.

    python docs/examples/kfold.py

A plugin resets itself when a fit starts, so the schedule starts again and one fold's best score
never stops the next. Only the model and the folder are new.
"""

import argparse
import statistics

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn

from hookfit import accuracy, fit
from hookfit_csv import CSV
from hookfit_recipes import EarlyStop
from hookfit_schedulers import Schedule


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def cross_validate(images, labels, folds, epochs):
    """The final State of each fold."""
    plugins = [
        Schedule(torch.optim.lr_scheduler.ExponentialLR, interval="epoch", gamma=0.95),
        EarlyStop("val/loss", patience=3),
        CSV(),
    ]
    splits = StratifiedKFold(folds, shuffle=True, random_state=0).split(images, labels)
    for fold, (kept, held) in enumerate(splits, 1):
        torch.manual_seed(fold)
        yield fit(
            make_model(),
            (images[kept], labels[kept]),
            optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.02),
            val=(images[held], labels[held]),
            metrics={"acc": accuracy},
            batch_size=64,
            epochs=epochs,
            plugins=plugins,
            run_dir=f"runs/kfold/{fold}",
            progress=False,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=40)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    scores = []
    for state in cross_validate(images / 16, labels, arguments.folds, arguments.epochs):
        scores.append(state.history[-1]["val/acc"])
        print(f"Fold {len(scores)}: accuracy {scores[-1]:.3f} after {state.epoch} epochs")
    print(f"Mean {statistics.mean(scores):.3f}, deviation {statistics.stdev(scores):.3f}")


if __name__ == "__main__":
    main()
