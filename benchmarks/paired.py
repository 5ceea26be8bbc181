"""Ratios of times taken side by side, which cancel most of a machine's drift."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch


class Ratio(NamedTuple):
    median: float
    low: float  # The first quartile.
    high: float  # The third.

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def now(device: torch.device) -> float:
    """The time, once the device has done all the work in its queue."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def summarise(ratios: list[float]) -> Ratio:
    if len(ratios) == 1:
        return Ratio(*ratios * 3)
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return Ratio(median, low, high)


def compare(
    baseline: Callable[[], float], others: Mapping[str, Callable[[], float]], rounds: int
) -> tuple[float, dict[str, Ratio]]:
    """The baseline's median seconds, and each other's time over it.

    Each callable does the work once and returns its seconds. The baseline runs before and after
    every other, and the mean of those two is the denominator. A first round warms up.
    """
    ratios: dict[str, list[float]] = {name: [] for name in others}
    for run in (baseline, *others.values()):
        run()
    times = [baseline()]
    for _ in range(rounds):
        for name, run in others.items():
            seconds = run()
            times.append(baseline())
            ratios[name].append(seconds / statistics.fmean(times[-2:]))
    return statistics.median(times), {name: summarise(each) for name, each in ratios.items()}
