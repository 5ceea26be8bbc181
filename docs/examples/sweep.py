"""A sweep over the settings in a YAML file, compared in a table and in a plot.

    python docs/examples/sweep.py [docs/examples/sweep.yaml]

Each run gets a folder under `runs/sweep`. Afterwards the folders are all that is needed:

    hookfit runs runs/sweep --sort best/val/acc
"""

import argparse
import itertools
import re
from pathlib import Path

import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn

from hookfit import accuracy, fit, plugin
from hookfit.toolkit import run_command
from hookfit_plot import plot_history
from hookfit_runs import load_runs


class Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number. PyYAML alone takes it for text."""


Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[\d.]+[eE][-+]?\d+$"), None)


def combinations(grid):
    """{"lr": [1, 2], "width": [8]} gives {"lr": 1, "width": 8} and {"lr": 2, "width": 8}."""
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def train(config, plugins, data, run_dir):
    torch.manual_seed(config["seed"])
    width = config["width"]
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(width, 10)
    )
    fit(
        model,
        data,
        optimizer=torch.optim.Adam(model.parameters(), lr=config["lr"]),
        val=0.2,
        metrics={"acc": accuracy},
        batch_size=config["batch_size"],
        epochs=config["epochs"],
        plugins=[plugin(name, **(options or {})) for name, options in plugins.items()],
        config=config,
        run_dir=run_dir,
        progress=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--folder", type=Path, default=Path("runs/sweep"))
    arguments = parser.parse_args()
    sweep, folder = yaml.load(arguments.file.read_bytes(), Loader), arguments.folder

    images, labels = load_digits(return_X_y=True)
    for choice in combinations(sweep["grid"]):
        name = "_".join(f"{key}-{value}" for key, value in choice.items())
        train(sweep["base"] | choice, sweep["plugins"], (images / 16, labels), folder / name)

    run_command(["runs", str(folder), "--sort", "best/val/acc"])  # The same as `hookfit runs`.
    print(load_runs(folder).groupby("config.lr")["best/val/acc"].mean().to_string())
    plot_history(folder, folder / "sweep.png", keys="val/*", monitor="val/acc", mode="max")
    print(f"The curves are in {folder / 'sweep.png'}.")


if __name__ == "__main__":
    main()
