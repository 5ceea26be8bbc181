"""Small runs, and the tables that the commands print about them."""

import json
import re
from pathlib import Path

import torch

from hookfit import accuracy, fit, hookimpl
from hookfit.toolkit import run_command
from reference import make_batches, make_model

DATA = make_batches(4, 4, 4, 4)


def train(run_dir="run", *plugins, lr=0.1, info=("run-info",), **options):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=lr)

    defaults = {"epochs": 2, "val": DATA[:1], "optimizer": sgd, "metrics": {"acc": accuracy}}
    options = {**defaults, "progress": False, **options}
    return fit(make_model(), DATA, plugins=[*info, *plugins], run_dir=run_dir, **options)


def scripted(key, *values):
    """A plugin that sets `key` to one value after another, epoch by epoch."""

    @hookimpl
    def transform_record(record):
        return {**record, key: values[record["epoch"] - 1]}

    return transform_record


def stored(path="run/run.json"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(path).read_text(encoding="utf-8"), parse_constant=refuse)


def edit(path, **changes):
    Path(path).write_text(json.dumps(stored(path) | changes), encoding="utf-8")


def table(capsys, *words):
    """The columns that a command prints, by their titles, and what it says on standard error."""
    capsys.readouterr()
    assert run_command(words) == 0
    out, err = capsys.readouterr()
    header, *rows = (re.split("  +", line) for line in out.splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True)), err


def refusal(capsys, *words):
    capsys.readouterr()
    assert run_command(words) == 1
    return capsys.readouterr().err
