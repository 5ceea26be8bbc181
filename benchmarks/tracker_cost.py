"""What the MLflow and WandB plugins add to an epoch of the Fashion-MNIST MLP.

    python benchmarks/tracker_cost.py

MLflow writes to SQLite, which does a server's work inside the training process, and W&B runs
offline. A run's time includes its end, so everything has been sent. Its start is shown apart.

A machine's noise can be larger than the cost, so the plugin's own work is also timed directly: the
processor time in its hooks and in other threads. W&B's separate process is not part of that.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from paired import compare
from workloads import fashion_mlp

import hookfit


def keep_local(folder):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        del os.environ[name]
    os.environ |= {
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        "WANDB_SILENT": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
        **{f"WANDB_{each}DIR": folder for each in ("", "CACHE_", "CONFIG_", "DATA_")},
    }


def time_hooks(state):
    """Returns a list that gets the processor time of each later call to a plugin."""
    seconds = []

    def intercept(plugin, hook, function):
        def timed(*arguments):
            began = time.thread_time()
            function(*arguments)
            seconds.append(time.thread_time() - began)

        return timed

    state.hooks.intercept(intercept)
    return seconds


def train(workload, epochs, plugins, notes):
    """Returns an epoch's seconds. Appends init's seconds and the plugin's CPU share to `notes`."""
    torch.manual_seed(0)
    model, began = workload.model(), time.perf_counter()
    options = {"optimizer": workload.optimizer, "epochs": epochs, "progress": False}
    state = hookfit.init(model, workload.data, plugins=plugins, **options)
    in_hooks = time_hooks(state)
    started, process, thread = time.perf_counter(), time.process_time(), time.thread_time()
    while state.stop_reason is None:
        state = hookfit.train_epoch(state)
    hookfit.finish(state)
    share = (time.process_time() - process) / (time.thread_time() - thread - sum(in_hooks)) - 1
    notes.append((started - began, share))
    return (time.perf_counter() - started) / epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=4, help="in each run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    workload = fashion_mlp(None, 640) if arguments.quick else fashion_mlp(arguments.data, 60_000)
    run = partial(train, workload, arguments.epochs)
    notes = {"mlflow": [], "wandb": []}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        keep_local(folder)
        others = {name: partial(run, [name], each) for name, each in notes.items()}
        rounds = 1 if arguments.quick else arguments.rounds
        seconds, ratios = compare(partial(run, [], []), others, rounds)
    print(f"{workload.title}: {seconds:.2f} s an epoch, with a record every 50 steps")
    print("| Plugin | Added time (quartiles) | Own work | First start | Later starts |")
    print("|---|---|---|---|---|")
    for name, (median, low, high) in ratios.items():
        starts, shares = zip(*notes[name], strict=True)
        print(
            f"| {name} | {median - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%}) "
            f"| {statistics.median(shares[1:]):.1%} | {starts[0]:.1f} s "
            f"| {statistics.median(starts[1:]):.2f} s |"
        )


if __name__ == "__main__":
    main()
