"""Wherever a value lives and whoever changes it, nothing changes the weights in silence."""

import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hookfit import fit, hookimpl, snapshot
from reference import StopAt, make_batches, make_tensors, sgd

SHARED = None  # The global of the home "global".
VAL = make_batches(4, 4, 4, seed=3)


# Each kind gives a new value of some size, the value after one change, and a number that it holds.


def _bump(value, index):
    value[index] += 1
    return value


def _bump_data(value, index):
    value.data[index] += 1
    return value


def _pushed(queue, index):
    queue.append(queue[-1] + 1)
    return queue


def _draw(generator, index):
    is_torch = isinstance(generator, torch.Generator)
    return float(torch.rand((), generator=generator) if is_torch else generator.random())


def _at(value, index):
    return float(value[index])


def _same(value, index):
    return value


KINDS = {
    "int": (lambda n: 0, lambda v, i: v + 1, lambda v, i: v),
    "int that cycles": (lambda n: 0, lambda v, i: (v + 1) % 4, lambda v, i: v),
    "float": (lambda n: 1.0, lambda v, i: v * 1.1, lambda v, i: v),
    "flag": (lambda n: False, lambda v, i: not v, lambda v, i: float(v)),
    "text": (lambda n: "", lambda v, i: v + "a", lambda v, i: len(v)),
    "NumPy scalar": (
        lambda n: np.float32(1),
        lambda v, i: v * np.float32(1.1),
        lambda v, i: float(v),
    ),
    "from None": (
        lambda n: None,
        lambda v, i: torch.ones(2) + (0 if v is None else v),
        lambda v, i: 0 if v is None else float(v[0]),
    ),
    "tensor, replaced": (torch.zeros, lambda v, i: v + 1, _at),
    "tensor, in place": (torch.zeros, _bump, _at),
    "tensor, through data": (torch.zeros, _bump_data, _at),
    "array, replaced": (np.zeros, lambda v, i: v + 1, _at),
    "array, in place": (np.zeros, _bump, _at),
    "list": (lambda n: [0.0] * n, _bump, _at),
    "tuple": (
        lambda n: (0, torch.zeros(1)),
        lambda v, i: (v[0] + 1, v[1] + 1),
        lambda v, i: v[0] + float(v[1]),
    ),
    "dict": (lambda n: dict.fromkeys(range(n), 0), _bump, _at),
    "deque": (lambda n: deque([0, 0], 2), _pushed, lambda v, i: v[0] + v[1]),
    "torch generator": (lambda n: torch.Generator().manual_seed(0), _same, _draw),
    "Python generator": (lambda n: random.Random(0), _same, _draw),
    "NumPy generator": (lambda n: np.random.default_rng(0), _same, _draw),
    "object": (lambda n: range(0), lambda v, i: range(len(v) + 1), lambda v, i: len(v)),
}


class Slotted:
    __slots__ = ("value",)


class Home:
    """Gives `get` and `set` for one value, kept in one of the ways that programs do."""

    @staticmethod
    def attribute(value):
        box = SimpleNamespace(value=value)
        return lambda: box.value, lambda new: setattr(box, "value", new)

    @staticmethod
    def slot(value):
        box = Slotted()
        box.value = value
        return lambda: box.value, lambda new: setattr(box, "value", new)

    @staticmethod
    def class_attribute(value):
        kind = type("Settings", (), {"value": value, "__module__": __name__})
        return lambda: kind.value, lambda new: setattr(kind, "value", new)

    @staticmethod
    def nested(value):
        inner = [*({"other": n} for n in range(70)), {("key", 1): None, "value": value}]
        outer = inner
        for _ in range(6):
            outer = {"in": (SimpleNamespace(on=[outer]),)}

        def found():
            level = outer
            for _ in range(6):
                level = level["in"][0].on[0]
            return level[70]

        return lambda: found()["value"], lambda new: found().update(value=new)

    @staticmethod
    def closure(value):
        def put(new):
            nonlocal value
            value = new

        return lambda: value, put

    @staticmethod
    def global_(value):
        def put(new):
            global SHARED
            SHARED = new

        put(value)
        return lambda: SHARED, put


