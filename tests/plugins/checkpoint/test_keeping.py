"""A resume deletes nothing that was saved to be kept, unless the caller now asks for it."""

import json
from pathlib import Path

import pytest

from hookfit import fit
from hookfit_checkpoint import Checkpoint, manifest
from reference import make_batches, make_model


def kept_after(epochs, **options):
    data, plugins = make_batches(4), [Checkpoint(**options)]
    fit(make_model(), data, epochs=epochs, plugins=plugins, run_dir="run", progress=False)
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("first", "then", "kept"),
    [
        ({"keep": None}, {}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 4}, {}, [4, 5, 6, 7]),
        ({"keep": None}, {"keep": 2}, [6, 7]),
        ({}, {}, [6, 7]),
    ],
)
def test_a_count_that_is_not_passed_is_that_of_the_saved_run(first, then, kept):
    kept_after(5, **first)
    kept_after(6, **then)
    assert kept_after(7) == kept


def test_the_best_ones_stay_too(capsys):
    worst = {"monitor": "train/loss", "mode": "max"}
    assert kept_after(6, keep_best=3, **worst) == [1, 2, 3, 5, 6]
    assert kept_after(7) == [1, 2, 3, 6, 7]
    assert "goes on with the saved run's keep_best=3" in capsys.readouterr().err
    assert kept_after(8, keep_best=1) == [1, 7, 8]


@pytest.mark.parametrize(("keep", "kept"), [(None, [1, 2, 3, 4, 7, 8]), (2, [7, 8])])
def test_checkpoints_from_before_the_count_was_stored(keep, kept):
    kept_after(4, keep=keep)
    for path in Path("run").rglob("manifest.json"):
        fields = json.loads(path.read_text())
        old = fields.keys() - {"crc32", "keep", "keep_best", "history"}
        manifest.write(path.parent, {key: fields[key] for key in old})
    kept_after(6)
    assert kept_after(8) == kept
