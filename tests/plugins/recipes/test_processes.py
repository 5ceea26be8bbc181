"""The recipes and schedulers in two real processes, which run this file, against one process."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn

from hookfit import evaluate, fit, get_weights, snapshot
from hookfit_distributed import FSDP
from hookfit_recipes import EMA, Clip, EarlyStop, Freeze, Mixup, TimeLimit
from hookfit_schedulers import Plateau, WarmupCosine, find_lr
from reference import ROOT, StopAt, joined, make_batches, make_model, timeless

pytestmark = pytest.mark.slow

HALVES = make_batches(4, 3, 5, 2, 4, 4)
WHOLE = [joined(HALVES[start : start + 2]) for start in (0, 2, 4)]
VAL = make_batches(6, 5, seed=2)


class Scaled(nn.Module):
    """A loss whose parameter stays whole where the model's are sharded."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, prediction, target):
        return nn.functional.cross_entropy(prediction * self.scale, target)


def train(parallel, *plugins, norm=False, **options):
    loss = Scaled()

    def optimizer(model):
        groups = [{"params": model.parameters()}, {"params": loss.parameters()}]
        return torch.optim.SGD(groups, lr=0.3, momentum=0.9, weight_decay=0.01)

    joining = {"ddp": ["ddp"], "fsdp": [FSDP(nn.Linear)], None: []}[parallel]
    options = {"loss": loss, "optimizer": optimizer, "val": VAL, "epochs": 4, **options}
    data, plugins = HALVES if parallel else WHOLE, [*plugins, *joining]
    return fit(make_model(norm=norm), data, plugins=plugins, progress=False, **options)


def outcome(state, **more):
    return {"weights": get_weights(state.model), "history": timeless(state.history), **more}


def numbers(parallel):
    """What must not depend on the number of processes."""
    found = {}
    ema = EMA(0.5)
    state = train(parallel, ema, Clip(0.4, value=0.1), WarmupCosine(2), Freeze("0", thaw_epoch=2))
    plugins = [ema, *filter(None, [parallel])]
    score = evaluate(state.model, VAL, plugins=plugins, progress=False)
    found["averaged"] = outcome(state, averages=ema.weights, score=score)

    stop = EarlyStop(patience=2, restore_best=True)
    state = train(parallel, stop, EMA(0.5), Plateau(patience=0), Clip(0.3, norm_type=torch.inf))
    found["stopped early"] = outcome(state, best=stop.best_step)
    for each in found.values():
        for record in each["history"]:
            del record["kind"]

    joining = ["ddp"] if parallel == "ddp" else []
    if parallel != "fsdp":
        data = HALVES if parallel else WHOLE
        found["curve"] = find_lr(make_model(), data, end=0.1, steps=10, plugins=joining).losses
    return found


def resumed_and_unbroken(parallel):
    def run(*more, **options):
        plugins = EMA(0.5), Mixup(), Clip(0.4), WarmupCosine(), Freeze(["0", "1"], 3), EarlyStop()
        state = train(parallel, *plugins, *more, norm=True, epochs=3, **options)
        return state, outcome(state, averages=plugins[0].weights)

    return run(resume=snapshot(run(StopAt(4))[0]))[1], run()[1]


def work(rank):
    found = {kind: (numbers(kind), resumed_and_unbroken(kind)) for kind in ("ddp", "fsdp")}
    found["late"] = train("ddp", TimeLimit(1e-9 if rank else 3600)).step
    torch.save(found, f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "PYTHONPATH": str(ROOT / "tests")}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__],
            cwd=folder,
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_processes_give_the_numbers_of_one(ranks, kind):
    expected = numbers(None)
    assert expected["stopped early"]["best"] < expected["stopped early"]["history"][-1]["step"]
    if kind == "fsdp":
        del expected["curve"]
    for found in ranks:
        torch.testing.assert_close(found[kind][0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_resume_is_exact_and_alike_in_both_processes(ranks, kind):
    unbroken = ranks[0][kind][1][1]
    for found in ranks:
        resumed = found[kind][1][0]
        assert resumed["history"] == unbroken["history"]
        for key in ("weights", "averages"):
            torch.testing.assert_close(resumed[key], unbroken[key], rtol=0, atol=0)


def test_one_process_out_of_time_stops_both(ranks):
    assert [found["late"] for found in ranks] == [1, 1]


if __name__ == "__main__":
    work(int(os.environ["RANK"]))
