"""What a save costs, as ratios of medians within one run.

- time: a save of 1 GB of weights and Adam state, over `save_file` plus fsync of the same tensors
- memory: the rise in peak resident memory during that save, over the state (Linux only)
- pause: how long `background=True` holds training up, over a plain copy of the tensors
- history: a save with 1,000 records against one with 100, in time and in bytes

    python benchmarks/checkpoint_cost.py [--megabytes 1000] [--repeats 7] [--quick]
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import torch
from safetensors.torch import save_file
from torch import nn

from hookfit import finish, fit, hookimpl, init, snapshot, train_step
from hookfit_checkpoint import Checkpoint

WIDTH = 1024


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Meter:
    """Measures each save point."""

    def __init__(self):
        self.seconds, self.rises = [], []

    @hookimpl(wrapper=True)
    def on_save_point(self):
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = resident("VmRSS")
        except OSError:
            before = None
        began = perf_counter()
        result = yield
        self.seconds.append(perf_counter() - began)
        self.rises.append(float("nan") if before is None else resident("VmHWM") - before)
        return result


def timed(work, *arguments):
    began = perf_counter()
    result = work(*arguments)
    seconds = perf_counter() - began
    del result
    return seconds


def plain_save(tensors, path):
    save_file(tensors, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def plain_copy(tensors, path):
    return [tensor.clone() for tensor in tensors.values()]


def against(plain, model, repeats, background):
    """The seconds of each save and each `plain`, in turn; the rise in memory; the state's bytes."""
    batch = torch.randn(1, WIDTH), torch.zeros(1, dtype=torch.long)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
    checkpoint, meter, baseline = Checkpoint(every_steps=1, background=background), Meter(), []
    with tempfile.TemporaryDirectory() as folder:
        options = {"plugins": [checkpoint, meter], "run_dir": folder, "progress": False}
        state = init(model, optimizer=optimizer, **options)
        for _ in range(repeats):
            before = checkpoint.last
            state = train_step(state, batch)
            # Writing or pruning that is still under way would slow the baseline.
            while checkpoint.last == before or any(Path(folder).glob("checkpoints/.*")):
                sleep(0.05)
            moments = [each for values in optimizer.state.values() for each in values.values()]
            tensors = {str(n): t for n, t in enumerate([*model.state_dict().values(), *moments])}
            path = Path(folder, "plain.safetensors")
            baseline.append(timed(plain, tensors, path))
            path.unlink(missing_ok=True)
        finish(state)
    size = sum(tensor.nbytes for tensor in tensors.values())
    return meter.seconds, baseline, max(meter.rises), size


def compared(ours, plain, name):
    a, b = median(ours), median(plain)
    return f"{a / b:.2f} x {name} ({a:.2f} s, {b:.2f} s; first {ours[0]:.2f} s, {plain[0]:.2f} s)"


def with_history(records, repeats):
    """Median seconds and bytes of a save of a tiny model whose history has so many records."""
    model, batch = nn.Linear(2, 2), (torch.randn(4, 2), torch.zeros(4, dtype=torch.long))
    saved = snapshot(fit(model, [batch], val=[batch], epochs=records, progress=False))
    checkpoint, meter = Checkpoint(every_steps=1), Meter()
    with tempfile.TemporaryDirectory() as folder:
        options = {"plugins": [checkpoint, meter], "run_dir": folder, "progress": False}
        state = init(model, [batch], resume=saved, epochs=records + 1, **options)
        for _ in range(repeats):
            state = train_step(state, batch)
        finish(state)
        return median(meter.seconds), sum(f.stat().st_size for f in checkpoint.last.iterdir())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="12 MB, once")
    options = parser.parse_args()
    megabytes, repeats = (12, 1) if options.quick else (options.megabytes, options.repeats)
    layers = max(round(megabytes * 1e6 / (3 * 4 * WIDTH**2)), 1)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))

    save, plain, rise, size = against(plain_save, model, repeats, background=False)
    print(f"state    {size / 1e6:.0f} MB")
    print(f"time     {compared(save, plain, 'save_file and fsync')}")
    print(f"memory   {rise / size:.1%} of the state")
    pause, copy, _, _ = against(plain_copy, model, repeats, background=True)
    print(f"pause    {compared(pause, copy, 'a copy')}")
    usual = 10 if options.quick else 100
    (short, few), (long, many) = (with_history(n, 10 * repeats) for n in (usual, 10 * usual))
    print(
        f"history  {long / short:.2f} x the time for {many / few:.2f} x the bytes "
        f"({long * 1e3:.1f} ms, {short * 1e3:.1f} ms)"
    )


if __name__ == "__main__":
    main()
