"""What RunInfo adds to an epoch, and how long `hookfit runs` takes to list 1,000 runs.

    python benchmarks/runs_cost.py [--data /usr/share/datasets/fashion-mnist]

The epoch is a whole `fit` with validation, so it pays for everything that RunInfo does once in a
run, such as asking git. The listing is timed in a process that has already imported hookfit.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from paired import compare
from workloads import fashion_mlp

import hookfit
from hookfit.toolkit import run_command
from hookfit_runs import RunInfo

LISTED_EPOCHS = 10


def train(workload, folder, plugins, **options):
    torch.manual_seed(0)
    model = workload.model()
    began = time.perf_counter()
    hookfit.fit(
        model,
        workload.data,
        optimizer=workload.optimizer,
        val=[workload.test],
        metrics={"acc": hookfit.accuracy},
        config={"lr": 1e-3, "width": 128},
        plugins=plugins,
        run_dir=folder,
        progress=False,
        **options,
    )
    return time.perf_counter() - began


def time_in_hooks(workload, folder):
    """The seconds inside RunInfo's hooks during an epoch, and at the run's start and end."""
    spent = {"epoch": 0.0, "once": 0.0}

    def timed(plugin, hook, function):
        def call(*values):
            began = time.perf_counter()
            function(*values)
            spent["once" if hook.startswith("on_fit_") else "epoch"] += time.perf_counter() - began

        return call if plugin == "RunInfo" else function

    @hookfit.hookimpl
    def transform_model(state):
        state.hooks.intercept(timed)

    train(workload, folder, [RunInfo(), transform_model])
    return spent


def epoch_cost(workload, scratch, rounds):
    def run(*plugins):
        return lambda: train(workload, tempfile.mkdtemp(dir=scratch), plugins)

    seconds, ratios = compare(run(), {"RunInfo": run(RunInfo())}, rounds)
    median, low, high = ratios["RunInfo"]
    print(f"{workload.title}: an epoch takes {seconds:.2f} s")
    print(f"  a one-epoch fit with RunInfo, paired: {median:.3f} times ({low:.3f} to {high:.3f})")
    # The machine's noise is larger than the cost, so the hooks are also timed directly.
    timings = [time_in_hooks(workload, scratch / f"timed-{n}") for n in range(min(rounds, 5))]
    for part, title in (("epoch", "in each epoch"), ("once", "once in a run")):
        spent = statistics.median(each[part] for each in timings)
        print(f"  its hooks {title}: {1000 * spent:.1f} ms, or {spent / seconds:.1%} of an epoch")


def copy_runs(source, filename, folder, count):
    for number in range(count):
        (run_dir := folder / f"group-{number % 10}" / f"run-{number}").mkdir(parents=True)
        path = Path(shutil.copy(source / filename, run_dir))
        if filename == "run.json":
            info = json.loads(path.read_text(encoding="utf-8"))
            info["config"] = {"lr": 1e-5 * (number + 1), "width": 16 << number % 5}
            info["seed"] = number
            path.write_text(json.dumps(info, indent=2), encoding="utf-8")


def listing_seconds(folder, count):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        began = time.perf_counter()
        run_command(["runs", str(folder), "--max", "val/acc", "--sort", "best/val/acc"])
        seconds = time.perf_counter() - began
    assert output.getvalue().count("\n") == count + 1
    return seconds


def listing_cost(scratch, count):
    # As many records as the full workload makes: 19 step records in each epoch.
    source, short = scratch / "source", fashion_mlp(None, 19 * 64)
    train(short, source, ["run-info", "csv"], epochs=LISTED_EPOCHS, log_every_steps=1)
    rows = (source / "metrics.csv").read_text(encoding="utf-8").count("\n") - 1
    for filename, title in (("run.json", "a run.json"), ("metrics.csv", f"only {rows} CSV rows")):
        copy_runs(source, filename, folder := scratch / f"with-{filename}", count)
        seconds = statistics.median(listing_seconds(folder, count) for _ in range(3))
        print(f"hookfit runs, {count:,} runs with {title}: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder; without it, noise")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    given = parser.parse_args()

    torch.set_num_threads(1)
    workload = fashion_mlp(given.data, 640 if given.quick else 60_000)
    with tempfile.TemporaryDirectory() as scratch:
        epoch_cost(workload, Path(scratch), 1 if given.quick else given.rounds)
        listing_cost(Path(scratch), 10 if given.quick else 1000)


if __name__ == "__main__":
    main()
