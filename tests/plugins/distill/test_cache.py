"""The teacher runs once for each distinct input, and no answer is stale."""

import functools
import random
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import (
    Output,
    ResumeWarning,
    UsageError,
    finish,
    fit,
    hookimpl,
    init,
    snapshot,
    train_step,
)
from hookfit_distill import Distill, cache
from reference import StopAt, assert_same_weights, make_loader, make_model, make_tensors, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)


class Counted(nn.Module):
    """A teacher that counts the samples that it is asked about."""

    def __init__(self, seed=5):
        super().__init__()
        self.body, self.asked = make_model(seed), 0

    def forward(self, x):
        self.asked += len(x)
        return self.body(x)


def compare(data, more=(), options=None, limit=2**30, **arguments):
    """Train with a cache and without, to the same weights. Returns how often the teacher ran."""
    plain, cached = Counted(), Counted()
    plugins = [
        Distill(plain, **options or {}),
        Distill(cached, cache=True, cache_bytes=limit, **options or {}),
    ]
    states = [run(make_model(), data, epochs=3, plugins=[p, *more], **arguments) for p in plugins]
    assert_same_weights(states[0].model, states[1].model, atol=1e-5)
    return cached.asked


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize("options", [{}, {"features": {"1": "body.0", "0": "body.2"}}])
def test_once_for_each_input_across_shuffles(options, batch_size):
    assert compare(make_loader(20, batch_size, shuffle=True), options=options) == 20


def test_an_input_that_repeats_under_other_labels():
    x, y = make_tensors(20)
    assert compare((x[:5].repeat(4, 1), y), batch_size=8) == 5


def test_augmented_inputs_are_new_inputs():
    @hookimpl
    def transform_batch(batch):
        batch[0][::2] += torch.randn_like(batch[0][::2])
        return batch

    assert compare(make_loader(20), [transform_batch]) == 10 + 3 * 10


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
def test_augmenting_inside_forward_is_refused(draw):
    plugin = Distill(Counted(), cache=True, teacher_forward=lambda m, batch: m(batch[0] * draw()))
    with pytest.raises(UsageError, match=r"draws random numbers.*transform_batch"):
        run(make_model(), make_loader(), plugins=[plugin])


Pair = namedtuple("Pair", "x y")


@dataclass
class Batch:
    pair: Pair
    extra: dict


def test_everything_in_a_batch_is_part_of_the_input():
    def forward(model, batch):
        signs = torch.tensor([[1.0 if name == "a" else -1.0] for name in batch.extra["names"]])
        prediction = model(batch.pair.x * signs * batch.extra["scale"] + batch.extra["offset"])
        return Output(F.cross_entropy(prediction, batch.pair.y), prediction, batch.pair.y)

    pair, usual = (
        Pair(*make_tensors(4)),
        {"names": list("aaaa"), "scale": 1, "offset": torch.ones(6)},
    )
    changes = [{}, {"names": list("abab")}, {"scale": 2}, {"offset": torch.zeros(6)}]
    assert compare([Batch(pair, usual | each) for each in changes], forward=forward) == 14


def test_answers_of_mixed_dtypes_come_back_exactly():
    seen = []

    def loss(teacher_prediction, prediction, target):
        seen.append(teacher_prediction)
        return prediction.sum()

    def ask(model, batch):
        return model(batch[0]).bfloat16()

    teacher, (x, y) = make_model(5), make_tensors(4)
    plugin = Distill(teacher, loss=loss, teacher_forward=ask, features={"1": "1"}, cache=True)
    run(make_model(), [(x, y), (x.flip(0), y.flip(0))], plugins=[plugin])
    torch.testing.assert_close(seen, [ask(teacher, [x]), ask(teacher, [x]).flip(0)], rtol=0, atol=0)


def test_a_full_cache_keeps_what_it_has_and_says_so_once(capsys):
    assert compare(make_loader(20, shuffle=True), limit=1500) == 7 + 3 * 13
    assert capsys.readouterr().err.count("cache_bytes=") == 1


def test_the_limit_covers_all_that_the_cache_takes():
    plugin = Distill(Counted(), cache=True, cache_bytes=300_000)
    state = init(make_model(), optimizer=sgd, plugins=[plugin], steps=9, progress=False)
    state = train_step(state, make_tensors(1))
    tracemalloc.start()
    state = train_step(state, make_tensors(5000))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    finish(state)
    assert 150_000 < held < 300_000


class Rounding(Counted):
    """Its answers depend a little on the rest of the batch, as those of real kernels do."""

    def forward(self, x):
        return super().forward(x) * (1 + 1e-5 * x.sum())


def train(teacher, *more, cached=True, **options):
    plugins = [Distill(teacher, cache=cached), *more]
    return run(make_model(), make_loader(shuffle=True), epochs=3, plugins=plugins, **options)


@pytest.mark.parametrize("stop", [2, 5, 8])
def test_exact_resume(stop):
    teacher = Rounding()
    resumed = train(teacher, resume=snapshot(train(teacher, StopAt(stop))))
    assert teacher.asked == 20
    assert_same_weights(resumed.model, train(Rounding()).model)


def test_another_teacher_does_not_get_the_saved_answers():
    saved, other = snapshot(train(Counted(), StopAt(5))), Counted(seed=6)
    with pytest.warns(ResumeWarning, match="teacher or features= has changed"):
        train(other, resume=saved)
    assert other.asked == 20


def test_a_resume_that_may_be_inexact_warns(monkeypatch):
    with pytest.warns(ResumeWarning, match="cache= has changed"):
        train(Counted(), cached=False, resume=train(Counted(), StopAt(5)))
    monkeypatch.setattr(cache, "SAVED_BYTES", 1000)
    with pytest.warns(ResumeWarning, match="was not saved"):
        train(Counted(), resume=train(Counted(), StopAt(5)))


def test_what_cannot_be_split_into_samples():
    x, y = make_tensors(4)
    plugin = Distill(Counted(), cache=True, teacher_forward=lambda m, batch: m(batch[0]).T)
    with pytest.raises(UsageError, match=r"shaped \(3, 4\), not \(4, ...\)"):
        run(make_model(), [(x, y)], plugins=[plugin])
    with pytest.raises(UsageError, match=r"batch\[0\], a SimpleNamespace.*cache=False"):
        run(make_model(), [(SimpleNamespace(x=x), y)], plugins=[plugin])
