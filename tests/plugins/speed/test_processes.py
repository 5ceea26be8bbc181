"""The speed plugins in two real processes, which run this file."""

import contextlib
import io
import os
import subprocess
import sys

import pytest
import torch
from plugins.speed.tuning_clock import (
    clock,
    make_cnn,
    make_image_loader,
    make_linear,
    make_regression,
)
from torch import nn

from hookfit import UsageError, fit, get_weights, hookimpl, snapshot
from hookfit_speed import AMP, Autotune, ChannelsLast, Compile, FastBatches, Profile
from reference import ROOT, StopAt, make_batches, make_loader, make_model, sgd

pytestmark = pytest.mark.slow


def train(*plugins, model=None, data=None, **options):
    model = make_model(dropout=0.2) if model is None else model
    data = make_loader(22, shuffle=True) if data is None else data
    return fit(model, data, optimizer=sgd, epochs=2, plugins=plugins, progress=False, **options)


def weights(state):
    return {name: value.clone() for name, value in get_weights(state.model).items()}


def overflow_in_one_shard(parallel):
    amp, skips = AMP("fp16", init_scale=256, growth_interval=3), []

    class Spoil:
        @hookimpl
        def on_batch_end(self, state):
            if state.step == 2 and state.world.rank == 1:
                gradient = state.model[0].weight.grad
                (gradient.to_local() if parallel == "fsdp" else gradient)[0, 0] = torch.inf

        @hookimpl
        def on_step_end(self, skipped):
            skips.append(skipped)

    state = train(Spoil(), parallel, amp, model=make_model(), data=make_batches(*[4] * 6))
    return skips, amp.scale, weights(state)


def convolve(*plugins):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (3, 1)), nn.Flatten())
    try:
        return weights(train(*plugins, model=model))
    except UsageError as error:
        return str(error)


def tune(parallel):
    """The processes see different gains, and channels-last fails in only one of them."""

    class Flatten(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1) if rank else x

    def run(*plugins, **options):
        return train(*plugins, parallel, model=make_cnn(Flatten()), data=data, **options)

    rank, data = torch.distributed.get_rank(), make_image_loader(38)
    autotune = Autotune(without="compile", seconds=1000)
    with clock({"amp", "channels-last", "fused-optimizer"} if rank else {"amp", "channels-last"}):
        tuned, choice = weights(run(autotune)), autotune.choice
        plain = weights(run(*autotune.plugins()))
        resumed = weights(run(autotune, resume=snapshot(run(autotune, StopAt(4)))))
    return choice, tuned, plain, resumed


def outgrow_bf16():
    """Only one process sees it: the other's batches are all 0, so it has no error."""

    def run(*plugins, **options):
        model = make_linear()
        model[1].bias = None
        options |= {"loss": nn.MSELoss(), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        return fit(model, data, steps=150, plugins=[*plugins, "ddp"], progress=False, **options)

    blank = torch.zeros(64, 16), torch.zeros(64, 1)
    data = [batch for real in make_regression() for batch in (blank, real)]
    autotune = Autotune(without="compile", seconds=1000)
    with clock({"amp"}):
        stopped = snapshot(run(autotune, StopAt(30)))
        resumed = weights(run(autotune, resume=stopped))
        tuned = weights(run(autotune))
    return stopped["plugins"]["Autotune"]["choice"], autotune.choice, tuned, resumed


def work():
    found = {"outgrown": outgrow_bf16()}
    for name in ("ddp", "fsdp"):
        stopped = snapshot(train(FastBatches(), name, StopAt(4)))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            profiled = weights(train(Profile(), name, AMP("fp16", init_scale=256)))
        found[name] = {
            "plain": weights(train(name)),
            "same": [
                weights(train(FastBatches(), name)),
                weights(train(name, FastBatches(), resume=stopped)),
                weights(train(Compile(backend="eager"), name)),
            ],
            "profiled": (printed.getvalue(), profiled),
            "overflow": overflow_in_one_shard(name),
            "layouts": [convolve(name), convolve(ChannelsLast(), name)],
            "reversed": convolve(name, ChannelsLast()),
            "tuned": tune(name),
        }
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, __file__]
    ranks = [subprocess.Popen([*command, rank], cwd=folder, env=env) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_fast_batches_and_compile_change_no_weight(results, name):
    for rank in results:
        for each in rank[name]["same"]:
            torch.testing.assert_close(each, results[0][name]["plain"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_an_overflow_in_one_process_skips_the_step_in_all(results, name):
    batches = make_batches(8, 8, 8)
    expected = make_model()
    fit(expected, [batches[0], batches[2], *batches], optimizer=sgd)
    for rank in results:
        skips, scale, trained = rank[name]["overflow"]
        assert (skips, scale) == ([False, True, False, False, False, False], 256)
        torch.testing.assert_close(trained, expected.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_only_rank_zero_prints_a_profile(results, name):
    (first, trained), (second, _) = (rank[name]["profiled"] for rank in results)
    assert f"plugin {name.upper()}" in first
    assert not second
    torch.testing.assert_close(trained, results[0][name]["plain"], rtol=0, atol=1e-3)


def test_channels_last_works_under_ddp_and_is_refused_under_fsdp(results):
    for rank in results:
        plain, first = rank["ddp"]["layouts"]
        torch.testing.assert_close([first, rank["ddp"]["reversed"]], [plain, plain])
        assert "contiguous" in rank["fsdp"]["layouts"][1]
        assert "contiguous" in rank["fsdp"]["reversed"]


@pytest.mark.parametrize(
    ("name", "expected"), [("ddp", {"fast-batches", "amp"}), ("fsdp", {"fast-batches"})]
)
def test_all_processes_make_the_same_choice(results, name, expected):
    for rank in results:
        choice, tuned, plain, resumed = rank[name]["tuned"]
        assert choice.keys() == expected
        torch.testing.assert_close([plain, resumed], [tuned, tuned], rtol=0, atol=0)


def test_all_processes_return_to_float32_together(results):
    def error_of(slopes):
        return sum(nn.functional.mse_loss(x @ slopes.T, y) for x, y in make_regression())

    slopes = make_linear()[1].weight
    optimizer = torch.optim.SGD([slopes], 0.1)
    for x, y in (make_regression() * 19)[:150]:
        optimizer.zero_grad()
        (nn.functional.mse_loss(x @ slopes.T, y) / 2).backward()  # The other process adds 0.
        optimizer.step()
    for rank in results:
        early, late, tuned, resumed = rank["outgrown"]
        assert "amp" in early and "amp" not in late
        assert error_of(tuned["1.weight"]) < 5 * error_of(slopes)
        torch.testing.assert_close(resumed, tuned, rtol=0, atol=0)


if __name__ == "__main__":
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    torch.save(work(), f"{sys.argv[1]}.pt")
    torch.distributed.destroy_process_group()
