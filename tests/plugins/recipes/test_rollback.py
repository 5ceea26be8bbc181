"""Rollback, against hand-written loops that never see the batches that it leaves out."""

import math
import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import (
    NonFiniteLossError,
    ResumeWarning,
    UsageError,
    evaluate,
    fit,
    get_weights,
    hookimpl,
    snapshot,
)
from hookfit_checkpoint import Checkpoint
from hookfit_distributed import FSDP
from hookfit_recipes import EMA, Clip, Freeze, Rollback, RollbackError
from hookfit_schedulers import WarmupCosine
from hookfit_speed import AMP, MicroBatch
from reference import ROOT, StopAt, adam, assert_same_weights, hand_loop, joined, timeless


def regressor(norm=True):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(16)] * norm
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, 1))


def batches(count, scaled=(), by=300.0, size=16, seed=0):
    """`scaled` has step numbers, which start at 1."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, size, 4, generator=generator)
    y = x[..., :1] - x[..., 1:2].abs() + 0.1 * torch.randn(count, size, 1, generator=generator)
    scales = [by if step in scaled else 1 for step in range(1, count + 1)]
    return [(a * scale, b * scale) for a, b, scale in zip(x, y, scales, strict=True)]


def without(data, steps):
    return [batch for step, batch in enumerate(data, 1) if step not in steps]


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def run(data, *plugins, model=None, **options):
    options = {"loss": F.mse_loss, "optimizer": adam, "progress": False, **options}
    return fit(model or regressor(), data, plugins=plugins, **options)


def by_hand(data, optimizer=adam, model=None):
    return hand_loop(model or regressor(), data, optimizer, loss=F.mse_loss)


class Damage:
    """Ruins the update of one step, after its loss and gradients have looked healthy."""

    def __init__(self, step, value=50.0):
        self.step, self.value = step, value

    @hookimpl
    def on_step_end(self, state):
        if state.step == self.step:
            with torch.no_grad():
                for parameter in state.parameters():
                    parameter.add_(self.value)


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.hidden = regressor(norm=False), torch.zeros(1)

    def forward(self, x):
        output = self.net(x) + self.hidden / 2
        self.hidden = output.detach().mean(0)
        return output


def test_a_recurrent_state_forgets_a_bad_batch():
    data = batches(30, scaled=[20], by=math.nan)
    model = run(data, Rollback(), model=Carrying()).model
    assert_same_weights(model, by_hand(without(data, [20]), model=Carrying()))


def test_a_recurrent_state_returns_with_the_weights():
    data, rollback = batches(30), Rollback(every_steps=10)
    model = run(data, Damage(24), rollback, model=Carrying()).model
    assert rollback.returns == [(26, 20)]
    assert_same_weights(model, by_hand(without(data, range(21, 27)), model=Carrying()))


@pytest.mark.parametrize("optimizer", [adam, slow_sgd])
def test_two_scaled_batches_cost_almost_nothing(optimizer, capsys):
    held_out, rollback = batches(4, seed=1), Rollback()

    def score(data, *plugins):
        model = run(data, *plugins, model=regressor(False), optimizer=optimizer, check_finite=False)
        return evaluate(model.model, held_out, loss=F.mse_loss, progress=False)["loss"]

    clean, spiked = score(batches(200)), batches(200, scaled=(40, 130))
    assert not score(spiked) < 2 * clean
    assert score(spiked, rollback) < 2 * clean
    assert (rollback.bad_steps, rollback.returns) == ([40, 130], [])
    assert "At step 130 the loss is" in capsys.readouterr().err


@pytest.mark.parametrize("by", [300.0, math.nan, math.inf])
def test_a_bad_batch_leaves_no_trace(by):
    data = batches(20, scaled=(7, 15), by=by)
    state = run(data, Rollback(), Clip(math.inf))
    assert_same_weights(state.model, by_hand(without(data, (7, 15))))
    assert math.isfinite(state.history[-1]["train/loss"])


def test_a_step_in_pieces_is_judged_as_a_whole():
    data, rollback = batches(20, scaled=[13]), Rollback()
    state = run(data, rollback, MicroBatch(size=8), model=regressor(False), accumulate=2)
    kept = without(data, (13, 14))
    expected = run(kept, MicroBatch(size=8), model=regressor(False), accumulate=2)
    assert_same_weights(state.model, expected.model)


def test_a_gradient_that_is_not_finite_under_a_finite_loss(capsys):
    @hookimpl
    def on_gradients(state):
        if state.step == 6:
            state.parameters()[2].grad[3] = math.inf

    data = batches(10)
    assert_same_weights(run(data, Rollback(), on_gradients).model, by_hand(without(data, [6])))
    assert "At step 6 a gradient is not finite" in capsys.readouterr().err


@pytest.mark.parametrize("value", [50.0, math.nan])
def test_damaged_weights_return_with_their_optimizer_and_averages(value, capsys):
    data, rollback, ema, expected = batches(24), Rollback(every_steps=5), EMA(0.8), EMA(0.8)
    state = run(data, rollback, ema, Damage(13, value))
    kept = without(data, range(11, 16))
    assert_same_weights(state.model, by_hand(kept))
    run(kept, expected)
    torch.testing.assert_close(ema.weights, expected.weights, rtol=0, atol=0)
    assert (state.step, rollback.returns) == (24, [(15, 10)])
    assert "weights of step 10, and leaving out the batches of steps 11 to 15" in (
        capsys.readouterr().err
    )


def test_a_damaged_copy_gives_way_to_the_one_before():
    data, rollback = batches(24), Rollback(every_steps=5, skip_steps=2)
    state = run(data, rollback, Damage(10))
    assert rollback.returns == [(12, 10), (15, 5)]
    assert_same_weights(state.model, by_hand(without(data, range(6, 18))))


def test_a_loss_that_grows_step_by_step_is_a_spike():
    data = batches(120)
    data[100:] = [(x, y + 1.2**index) for index, (x, y) in enumerate(data[100:])]
    with pytest.raises(RollbackError):
        run(data, Rollback(tries=1))


def test_a_schedule_goes_on_through_a_return():
    data, model = batches(20), regressor()
    optimizer = adam(model)
    for step, (x, y) in enumerate(data, 1):
        if not 10 < step <= 15:
            done = step - 1 if step <= 10 else step - 3  # Two steps were skipped.
            optimizer.param_groups[0]["lr"] = 0.01 * ((1 + math.cos(math.pi * (done / 20))) / 2)
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    assert_same_weights(
        run(data, WarmupCosine(0), Rollback(every_steps=5), Damage(13)).model, model
    )


def test_counters_in_parameter_groups_return_too():
    schedulefree = pytest.importorskip("schedulefree")

    def optimizer(model):
        return schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01, warmup_steps=14)

    data = batches(20)
    state = run(data, Rollback(every_steps=5), Damage(13), optimizer=optimizer)
    assert_same_weights(state.model, run(without(data, range(11, 16)), optimizer=optimizer).model)


def test_a_layer_that_thawed_after_the_copy_returns_too():
    rollback = Rollback(every_steps=8)
    state = run(batches(10), Freeze("0", thaw_epoch=2), rollback, Damage(12), steps=14)
    assert rollback.returns == [(14, 8)]
    assert_same_weights(state.model, run(batches(10)[:8], Freeze("0")).model)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)


def test_an_optimizer_with_a_closure():
    data = batches(12, size=64)
    state = run(data, Rollback(every_steps=3), Damage(7), optimizer=lbfgs)
    assert_same_weights(state.model, run(without(data, (7, 8, 9)), optimizer=lbfgs).model)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3},
        {"loss": lambda prediction, y: F.mse_loss(prediction, y) - 0.5},
        {"loss": nn.MSELoss(reduction="sum")},
    ],
    ids=["accumulated", "negative", "summed"],
)
def test_a_noisy_healthy_run_is_unchanged(options, capsys):
    data = batches(150, size=2)
    states = [
        run(data, *plugins, model=regressor(False), val=data[:2], epochs=2, **options)
        for plugins in ([Rollback(every_steps=7)], [])
    ]
    assert_same_weights(*(state.model for state in states))
    assert timeless(states[0].history) == timeless(states[1].history)
    assert not capsys.readouterr().err


def test_a_hard_batch_after_the_loss_has_fallen_to_nearly_0_is_no_spike():
    losses = [2.3 * 0.9**step for step in range(60)] + [1.5, 0.004, 0.004, 0.004, 9.0]
    rollback = Rollback(window=10)

    def forward(model, batch):
        return model(torch.zeros(2, 4)).sum() * 0 + batch[0]

    run(list(torch.tensor(losses)[:, None]), rollback, loss=None, forward=forward)
    assert rollback.bad_steps == [65]


def test_a_batch_whose_targets_are_all_ignored_is_not_bad():
    rollback, x = Rollback(), torch.randn(4, 4)
    data = [(x, torch.full((4,), -100 if step == 2 else 1)) for step in range(5)]
    run(data, rollback, model=nn.Linear(4, 2), loss=F.cross_entropy)
    assert not rollback.bad_steps


def test_fp16_overflows_are_not_bad_but_their_causes_are():
    rollback = Rollback(every_steps=5)
    data, amp = batches(30), AMP("fp16", init_scale=2**22)
    assert_same_weights(run(data, rollback, amp).model, run(data, amp).model)
    assert amp.scale < 2**20
    assert not rollback.bad_steps
    state = run(data, rollback, amp, Damage(23, math.nan))
    assert len(rollback.returns) == 1
    assert all(each.isfinite().all() for each in state.model.state_dict().values())


def test_it_gives_up_and_leaves_good_weights():
    data, model = batches(30, scaled=range(13, 31)), regressor()
    with pytest.raises(RollbackError, match=r"At step 16 the loss is .* used its 2 tries"):
        run(data, Rollback(every_steps=5, tries=2), model=model)
    assert_same_weights(model, by_hand(data[:5]))


def test_a_run_that_gave_up_goes_on_from_its_files(tmp_path):
    data = batches(30, scaled=range(13, 20))
    with pytest.raises(RollbackError):
        run(data, Rollback(every_steps=5, tries=1), Checkpoint(every_steps=1), run_dir=tmp_path)
    with pytest.warns(ResumeWarning, match="Rollback.skip_steps was 0 and is now 4"):
        state = run(data, Rollback(every_steps=5, skip_steps=4), Checkpoint(), run_dir=tmp_path)
    assert_same_weights(state.model, by_hand(without(data, range(6, 20))))


def test_tries_start_afresh_after_a_good_stretch():
    rollback = Rollback(every_steps=4, tries=1)
    run(batches(40, scaled=(10, 11, 20, 21, 30, 31)), rollback)
    assert [step for step, _ in rollback.returns] == [11, 21, 31]


@pytest.mark.parametrize(
    ("by", "error", "message"),
    [
        (math.nan, NonFiniteLossError, "At step 1 the loss is nan. That is before the first"),
        (300.0, RollbackError, "The loss spiked on the first step"),
    ],
)
def test_a_spike_on_the_first_step_is_an_error(by, error, message):
    model = regressor()
    with pytest.raises(error, match=message):
        run(batches(10, scaled=[1], by=by), Rollback(), model=model)
    assert_same_weights(model, regressor())


def everything():
    return Rollback(every_steps=5, skip_steps=1), EMA(0.8), WarmupCosine(2), Damage(20)


@pytest.mark.parametrize("step", [20, 22, 23])
def test_a_crash_before_during_or_after_a_return(step, tmp_path):
    @hookimpl
    def on_step_end(state):
        if state.step == step + 1:
            raise OSError("crash")

    data, resumed, unbroken = batches(60), everything(), everything()
    with pytest.raises(OSError, match="crash"):
        run(data, *everything(), Checkpoint(every_steps=step), on_step_end, run_dir=tmp_path)
    state = run(data, *resumed, Checkpoint(), run_dir=tmp_path)
    assert state.resumed
    assert_same_weights(state.model, run(data, *unbroken).model)
    torch.testing.assert_close(resumed[1].weights, unbroken[1].weights, rtol=0, atol=0)
    assert resumed[0].returns == unbroken[0].returns == [(22, 20), (24, 15)]


def test_a_return_on_a_device(device):
    data = batches(20)
    state = run(data, Rollback(every_steps=5), EMA(), Damage(13), device=device)
    assert_same_weights(state.model, run(without(data, range(11, 16)), device=device).model)


@pytest.mark.parametrize(
    "options", [{"factor": 1}, {"window": 0}, {"every_steps": 0.5}, {"tries": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(UsageError, match=f"Rollback.{next(iter(options))}="):
        Rollback(**options)


HALVES = batches(120, scaled=[14], size=8)  # Only the second process gets the scaled batch.


def outcome(parallel, *more, **options):
    rollback, ema, *_ = plugins = everything()
    joining = {"ddp": ["ddp"], "fsdp": [FSDP(nn.Linear)], None: []}[parallel]
    data = HALVES if parallel else [joined(HALVES[at : at + 2]) for at in range(0, 120, 2)]
    state = run(data, *plugins, *joining, *more, model=regressor(False), **options)
    found = {"weights": get_weights(state.model), "averages": ema.weights}
    return state, found | {"bad": rollback.bad_steps, "returns": rollback.returns}


def work(rank):
    found = {}
    for parallel in ("ddp", "fsdp"):
        saved = snapshot(outcome(parallel, StopAt(21))[0])
        found[parallel] = outcome(parallel)[1], outcome(parallel, resume=saved)[1]
    rollback, amp = Rollback(), AMP("fp16", init_scale=2**22)
    run(batches(30), rollback, amp, "ddp")
    found["fp16"] = rollback.bad_steps, amp.scale
    torch.save(found, f"{rank}.pt")


@pytest.mark.slow
def test_two_processes_do_what_one_does_and_resume_exactly(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "PYTHONPATH": str(ROOT / "tests")}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__],
            cwd=tmp_path,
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
    _, expected = outcome(None)
    assert expected["bad"][0] == 7
    assert expected["returns"]
    for rank in "01":
        found = torch.load(tmp_path / f"{rank}.pt")
        bad_steps, scale = found.pop("fp16")
        assert not bad_steps
        assert scale < 2**20
        for unbroken, resumed in found.values():
            torch.testing.assert_close(unbroken, expected, rtol=0, atol=1e-5)
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


if __name__ == "__main__":
    work(int(os.environ["RANK"]))
