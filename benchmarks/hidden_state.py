"""What it costs to watch a program's hidden state: time with many modules, and workers' memory.

    python benchmarks/hidden_state.py

Each time is a ratio to a hand-written loop's, within one run. A validation is 4 batches. A save
writes the model and the optimizer. The start is a whole run of two steps.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.nn.functional as F
from paired import compare
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hookfit
from hookfit import State, hookimpl

BATCH = torch.randn(8, 8), torch.randint(8, (8,))
VAL = [BATCH] * 4


def make_model(modules: int) -> nn.Module:
    """Blocks of four modules, which share one config."""
    config = SimpleNamespace(**{f"setting{n}": n for n in range(100)})
    model = nn.Sequential()
    for _ in range(modules // 4):
        block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU())
        vars(block)["config"] = config
        model.append(block)
    return model


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return run


def steps_by_hand(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model.train()
    for x, y in VAL[:2]:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def validate_by_hand(model: nn.Module) -> None:
    model.eval()
    with torch.no_grad():
        sum(F.cross_entropy(model(x), y) for x, y in VAL)
    model.train()


def save_by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    with (folder / "by_hand.pt").open("wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())


class Stopwatch:
    """Times the last validation and the last save."""

    reports_only = True

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @hookimpl
    def on_step_end(self) -> None:
        self._began = time.perf_counter()

    @hookimpl(wrapper=True, tryfirst=True)
    def on_save_point(self) -> object:
        validated = time.perf_counter()
        result = yield
        self.seconds = {
            "validation": validated - self._began,
            "save": time.perf_counter() - validated,
        }
        return result


def time_at(modules: int, rounds: int, folder: Path) -> None:
    model = make_model(modules)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    watch = Stopwatch()
    plugins = [watch, hookfit.plugin("checkpoint", every_steps=1)]
    options = {"optimizer": optimizer, "progress": False}
    state = hookfit.init(
        model,
        val=VAL,
        val_every_steps=1,
        steps=999,
        plugins=plugins,
        run_dir=folder / str(modules),
        **options,
    )

    def part_of_a_step(part: str) -> float:
        nonlocal state
        state = hookfit.train_step(state, BATCH)
        return watch.seconds[part]

    pairs = {
        "validation": (partial(validate_by_hand, model), partial(part_of_a_step, "validation")),
        "save": (partial(save_by_hand, model, optimizer, folder), partial(part_of_a_step, "save")),
        "start": (
            partial(steps_by_hand, model, optimizer),
            timed(lambda: hookfit.fit(model, VAL[:2], **options)),
        ),
    }
    for name, (by_hand, with_hookfit) in pairs.items():
        seconds, ratios = compare(timed(by_hand), {name: with_hookfit}, rounds)
        print(
            f"{modules:>7,} modules  {name:<10}  by hand {seconds:6.3f} s  hookfit {ratios[name]}"
        )
    hookfit.finish(state)


def worker_memory(strings: int) -> None:
    """The memory that a persistent worker shares with no other process, after two epochs."""
    dataset = TensorDataset(*BATCH)
    vars(dataset)["paths"] = [f"images/{n:012}.jpg" for n in range(strings)]
    found = []

    def measure() -> None:
        newest = max(psutil.Process().children(), key=lambda child: child.create_time())
        found.append(newest.memory_full_info().uss / 1e6)

    @hookimpl
    def on_epoch_end(state: State) -> None:
        if state.epoch == 2:
            measure()

    model = make_model(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    for _ in range(2):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    measure()
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    hookfit.fit(
        model, loader, optimizer=optimizer, epochs=2, plugins=[on_epoch_end], progress=False
    )
    print(f"{strings:>11,} strings  worker by hand {found[0]:.0f} MB  hookfit {found[1]:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modules", type=int, nargs="*", default=[2_000, 20_000])
    parser.add_argument("--strings", type=int, nargs="*", default=[1_000_000, 10_000_000])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for strings in arguments.strings:
        worker_memory(strings)
    with tempfile.TemporaryDirectory() as folder:
        for modules in arguments.modules:
            time_at(modules, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
