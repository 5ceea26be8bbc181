import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from hookfit import UsageError, fit, hookimpl, init, snapshot, toolkit
from reference import make_batches, make_loader, make_model


@pytest.mark.parametrize("value", [True, "1", None, math.nan, math.inf, 0, -1.5, 1j])
def test_check_number_refuses(value):
    with pytest.raises(
        UsageError, match=r"Noise\(scale=.*\) is not allowed. Pass a number above 0"
    ):
        toolkit.check_number("scale", value, above=0, owner="Noise")


def test_check_number_returns_plain_numbers_and_names_its_bounds():
    assert type(toolkit.check_number("n", np.int64(3), whole=True)) is int
    assert type(toolkit.check_number("n", np.float32(0.5), at_least=0, below=1)) is float
    assert toolkit.check_number("n", math.inf, above=0, at_most=math.inf) == math.inf
    with pytest.raises(UsageError, match="Pass a whole number from 0 to below 2"):
        toolkit.check_number("n", 1.0, whole=True, at_least=0, below=2)


def test_check_listed_once():
    class Writer:
        def __init__(self, path):
            self.path = path

        @hookimpl
        def on_fit_setup(self, state):
            toolkit.check_listed_once(
                state, Writer, "Keep one.", where=lambda w: w.path == self.path
            )

    init(make_model(), plugins=[Writer("a"), Writer("b")])
    with pytest.raises(UsageError, match=r"Writer is listed twice\. Keep one\."):
        init(make_model(), plugins=[Writer("a"), Writer("a")])


def test_replace_file_leaves_the_old_file_after_an_error(tmp_path):
    path = tmp_path / "scores.txt"
    with toolkit.replace_file(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(KeyError), toolkit.replace_file(path) as temporary:
        temporary.write_text("half")
        raise KeyError
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_what_is_inside_a_loader():
    inner = make_loader().dataset
    inner.transforms = [np.random.default_rng(), random.SystemRandom()]
    subset = Subset(inner, [0, 1])
    loader = DataLoader(ConcatDataset([subset]), shuffle=True, generator=torch.Generator())
    parts = [loader, loader.sampler, loader.batch_sampler, loader.dataset, subset, inner]
    assert toolkit.data_parts(loader) == parts
    assert toolkit.find_inside({"a": [loader]}, DataLoader) == {".a.0": loader}
    assert set(toolkit.find_generators(loader).values()) == {
        loader.generator,
        inner.transforms[0],
    }
    assert [*toolkit.find_generators(loader, skip=[subset]).values()] == [loader.generator]


def test_names_without_compile():
    model = make_model()
    compiled = torch.compile(model, backend="eager")
    names = [toolkit.plain_name(name) for name, _ in nn.ModuleList([compiled]).named_parameters()]
    assert names == [name for name, _ in nn.ModuleList([model]).named_parameters()]
    assert toolkit.uncompiled(compiled) is model is toolkit.uncompiled(model)


def run(epochs, resume=None):
    return fit(make_model(), make_batches(4), epochs=epochs, resume=resume, progress=False)


def test_a_run_keeps_its_id_over_a_resume_and_no_other_has_it():
    first = run(1)
    assert run(2, snapshot(first)).run_id == first.run_id != run(1).run_id


def test_same_run_tells_runs_and_branches_apart():
    trunk = run(1)
    saved = snapshot(trunk)
    left, right = run(2, saved), run(2, saved)
    assert toolkit.same_run(left, trunk.history, run_id=trunk.run_id)
    assert toolkit.same_run(left, [{k: str(v) for k, v in each.items()} for each in left.history])
    assert not toolkit.same_run(left, right.history, run_id=right.run_id)
    assert not toolkit.same_run(left, run_id=run(1).run_id)
