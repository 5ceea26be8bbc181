"""The hand-written loop that hookfit is held to, and the small problems it is run on."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import hookimpl, hookspecs

ROOT = Path(__file__).parents[1]
HOOKS = [name for name, value in vars(hookspecs).items() if hasattr(value, "hookfit_spec")]


def make_model(seed=0, *, dropout=0.0, norm=False, dtype=torch.float32):
    """An MLP 6-8-3. It also seeds the global generator, so what follows is repeatable."""
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8)] * norm + [nn.Tanh()] + [nn.Dropout(dropout)] * bool(dropout)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 3)).to(dtype)


def make_tensors(samples=20, seed=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 6, generator=generator, dtype=dtype)
    return x, torch.randint(3, (samples,), generator=generator)


def make_batches(*sizes, seed=1, dtype=torch.float32):
    """A list of (x, y) batches of the given sizes."""
    x, y = make_tensors(sum(sizes), seed, dtype)
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def make_loader(samples=20, batch_size=4, seed=1, **options):
    return DataLoader(TensorDataset(*make_tensors(samples, seed)), batch_size, **options)


def joined(batches):
    return tuple(torch.cat(column) for column in zip(*batches, strict=True))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def hand_loop(model, data, optimizer=sgd, *, loss=F.cross_entropy, epochs=1):
    """The reference loop. `optimizer` is a function of the model."""
    optimizer = optimizer(model)
    for _ in range(epochs):
        for x, y in data:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return model


def assert_same_weights(model, other, *, atol=0.0):
    """Bit for bit, unless a tolerance is given."""
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=atol)


def timeless(records):
    """Records without the values that depend on the clock."""
    clocked = ("elapsed_s", "samples_per_s", "tokens_per_s")
    return [{key: value for key, value in each.items() if key not in clocked} for each in records]


class StopAt:
    """Stops a run after the given step."""

    def __init__(self, step):
        self.step = step

    @hookimpl
    def get_stop_reason(self, state):
        return "asked to" if state.step == self.step else None


class Records(list):
    """Collects every record, `step` records too."""

    @hookimpl
    def on_record(self, record):
        self.append(record)


def run_python(code, *arguments, cwd=None, env=None, check=True):
    """Run code in a new process, which can import this module."""
    env = {**os.environ, **(env or {})}
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), env.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=cwd,
        env={**env, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
