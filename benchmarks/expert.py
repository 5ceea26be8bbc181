"""The loop that an expert would write by hand, with the tricks that Autotune has.

It uses nothing of hookfit. The expert knows what is fastest, so finding that out is not timed.
"""

import copy
import ctypes
import itertools
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from paired import now
from torch import nn
from torch.utils.data import DataLoader
from workloads import Workload


class Tricks(NamedTuple):
    exact: bool
    threads: int
    precision: str = "highest"  # Of float32 products, or "bf16" for autocast.

    def __str__(self) -> str:
        if self.exact:
            return "indexed batches, freed memory kept"
        return f"fused, channels-last, {self.precision} precision, {self.threads} threads"


def indexed_batches(data: Any) -> Iterator[Any]:
    """Epoch after epoch."""
    if not isinstance(data, DataLoader):
        yield from itertools.cycle(data)
    x, y = data.dataset.tensors
    while True:
        for index in torch.randperm(len(x)).split(data.batch_size):
            yield x.index_select(0, index), y.index_select(0, index)


def steps_by_expert(model: nn.Module, work: Workload, tricks: Tricks) -> Iterator[None]:
    """Makes one step for each item that is taken."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
    optimizer, bf16 = work.optimizer(model), tricks.precision == "bf16"
    if not tricks.exact:
        torch.set_num_threads(tricks.threads)
        torch.set_float32_matmul_precision("highest" if bf16 else tricks.precision)
        model.to(memory_format=torch.channels_last)
        optimizer = type(optimizer)(model.parameters(), lr=optimizer.defaults["lr"], fused=True)
    device = next(model.parameters()).device
    for x, y in indexed_batches(work.data):
        if device.type != "cpu":
            x, y = (each.pin_memory().to(device, non_blocking=True) for each in (x, y))
        optimizer.zero_grad()
        if bf16:
            with torch.autocast(device.type, torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
        else:
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        yield


def best_tricks(model: nn.Module, work: Workload, steps: int) -> Tricks:
    """Time every combination twice, for `steps` steps each."""
    threads, device = torch.get_num_threads(), next(model.parameters()).device
    if device.type == "cpu":
        has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
        precisions = ["highest", "medium", "bf16"] if has_bf16 else ["highest"]
        counts = sorted({threads, max(threads // 2, 1), 1})
    else:
        precisions, counts = ["highest", "high", "bf16"], [threads]
    options = [Tricks(False, count, precision) for count in counts for precision in precisions]
    seconds = dict.fromkeys(options, float("inf"))
    for tricks in options * 2:
        loop = steps_by_expert(copy.deepcopy(model), work, tricks)
        next(loop)
        began = now(device)
        for _ in range(steps):
            next(loop)
        seconds[tricks] = min(seconds[tricks], now(device) - began)
    return min(options, key=seconds.__getitem__)
