"""Sharded checkpoints under FSDP on 2 processes: their memory, and SIGKILL at random moments.

Every process is a fork of this one, so that torch is imported once. It needs Linux with glibc.

Memory is the resident set of the process that needs more. A save adds its peak, less what the
process held before it. A resume adds its peak, less what the process holds at its first batch.
Large blocks go back to the system when they are freed. Left to itself, glibc sometimes keeps a few,
and they would be counted as in use.

Each kill hits one process at a random moment, and the other soon after, as a launcher would.
The run must end as the unbroken one does, and then go on with 1 process and with 3.

    python benchmarks/checkpoint_sharded.py [--kills 30] [--quick]
"""

import argparse
import ctypes
import json
import os
import random
import re
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint  # Slow imports, done once here and not in every process.
import torch.distributed.fsdp
from safetensors.torch import load_file
from torch import nn

from hookfit import HookfitWarning, ResumeWarning, fit, get_weights, hookimpl
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_distributed import FSDP

MIB = 2**20
M_MMAP_THRESHOLD = -3  # The parameter of mallopt for the size from which a block is mapped alone.
WIDTH = 2048  # Reading files costs about 12 MiB at any size, which would swamp a small state.


def start(size, work, *arguments):
    """Fork `size` ranks that call `work`, and return their process ids."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sys.stdout.flush()
    ranks = []
    for rank in range(size):
        if child := os.fork():
            ranks.append(child)
            continue
        try:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(GLOO_SOCKET_IFNAME="lo")
            warnings.simplefilter("error", HookfitWarning)
            with open(os.devnull, "w") as sys.stderr:
                work(*arguments)
            os._exit(0)
        except BaseException:
            time.sleep(1)  # If it only lost its peer to a kill, it is killed in this time too.
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
    return ranks


def join(ranks, expected=0):
    codes = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in ranks]
    if set(codes) != {expected}:
        sys.exit(f"The processes ended with {codes}.")


def train(model, run_dir, plugins, steps):
    width, generator = model[0].in_features, torch.Generator().manual_seed(0)
    x = torch.randn(56, width, generator=generator)
    data = x, torch.randint(4, (56,), generator=generator)
    options = {"steps": steps, "run_dir": run_dir, "batch_size": 4, "progress": False}
    return fit(model, data, val=data, plugins=[FSDP(nn.Linear), *plugins], **options)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def held():
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory must not hide what is allocated next.
    return resident("VmRSS")


def measure(run_dir, sharded, steps):
    """Train up to `steps`, and write down what the resume and the last save added."""
    found = {}
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MIB // 8)

    def reset_peak():
        found["before"] = held()
        Path("/proc/self/clear_refs").write_text("5")

    @hookimpl
    def on_fit_setup():
        reset_peak()

    @hookimpl
    def transform_batch():
        found.setdefault("resume", resident("VmHWM") - held())

    @hookimpl
    def on_save_point():  # Checkpoint's own comes after this one.
        reset_peak()

    @hookimpl
    def on_fit_end(state):
        added = state.world.gather([resident("VmHWM") - found["before"], found["resume"]])
        if state.world.rank == 0:
            (run_dir / "added.json").write_text(json.dumps(list(map(max, *added))))

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))
    hooks = on_fit_setup, transform_batch, on_save_point, on_fit_end
    train(model, run_dir, [Checkpoint(keep=1, sharded=sharded), *hooks], steps)


def compare_memory(folder, kinds):
    state = 3 * 8 * WIDTH * WIDTH * 4  # Weights and Adam's two moments.
    for sharded in kinds:
        run_dir, added = folder / f"memory-{sharded}", []
        for steps in (1, 2):
            join(start(2, measure, run_dir, sharded, steps))
            added.append(json.loads((run_dir / "added.json").read_text()))
        save, resume = max(added[0][0], added[1][0]), added[1][1]
        print(
            f"sharded={sharded}: of a state of {state / MIB:.0f} MiB, a save adds "
            f"{save / MIB:.0f} MiB ({save / state:.2f}) and a resume {resume / MIB:.0f} MiB "
            f"({resume / state:.2f})"
        )


def build():
    return nn.Sequential(nn.Linear(32, 2047), nn.ReLU(), nn.Dropout(), nn.Linear(2047, 4))


def newest(run_dir):
    return max((int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*")), default=0)


def attempt(run_dir, steps, expected=0, background=False, reports=None):
    """Train from step `expected` or later. With `reports`, tell of each step and never finish."""
    torch.manual_seed(expected)  # A restart must owe nothing to its seed.

    @hookimpl
    def on_fit_start(state):
        assert state.step >= expected, f"started at step {state.step}, not {expected}"

    @hookimpl
    def on_step_end(state):
        if reports and state.world.rank == 0:
            os.write(reports, b".")
        if reports and state.step == steps:
            signal.pause()

    checkpoint = Checkpoint(every_steps=1, monitor="val/loss", background=background, sharded=True)
    state = train(build(), run_dir, [checkpoint, on_fit_start, on_step_end], steps)
    if state.world.rank == 0:
        history = [[record["step"], record["val/loss"]] for record in state.history]
        (run_dir / "history.json").write_text(json.dumps(history))


def kill_once(run_dir, steps, number, chance):
    reading, writing = os.pipe()
    expected = newest(run_dir)
    ranks = start(2, attempt, run_dir, steps, expected, number % 3 == 2, writing)
    os.close(writing)
    times = []
    with open(reading, "rb", buffering=0) as reports:
        for _ in range(min(chance.randint(2, 4), steps - expected)):
            if select.select([reports], [], [], 120)[0] and reports.read(1):
                times.append(time.perf_counter())
        time.sleep(chance.uniform(0, times[-1] - times[-2]) if len(times) > 1 else 0)
        for rank in chance.sample(ranks, 2):
            os.kill(rank, signal.SIGKILL)
            time.sleep(chance.uniform(0, 0.05))
    join(ranks, -signal.SIGKILL)


def saved_weights(run_dir):
    load_weights(model := build(), run_dir / "checkpoints")
    return model.state_dict()


def go_on(source, run_dir, steps):
    @hookimpl
    def on_fit_start(state):
        torch.testing.assert_close(get_weights(state.model), saved_weights(source), rtol=0, atol=0)

    warnings.simplefilter("ignore", ResumeWarning)  # It names the other number of processes.
    train(build(), run_dir, [Checkpoint(resume=source, sharded=True), on_fit_start], steps)


def kill_and_compare(folder, kills, sizes):
    unbroken, killed = folder / "unbroken", folder / "killed"
    steps, chance = 4 * kills + 2, random.Random(0)
    join(start(2, attempt, unbroken, steps))
    in_save, places = 0, set()
    for number in range(kills):
        kill_once(killed, steps, number, chance)
        in_save += any(killed.glob("checkpoints/.step-*.writing*"))
        places.add(newest(killed))
    join(start(2, attempt, killed, steps, newest(killed)))

    def outcome(run_dir):
        history = json.loads((run_dir / "history.json").read_text())
        return saved_weights(run_dir), load_file(run_dir / "best.safetensors"), history

    torch.testing.assert_close(outcome(killed), outcome(unbroken), rtol=0, atol=0)
    print(f"{kills} kills, {in_save} of them left a save half done")
    print(f"every restart resumed, from {len(places)} different steps of {steps}")
    print("weights, best weights and history: bit-identical to the unbroken run")
    for size in sizes:
        join(start(size, go_on, killed, folder / f"on-{size}", steps + 2))
        assert newest(folder / f"on-{size}") == steps + 2
        print(f"on {size}: resumed with the same weights, and trained on")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--quick", action="store_true", help="only sharded saves, and 3 kills")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.Adam([nn.Parameter(torch.ones(1))])  # Its lazy imports are slow in every child.
    with tempfile.TemporaryDirectory() as name:
        if options.quick:
            compare_memory(Path(name), [True])
            kill_and_compare(Path(name), 3, [1])
        else:
            compare_memory(Path(name), [False, True])
            kill_and_compare(Path(name), options.kills, [1, 3])


if __name__ == "__main__":
    main()
