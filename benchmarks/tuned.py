"""The table of `compare.py --autotune`: whole runs with Autotune, by hand, and by an expert.

A run's clock covers all of `fit`, so the search is on it. The runs of a row take turns.
"""

import contextlib
import hashlib
import io
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import expert
import torch
import torch.nn.functional as F
import workloads
from distributed_step import small_mlp_ratio
from paired import now
from torch import nn
from turns import Turns, take_turns
from workloads import Workload

import hookfit

_CPU_ROWS = ("mlp", "exact", "cnn", "transformer", "pretrained", "nothing", "ddp")
_CPU_TARGETS = dict(zip(_CPU_ROWS, (0.50, 0.70, 0.50, 0.90, 0.90, 1.05, 1.10), strict=True))
ROWS = (*_CPU_ROWS, "bert", "resnet")
_TURNS = 200
_SCORED_TURNS = slice(None, -30, -5)  # Accuracy swings, so it is a mean over some late turns.


def default_rows(device: torch.device) -> list[str]:
    return list(_CPU_ROWS) if device.type == "cpu" else ["cnn", "bert", "resnet"]


@dataclass(frozen=True)
class Job:
    row: str
    folder: Path | None
    device: torch.device
    quick: bool
    steps: int = 0

    def build(self) -> tuple[Workload, nn.Module]:
        torch.manual_seed(0)
        images = 128 if self.quick else 60_000
        if self.row == "nothing":
            torch.set_num_threads(1)
        work = {
            "mlp": lambda: workloads.fashion_mlp(self.folder, images),
            "cnn": lambda: workloads.fashion_cnn(self.folder, images),
            "transformer": lambda: workloads.transformer(30),
            "pretrained": lambda: workloads.pretrained(download=not self.quick),
            "nothing": lambda: workloads.small_step(500),
            "bert": lambda: workloads.bert(50, tiny=self.quick),
            "resnet": lambda: workloads.resnet(10, tiny=self.quick),
        }[self.row]()
        return work, work.model().to(self.device)


class Result(NamedTuple):
    seconds: float
    weights: str  # A hash.
    accuracy: float | None
    notes: str


def steps_by_hand(model: nn.Module, work: Workload) -> Iterator[None]:
    optimizer, device = work.optimizer(model), next(model.parameters()).device
    while True:
        for x, y in work.data:
            if device.type != "cpu":
                x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            yield


def calibrate(job: Job, seconds: float, _: Turns) -> tuple[str, int]:
    """The work's title, and how many steps the hand loop makes in that time."""
    work, model = job.build()
    loop = steps_by_hand(model, work)
    next(loop)
    began, steps = now(job.device), 0
    while now(job.device) - began < seconds / 25:
        next(loop)
        steps += 1
    return work.title, max(round(steps * seconds / (now(job.device) - began)), 2)


def run(job: Job, trainer: str, turns: Turns) -> Result:
    work, model = job.build()
    notes, scores = io.StringIO(), []
    ends = sorted({max(round(job.steps * turn / _TURNS), 1) for turn in range(1, _TURNS + 1)})

    def end_turn(step: int) -> None:
        now(job.device)  # The work that is still in the device's queue belongs to this turn.
        turns.stop_clock()
        if work.test is not None and step in ends[_SCORED_TURNS]:
            scores.append(accuracy(model, *work.test))
        turns.wait()

    if trainer.startswith("expert"):
        tricks = expert.Tricks(exact=True, threads=0)
        if trainer == "expert":
            tricks = expert.best_tricks(model, work, max(job.steps // 200, 1))
        print(f"Expert: {tricks}", file=notes)
    torch.manual_seed(42)
    turns.wait()
    if trainer.startswith("autotune"):
        with contextlib.redirect_stdout(notes):
            with_autotune(model, work, set(ends), end_turn, exact=trainer != "autotune")
    else:
        by_hand = trainer == "hand"
        loop = (
            steps_by_hand(model, work) if by_hand else expert.steps_by_expert(model, work, tricks)
        )
        for start, end in itertools.pairwise([0, *ends]):
            for _ in itertools.islice(loop, end - start):
                pass
            end_turn(end)
    turns.stop_clock()
    weights = model.cpu().state_dict().values()
    values = b"".join(each.contiguous().numpy().tobytes() for each in weights)
    mean = statistics.fmean(scores) if scores else None
    return Result(turns.seconds, hashlib.sha256(values).hexdigest(), mean, notes.getvalue())


def with_autotune(
    model: nn.Module, work: Workload, ends: set[int], end_turn: Callable[[int], None], exact: bool
) -> None:
    @hookfit.hookimpl
    def on_step_end(state):
        if state.step in ends:
            end_turn(state.step)

    plugins = [hookfit.plugin("autotune", exact=exact), on_step_end]
    optimizer = work.optimizer(model)
    hookfit.fit(
        model, work.data, optimizer=optimizer, steps=max(ends), plugins=plugins, progress=False
    )


@torch.no_grad()
def accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    model.eval()
    device = next(model.parameters()).device
    predicted = torch.cat([model(each.to(device)).argmax(1).cpu() for each in x.split(500)])
    model.train()
    return (predicted == y).float().mean().item()


def compare_tuned(
    rows: list[str], folder: Path | None, device: torch.device, seconds: float, quick: bool
) -> None:
    targets = _CPU_TARGETS if device.type == "cpu" else {}
    lines = []
    # The row "exact" shares its hand loop with "mlp".
    for name in dict.fromkeys("mlp" if row == "exact" else row for row in rows if row != "ddp"):
        pairs = {name: ("autotune", "expert")} if name in rows else {}
        if name == "mlp" and "exact" in rows:
            pairs["exact"] = ("autotune, exact", "expert, exact")
        job = Job(name, folder, device, quick)
        title, steps = take_turns({"": partial(calibrate, job, seconds)})[""]
        trainers = ["hand", *itertools.chain(*pairs.values())]
        job = replace(job, steps=steps)
        results = take_turns({each: partial(run, job, each) for each in trainers})
        print(f"\n{title}: {steps:,} steps")
        print("".join(each.notes for each in results.values()), end="", flush=True)
        lines += [
            line(row, targets.get(row), results["hand"], *map(results.get, pair))
            for row, pair in pairs.items()
        ]
    if lines:
        print("\nTime over the hand loop's, with the search on the clock")
        print("row          by hand  Autotune  target  expert  over expert  weights  accuracy")
        print(*lines, sep="\n", flush=True)
    if "ddp" in rows:
        step_s, ratio = small_mlp_ratio(quick)
        print(
            f"\nTwo processes, MLP 784-128-10: {step_s * 1000:.1f} ms a step with DDP by hand. "
            f"hookfit's DDP takes {ratio} times that; the target is {_CPU_TARGETS['ddp']:.2f}."
        )


def line(row: str, target: float | None, hand: Result, tuned: Result, best: Result) -> str:
    goal = "" if target is None else f"{target:.2f}"
    text = (
        f"{row:12}{hand.seconds:6.1f} s{tuned.seconds / hand.seconds:10.2f}{goal:>8}"
        f"{best.seconds / hand.seconds:8.2f}{tuned.seconds / best.seconds:13.2f}"
        f"  {'same' if tuned.weights == hand.weights else 'other':7}"
    )
    if hand.accuracy is not None:
        text += f"  {tuned.accuracy:.2%} (by hand {hand.accuracy:.2%})"
    return text.rstrip()
