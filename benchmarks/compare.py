"""Time hookfit and its peers beside a hand-written loop, on the same work.

    pip install -r benchmarks/requirements.txt
    python benchmarks/compare.py --data /usr/share/datasets/fashion-mnist

A figure is the median of paired ratios to the hand loop, with its quartiles. The clock starts at
the first forward pass, so no trainer pays for its set-up. Peers that are absent are left out.

    python benchmarks/compare.py --data /usr/share/datasets/fashion-mnist --autotune

This times whole runs with Autotune instead. On the CPU it takes about ten minutes, and downloads a
pretrained model. With --device it has larger models and downloads nothing. Rows can be named, and
--seconds shortens the runs.
"""

import argparse
import functools
import gc
import platform
import warnings
from importlib import metadata
from pathlib import Path

import torch
import trainers
import tuned
import workloads
from paired import Ratio, compare, now
from torch import nn
from trainers import Trainer, with_hookfit
from workloads import Workload

import hookfit

WORKLOADS = ("step", "everyday", "mlp", "cnn", "transformer")
LARGE_WORKLOADS = ("bert", "resnet")  # Too slow for a CPU, so they run there only if named.


def timed(
    trainer: Trainer, work: Workload, device: torch.device, keep: dict[str, nn.Module], name: str
) -> float:
    torch.manual_seed(0)
    keep[name] = model = work.model().to(device)
    optimizer, began = work.optimizer(model), []
    torch.manual_seed(42)  # The seed that the Transformers Trainer sets for itself.

    def start(*_: object) -> None:
        handle.remove()
        began.append(now(device))

    handle = model.register_forward_pre_hook(start)
    gc.collect()
    trainer(model, work.data, optimizer, device)
    return now(device) - began[0]


def hardware_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return (
        module.get_device_name(device) if hasattr(module, "get_device_name") else platform.machine()
    )


def installed_peers() -> dict[str, Trainer]:
    found = {}
    for name, (distributions, trainer) in trainers.PEERS.items():
        try:
            versions = [metadata.version(each) for each in distributions]
        except metadata.PackageNotFoundError:
            print(f"{name} is not installed, and is left out.")
        else:
            found[f"{name} {versions[0]}"] = trainer
    return found


def plan(
    name: str, data: Path | None, quick: bool, device: torch.device, peers: dict[str, Trainer]
) -> tuple[Workload, Trainer, dict[str, Trainer]]:
    """A workload, its hand loop, and the trainers to set beside that."""
    plain = {"hookfit": with_hookfit()}
    if device.type != "cpu":  # These show what the step's one wait and the batch's copy cost.
        plain["hookfit, check_finite=False"] = with_hookfit(check_finite=False)
        plain["hookfit, check_finite=False, Prefetch"] = with_hookfit(
            "prefetch", check_finite=False
        )
    if name == "step":
        return workloads.small_step(20 if quick else 500), trainers.by_hand, plain | peers
    if name == "everyday":
        others = {"hookfit, bar, CSV, schedule, early stop": trainers.with_everyday_plugins}
        return workloads.small_step(20 if quick else 2000), trainers.by_hand_scheduled, others
    if name == "transformer":
        return workloads.transformer(2 if quick else 30), trainers.by_hand, plain | peers
    if name in ("bert", "resnet"):
        build = workloads.bert if name == "bert" else workloads.resnet
        return build(2 if quick else 40, tiny=quick), trainers.by_hand, plain | peers
    if name == "mlp":
        work = workloads.fashion_mlp(data, 128 if quick else 60_000)
        plain["hookfit, FastBatches"] = with_hookfit("fast-batches")
        plain["hookfit, FastBatches, fused"] = with_hookfit("fast-batches", own_optimizer=False)
    else:
        work = workloads.fashion_cnn(data, 128 if quick else 9_600)
        plain["hookfit, FastBatches, fused, ChannelsLast"] = with_hookfit(
            "fast-batches", "channels-last", own_optimizer=False
        )
    return work, trainers.by_hand, plain | peers


def measure(
    work: Workload, hand: Trainer, others: dict[str, Trainer], device: torch.device, rounds: int
) -> dict[str, Ratio]:
    models: dict[str, nn.Module] = {}
    runs = {
        name: functools.partial(timed, trainer, work, device, models, name)
        for name, trainer in {"by hand": hand, **others}.items()
    }
    seconds, ratios = compare(runs.pop("by hand"), runs, rounds)
    print(f"\n{work.title}: {seconds / len(work.data) * 1e6:,.0f} µs a step by hand")
    expected = models["by hand"].state_dict()
    for name, model in models.items():
        weights = model.to(device).state_dict()
        same = all(torch.equal(weights[key], value) for key, value in expected.items())
        line = f"  {name:44}{ratios.get(name, '1')!s:22}{'same' if same else 'other'} weights"
        if work.test is not None:
            scores = hookfit.evaluate(
                model, work.test, batch_size=500, metrics={"acc": hookfit.accuracy}, progress=False
            )
            line += f", test accuracy {scores['acc']:.4f}"
        print(line, flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder; else noise is used")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS + LARGE_WORKLOADS)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--quick", action="store_true", help="check that it runs; ignore the times")
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    parser.add_argument("--autotune", nargs="*", choices=tuned.ROWS, help="the rows to time")
    parser.add_argument("--seconds", type=float, default=50, help="of an --autotune run by hand")
    arguments = parser.parse_args()
    if arguments.autotune is not None and arguments.chart:
        parser.error("--autotune draws no chart. Leave --chart out.")
    warnings.simplefilter("ignore")

    device = arguments.device
    hardware = hardware_name(device)
    print(f"torch {torch.__version__} on {device} ({hardware}), {torch.get_num_threads()} threads")
    if arguments.autotune is not None:
        rows = arguments.autotune or tuned.default_rows(device)
        seconds = 0.05 if arguments.quick else arguments.seconds
        return tuned.compare_tuned(rows, arguments.data, device, seconds, arguments.quick)
    peers = {} if arguments.no_peers else installed_peers()
    results = {}
    usual = WORKLOADS if device.type == "cpu" else ("step", "transformer", *LARGE_WORKLOADS)
    for name in arguments.only or usual:
        work, hand, others = plan(name, arguments.data, arguments.quick, device, peers)
        rounds = work.rounds if device.type == "cpu" else min(work.rounds, 7)  # It has less noise.
        ratios = measure(work, hand, others, device, 1 if arguments.quick else rounds)
        results.setdefault(work.title, {}).update(ratios)
    if arguments.chart:
        from chart import draw

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
