"""A run of three epochs whose second one scores best."""

from pathlib import Path

import pytest
import torch
from plugins.transformers.models import batches

from hookfit import fit, hookimpl

FOLDER = Path("run/pretrained")


@hookimpl
def transform_record(record):
    return {**record, "val/score": float(record["epoch"] == 2)} if "val/loss" in record else None


def val_batch(name="llama"):
    return batches(name, count=1, seed=1)[0]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def train(model, *plugins, name="llama", **options):
    options = {"val": [val_batch(name)], "optimizer": sgd, "epochs": 3, **options}
    plugins = [transform_record, *plugins]
    return fit(model, batches(name), plugins=plugins, run_dir="run", progress=False, **options)


def best_loss(state):
    """The loss of the best epoch, which differs clearly from the others."""
    first, best, last = (record["val/loss"] for record in state.history)
    assert best not in (pytest.approx(first, rel=1e-5), pytest.approx(last, rel=1e-5))
    return pytest.approx(best, rel=1e-6)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