HOMES = ["attribute", "slot", "class_attribute", "nested", "closure", "global_"]
CHANGERS = ["model", "loss", "forward", "dataset", "on_step_end", "on_epoch_start"]
CHANGERS += ["on_epoch_end", "hook for the dataset"]


def draw_case(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 300, 300, 70_000])
    kind, home, changer = rng.choice(list(KINDS)), rng.choice(HOMES), rng.choice(CHANGERS)
    if "generator" in kind and changer not in ("model", "loss", "forward", "dataset"):
        changer = "transform_batch"  # Reading a generator is what changes it.
    if changer == "dataset" or kind == "dict":
        size = min(size, 300)
    return kind, home, changer, size, rng.randrange(size), rng.randrange(1, 11)


def build(kind, home, changer, size, index):
    new, change, read = KINDS[kind]
    get, put = getattr(Home, home)(new(size))

    def step(who):
        if who == changer:
            put(change(get(), index))

    def number(who):
        step(who)
        readers = {"hook for the dataset": "dataset"} | dict.fromkeys(CHANGERS[4:7], "model")
        return read(get(), index) % 7 / 9 if who == readers.get(changer, changer) else 0

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x + number("model"))

    class Samples(Dataset):
        x, y = make_tensors(16)

        def __len__(self):
            return 16

        def __getitem__(self, at):
            return self.x[at] + number("dataset"), self.y[at]

    class Plugin:
        @hookimpl
        def on_step_end(self):
            step("on_step_end")
            step("hook for the dataset")

        @hookimpl
        def on_epoch_start(self):
            step("on_epoch_start")

        @hookimpl
        def on_epoch_end(self):
            step("on_epoch_end")

        @hookimpl
        def transform_batch(self, batch):
            return batch[0] + number("transform_batch"), batch[1]

    def loss(scores, target):
        return F.cross_entropy(scores * (1 + number("loss")), target)

    def forward(model, batch):
        return F.cross_entropy(model(batch[0] + number("forward")), batch[1])

    torch.manual_seed(0)
    objective = {"forward": forward} if changer == "forward" else {"loss": loss}
    data = DataLoader(Samples(), 4, shuffle=True)
    if "dataset" not in changer:
        data = make_batches(4, 4, 4, 4)
    return {"model": Model(6, 3), "data": data, "plugins": [Plugin()], **objective}


def train(case, *plugins, **options):
    program = build(*case[:5])
    program["plugins"] += plugins
    if options.pop("validates", False):
        options |= {"val": program["data"] if case[2] == "dataset" else VAL, "val_every_steps": 3}
    return fit(**program, optimizer=sgd, epochs=3, progress=False, **options)


class FailsOnce:
    """Every third step runs out of memory after its forward pass, and is tried again."""

    reports_only, fails = True, False

    @hookimpl
    def run_gradients(self, state, compute):
        self.fails = state.step % 3 == 1
        while compute(lambda batch: [batch]):
            pass

    @hookimpl(wrapper=True)
    def run_backward(self):
        if self.fails:
            self.fails = False
            raise torch.OutOfMemoryError
        return (yield)


@pytest.mark.parametrize("seed", range(120))
def test_validation_a_retry_and_a_resume_leave_the_weights_as_they_would_be(seed):
    case = draw_case(seed)
    expected = train(case).model.weight
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*bit-identical")
        assert torch.equal(train(case, FailsOnce()).model.weight, expected), case
        stopped = snapshot(train(case, StopAt(case[5]), validates=True))
        resumed = train(case, resume=stopped, validates=True)
    # No snapshot can hold the object. The flag may be as it began, unlike for the last batch.
    if case[0] == "object" or (case[0], case[2]) == ("flag", "hook for the dataset"):
        assert resumed.inexact or torch.equal(resumed.model.weight, expected), case
        resumed = train(case, validates=True)
    assert torch.equal(resumed.model.weight, expected) and not resumed.inexact, case
