import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hookfit import Output, SkipEpoch, SkipStep, World, evaluate, fit, hookimpl
from hookfit_console import LossSummary
from hookfit_console.tenths import Tenths
from reference import StopAt, make_batches, make_model

DATA = make_batches(*[1, 5, 2, 3] * 6, 7)


class Losses(list):
    """A forward function that keeps every sample's loss, batch by batch."""

    def __init__(self, reduction="mean"):
        self.reduction = reduction

    def __call__(self, model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        if model.training:
            self.append(each.detach())
        loss = getattr(each, self.reduction)()
        return Output(loss, logs={"double": 2 * loss}, reduction=self.reduction)


def expected(first, last, whole, factor=1):
    parts = {"first": first, "last": last, "all": whole}
    return pytest.approx({k: factor * torch.cat(v).mean().item() for k, v in parts.items()}, 1e-5)


class WithoutLength:
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize("data", [DATA, WithoutLength()])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_means_are_per_sample(data, reduction, capsys):
    summary, losses = LossSummary(), Losses(reduction)
    fit(make_model(), data, val=DATA, forward=losses, epochs=2, plugins=[summary])
    second = losses[25:]
    assert summary.means == {
        "loss": expected(second[:3], second[-3:], second),
        "double": expected(second[:3], second[-3:], second, 2),
    }
    first, last, whole = summary.means["double"].values()
    line = f"double: first 10% {first:.4f} last 10% {last:.4f} all {whole:.4f}"
    assert capsys.readouterr().out.splitlines()[-1].split() == line.split()


def test_masked_targets_do_not_count():
    x, y = make_batches(4)[0]
    masks = [[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 0]]
    data = [(x, y.masked_fill(torch.tensor(mask).bool(), -100)) for mask in masks]
    summary, model = LossSummary(), make_model()
    each = F.cross_entropy(model(x), y, reduction="none")
    fit(model, data, accumulate=3, plugins=[summary])
    mean = ((each[0] + each.sum()) / 5).item()
    assert list(summary.means["loss"].values()) == pytest.approx([mean] * 3)


def test_skipped_steps_and_a_cut_epoch():
    @hookimpl
    def on_gradients(state):
        if state.step in (1, 12):
            raise SkipStep if state.step == 1 else SkipEpoch

    summary, losses = LossSummary(), Losses()
    fit(make_model(), DATA, forward=losses, plugins=[summary, on_gradients])
    assert summary.means["loss"] == expected(losses[1:2], losses[10:11], losses[1:11])


@pytest.mark.parametrize("step", [2, 24, 25, 26])
def test_a_resume_gives_the_same_means(step):
    summary, again = LossSummary(), LossSummary()
    options = {"epochs": math.ceil(step / 25), "progress": False}
    fit(make_model(), DATA, plugins=[summary], **options)
    stopped = fit(make_model(), DATA, plugins=[LossSummary(), StopAt(step)], **options)
    fit(make_model(), DATA, plugins=[again], resume=stopped, **options)
    assert again.means == summary.means


def test_it_may_join_or_leave_at_a_resume():
    summary = LossSummary()
    stopped = fit(make_model(), DATA, plugins=[StopAt(9)])
    fit(make_model(), DATA, plugins=[summary], resume=stopped)
    assert summary.means["loss"]["first"] is None
    fit(make_model(), DATA, resume=fit(make_model(), DATA, plugins=[summary, StopAt(9)]))
    evaluate(make_model(), DATA, plugins=[summary])


def test_two_ranks_with_unequal_shares_agree(capsys):
    barrier, offered = threading.Barrier(2, timeout=60), [None, None]
    losses, summaries = [Losses(), Losses()], [LossSummary(), LossSummary()]

    def work(rank):
        def gather(value):
            offered[rank] = copy.deepcopy(value)
            barrier.wait()
            values = list(offered)
            barrier.wait()
            return values

        @hookimpl
        def get_world():
            return World(rank, 2, lambda tensor: sum(gather(tensor)), gather)

        plugins = [summaries[rank], get_world]
        fit(make_model(), DATA[2 * rank :], forward=losses[rank], plugins=plugins)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (0, 1)))
    long, short = losses[0], losses[1][:23]
    for summary in summaries:
        first, last = long[:3] + short[:3], long[22:] + short[22:]
        assert summary.means["loss"] == expected(first, last, long + short)
    assert len(capsys.readouterr().out.splitlines()) == 2


@given(st.integers(1, 6000), st.booleans())
def test_memory_is_bounded_and_the_tenths_are_close(steps, known):
    tenths = Tenths(steps if known else None)
    for step in range(1, steps + 1):
        tenths.add(step, {"step": (step, 1)})
    assert len(tenths.state_dict()["spans"]) <= 256
    (first, count), (last, last_count) = (each["step"] for each in tenths.ends())
    assert first == sum(range(1, int(count) + 1))
    assert last == sum(range(steps - int(last_count) + 1, steps + 1))
    slack = 0 if known or steps <= 256 else steps / 250
    assert [count, last_count] == pytest.approx([math.ceil(steps / 10)] * 2, abs=slack)


def test_on_cuda(device):
    cpu, cuda = LossSummary(), LossSummary()
    fit(make_model(), DATA, plugins=[cpu])
    fit(make_model(), DATA, plugins=[cuda], device=device)
    assert cuda.means["loss"] == pytest.approx(cpu.means["loss"], rel=1e-3)
