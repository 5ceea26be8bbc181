"""How the time to the first step of a resumed run depends on the position in the epoch.

The data is shuffled and augmented from torch, Python and NumPy. One run is saved at an early step
and at one 100 times as late. Resumes from the two alternate, and their medians are compared.

    python benchmarks/resume_time.py [--quick] [--process-time]
"""

import argparse
import os
import random
from collections.abc import Callable
from statistics import median
from time import perf_counter, process_time

import numpy
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from hookfit import Snapshot, State, fit, hookimpl, snapshot

BATCH = 4
LOADERS = {
    "no workers": {},
    "2 workers": {"num_workers": 2},
    "2 persistent workers": {"num_workers": 2, "persistent_workers": True},
}


class Augmented(Dataset):
    def __init__(self, samples: int) -> None:
        self.x, self.y = torch.randn(samples, 16), torch.randint(4, (samples,))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        noise = torch.randn(16) + random.random() + numpy.random.rand()
        return self.x[index] + noise, self.y[index]


def train(dataset: Dataset, loader: dict, **options: object) -> State:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    return fit(model, DataLoader(dataset, BATCH, shuffle=True, **loader), progress=False, **options)


def snapshots(dataset: Dataset, loader: dict, steps: tuple[int, int]) -> list[Snapshot]:
    saved = []

    @hookimpl
    def on_save_point(state: State) -> None:
        if state.step in steps:
            saved.append(snapshot(state))

    train(dataset, loader, steps=max(steps), plugins=[on_save_point])
    return saved


def time_to_first_step(
    dataset: Dataset, loader: dict, saved: Snapshot, clock: Callable[[], float]
) -> float:
    ends = []

    @hookimpl
    def on_step_end() -> None:
        ends.append(clock())

    began = clock()
    train(dataset, loader, steps=saved["progress"]["step"] + 1, resume=saved, plugins=[on_step_end])
    return ends[0] - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--process-time", action="store_true", help="for a busy machine; leaves out the workers"
    )
    arguments = parser.parse_args()
    early, rounds = (1, 1) if arguments.quick else (20, 9)
    clock = process_time if arguments.process_time else perf_counter
    torch.set_num_threads(1)
    dataset, steps = Augmented(125 * early * BATCH), (early, 100 * early)
    print(f"{os.cpu_count()} cores, torch {torch.__version__}, {clock.__name__}")
    for name, loader in LOADERS.items():
        saved = snapshots(dataset, loader, steps)
        times = [
            [time_to_first_step(dataset, loader, each, clock) for each in saved]
            for _ in range(rounds)
        ]
        first, last = (1000 * median(column) for column in zip(*times, strict=True))
        print(
            f"{name}: {first:.1f} ms at step {steps[0]}, {last:.1f} ms at step {steps[1]}: "
            f"{last / first:.2f} times"
        )


if __name__ == "__main__":
    main()
