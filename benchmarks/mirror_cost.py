"""What Mirror adds to an epoch of the Fashion-MNIST MLP, with its default options.

Both sides save a checkpoint after every epoch and write metrics.csv. The mirror is a folder on
this disk, and an S3 server on this machine if SeaweedFS (`weed`) is on PATH.

- epochs: the time of the epochs with Mirror over the time without it, paired
- own work: the processor time of other threads, plus the time in Mirror's hook, over the epochs'
  time. It is the most that Mirror can have taken from them, and a busy machine disturbs it less.
- start, end: the seconds before the first epoch and after the last, once for each fit

    python benchmarks/mirror_cost.py [--data FOLDER] [--epochs 20] [--rounds 5] [--quick]
"""

import argparse
import os
import shutil
import sys
import tempfile
import uuid
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time, thread_time

import torch

from hookfit import finish, init, train_epoch
from hookfit_mirror import Mirror

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1] / "tests")]
from paired import compare
from workloads import fashion_mlp


def time_mirrors_hook(state):
    """Returns a list that gets the processor time of each call, less that of the other plugins."""
    seconds = []

    def intercept(plugin, hook, function):
        if (plugin, hook) != ("Mirror", "on_save_point"):
            return function

        def timed(*arguments):
            wrapper = function(*arguments)
            next(wrapper)
            yield
            began = thread_time()
            next(wrapper, None)
            seconds.append(thread_time() - began)

        return timed

    state.hooks.intercept(intercept)
    return seconds


def train(work, epochs, store=None, found=None):
    """The seconds that the epochs take. `store` is a URL with its storage options."""
    plugins = ["checkpoint", "csv"]
    if store:
        plugins.append(Mirror(f"{store[0]}/{uuid.uuid4().hex}", storage_options=store[1]))
    torch.manual_seed(0)
    options = {"optimizer": work.optimizer, "log_every_steps": 50, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        called = perf_counter()
        state = init(
            work.model(), work.data, epochs=epochs, run_dir=folder, plugins=plugins, **options
        )
        in_hook = time_mirrors_hook(state)
        began, in_threads = perf_counter(), thread_time() - process_time()
        while state.stop_reason is None:
            state = train_epoch(state)
        ended, in_threads = perf_counter(), in_threads + process_time() - thread_time()
        finish(state)
        if store:
            assert in_hook, "Mirror's hook was not timed."
            found["own work"].append((in_threads + sum(in_hook)) / (ended - began))
            found["start"].append(began - called)
            found["end"].append(perf_counter() - ended)
    return ended - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=20, help="enough for several uploads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a little noise, on the disk, once")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    work = fashion_mlp(*((None, 256) if options.quick else (options.data, 60_000)))
    epochs, rounds = (2, 1) if options.quick else (options.epochs, options.rounds)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stores = {"disk": (f"file://{folder.as_posix()}/mirror", {})}
        if shutil.which("weed") and not options.quick:
            from plugins.mirror.servers import BUCKET, options_for, seaweedfs  # It needs s3fs.

            stores["S3"] = f"s3://{BUCKET}", options_for(stack.enter_context(seaweedfs(folder)))
        found = {name: defaultdict(list) for name in stores}
        mirrored = {k: partial(train, work, epochs, stores[k], found[k]) for k in stores}
        seconds, ratios = compare(partial(train, work, epochs), mirrored, rounds)

    print(f"{work.title}: {seconds / epochs:.2f} s an epoch, {epochs} epochs, {rounds} rounds")
    for name, ratio in ratios.items():
        own, start, end = (median(found[name][key][1:]) for key in ("own work", "start", "end"))
        print(
            f"{name:<5} epochs {ratio}   own work {own:.1%}   start {start:.2f} s   end {end:.2f} s"
        )


if __name__ == "__main__":
    main()
