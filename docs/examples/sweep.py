"""A sweep over the settings in a YAML file, compared in a table and in a plot.

    python docs/examples/sweep.py [docs/examples/sweep.yaml]

Each run gets a folder under `runs/sweep`. Afterwards the folders are all that is needed:

    hookfit runs runs/sweep --sort best/val/acc
"""

import argparse
import itertools
import re
import sys
from pathlib import Path

import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn

from hookfit import accuracy, fit, plugin
from hookfit.toolkit import run_command
from hookfit_plot import plot_history
from hookfit_runs import load_runs

SETTINGS = ("seed", "epochs", "batch_size", "lr", "width", "dropout")  # What `train` needs.


class Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number. PyYAML alone takes it for text."""


Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[\d.]+[eE][-+]?\d+$"), None)


def read_sweep(path):
    """The file's base, grid and plugins. A mistake in it ends the program, before any training."""
    try:
        sweep = yaml.load(path.read_bytes(), Loader)
    except (OSError, yaml.YAMLError) as error:
        sys.exit(f"{path} cannot be read: {error}")
    if not isinstance(sweep, dict):
        sys.exit(f"{path} is empty or has no sections. It needs base:, grid: and plugins:.")
    for section in ("base", "grid", "plugins"):
        if not isinstance(sweep.get(section), dict):
            sys.exit(f"{path} needs a section {section}:, with lines of the form name: value.")
    for name, values in sweep["grid"].items():
        if not isinstance(values, list) or not values:
            sys.exit(f"{path} has {values!r} for {name!r} in its grid. Give a list, like [1, 2].")
    for name in SETTINGS:
        if name not in sweep["base"] | sweep["grid"]:
            sys.exit(f"{path} lacks the setting {name!r}. Add it to base or to grid.")
        for value in sweep["grid"].get(name, [sweep["base"].get(name)]):
            if type(value) not in (int, float):
                sys.exit(f"{path} has {value!r} for {name!r}. Give a number.")
    # The table and the plot are made from these two plugins' files.
    needed = {"csv": {}, "run-info": {"monitor": "val/acc", "mode": "max"}}
    return sweep["base"], sweep["grid"], sweep["plugins"] | needed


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
    base, grid, plugins = read_sweep(arguments.file)
    folder = arguments.folder

    images, labels = load_digits(return_X_y=True)
    for choice in combinations(grid):
        name = "_".join(f"{key}-{value}" for key, value in choice.items())
        train(base | choice, plugins, (images / 16, labels), folder / name)

    run_command(["runs", str(folder), "--sort", "best/val/acc"])  # The same as `hookfit runs`.
    print(load_runs(folder).groupby("config.lr")["best/val/acc"].mean().to_string())
    plot_history(folder, folder / "sweep.png", keys="val/*", monitor="val/acc", mode="max")
    print(f"The curves are in {folder / 'sweep.png'}.")


if __name__ == "__main__":
    main()
