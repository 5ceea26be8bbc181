import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import (
    NonFiniteLossError,
    PluginError,
    ResumeWarning,
    SkipStep,
    UsageError,
    evaluate,
    fit,
    hookimpl,
    predict,
    snapshot,
)
from hookfit_speed import AMP
from reference import (
    StopAt,
    adam,
    assert_same_weights,
    make_batches,
    make_loader,
    make_model,
    sgd,
    timeless,
)

# The first steps overflow, and the scale then keeps growing back into overflow.
RESTLESS = {"init_scale": 2.0**20, "growth_interval": 2}


def textbook(model, data, optimizer, dtype, *, epochs=1, accumulate=1, **scaling):
    """The loop of torch's AMP recipe. Returns the scale after each step."""
    optimizer, scales = optimizer(model), []
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16, **scaling)
    for _ in range(epochs):
        for index, (x, y) in enumerate(data, 1):
            with torch.autocast("cpu", dtype):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss / accumulate).backward()
            if index % accumulate == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scales.append(scaler.get_scale())
    return scales


class Steps:
    def __init__(self, amp):
        self.amp, self.scales, self.skipped = amp, [], []

    @hookimpl
    def on_step_end(self, skipped):
        self.scales.append(self.amp.scale)
        self.skipped.append(skipped)


def fused(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("optimizer", [sgd, adam, fused])
def test_fp16_is_the_grad_scaler_loop_bit_for_bit(optimizer, accumulate):
    data = make_loader(24, shuffle=True)
    options = {"epochs": 6, "accumulate": accumulate}
    expected = make_model(dropout=0.2, norm=True)
    scales = textbook(expected, data, optimizer, torch.float16, **options, **RESTLESS)

    steps = Steps(AMP("fp16", **RESTLESS))
    model = make_model(dropout=0.2, norm=True)
    plugins = [steps, steps.amp]
    state = fit(model, data, optimizer=optimizer, val=make_loader(4), plugins=plugins, **options)
    assert_same_weights(model, expected)
    assert steps.scales == scales
    assert any(steps.skipped[steps.skipped.index(False) :])
    assert state.history[-1]["loss_scale"] == scales[-1]


@pytest.mark.parametrize("plugin", ["amp", AMP(torch.bfloat16), pickle.loads(pickle.dumps(AMP()))])
def test_bf16_is_the_autocast_loop_bit_for_bit(plugin):
    expected = make_model(dropout=0.2)
    textbook(expected, make_loader(), sgd, torch.bfloat16, epochs=2)
    state = fit(make_model(dropout=0.2), make_loader(), optimizer=sgd, epochs=2, plugins=[plugin])
    assert_same_weights(state.model, expected)


def test_sparse_gradients():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 3))

    data = [(torch.tensor([0, 1, 1, 4]), torch.tensor([0, 1, 2, 0]))] * 10
    textbook(expected := build(), data, sgd, torch.float16, **RESTLESS)
    state = fit(build(), data, optimizer=sgd, plugins=[AMP("fp16", **RESTLESS)])
    assert_same_weights(state.model, expected)


def test_a_stop_at_any_step_resumes_exactly_and_an_instance_starts_afresh():
    amp = AMP("fp16", **RESTLESS)

    def run(*plugins, seed=0, **options):
        model, data = make_model(seed, dropout=0.2), make_loader(shuffle=True)
        return fit(model, data, optimizer=adam, epochs=3, plugins=[amp, *plugins], **options)

    expected = run()
    for step in range(1, 15):
        resumed = run(seed=9, resume=snapshot(run(StopAt(step))))
        assert_same_weights(resumed.model, expected.model)
        assert timeless(resumed.history)[-1] == timeless(expected.history)[-1]


@pytest.mark.parametrize(("then", "now"), [("fp16", "bf16"), ("bf16", "fp16")])
def test_a_resume_in_the_other_precision_warns(then, now):
    state = fit(make_model(), make_loader(), plugins=[AMP(then)])
    with pytest.warns(ResumeWarning, match=f"was {then} and is now {now}"):
        fit(make_model(), make_loader(), epochs=2, plugins=[AMP(now)], resume=state)


def test_hooks_listed_before_it_run_under_autocast_and_see_unscaled_gradients():
    seen = {}

    class Early:
        @hookimpl(wrapper=True)
        def run_forward(self):
            seen["autocast"] = torch.is_autocast_enabled("cpu")
            return (yield)

        @hookimpl(tryfirst=True)
        def on_gradients(self, state):
            seen["gradient"] = state.model[0].weight.grad.clone()

    [(x, y)] = data = make_batches(8)
    fit(make_model(), data, plugins=[Early(), AMP("fp16", init_scale=1024)])
    F.cross_entropy((model := make_model())(x), y).backward()
    assert seen["autocast"]
    torch.testing.assert_close(seen["gradient"], model[0].weight.grad, rtol=0, atol=1e-3)


def test_optimizers_that_share_a_parameter_unscale_it_once_and_skip_together():
    def halves(model):
        return [torch.optim.SGD(model.parameters(), lr=0.05) for _ in range(2)]

    def whole(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    data = make_batches(8) * 3
    steps = Steps(AMP("fp16", init_scale=2.0**20))
    textbook(expected := make_model(), data * 2, whole, torch.float16, init_scale=2.0**20)
    state = fit(make_model(), data, optimizer=halves, epochs=2, plugins=[steps.amp, steps])
    assert steps.skipped[0] and not steps.skipped[-1]
    assert_same_weights(state.model, expected, atol=1e-4)


@pytest.mark.parametrize(("hook", "grown"), [("on_batch_end", 2), ("on_gradients", 3)])
def test_a_step_that_another_hook_skips_counts_only_if_its_gradients_were_checked(hook, grown):
    @hookimpl(specname=hook)
    def skip(state):
        if state.step == 2:
            raise SkipStep

    amp, data = AMP("fp16", init_scale=1, growth_interval=1), make_batches(4, 4, 4)
    state = fit(make_model(), data, optimizer=sgd, plugins=[skip, amp])
    assert amp.scale == 2**grown
    textbook(expected := make_model(), data[::2], sgd, torch.float16)
    assert_same_weights(state.model, expected, atol=1e-4)


def test_a_closure_gives_unscaled_gradients_and_the_step_counts_once():
    @hookimpl
    def run_optimizer(state, closure):
        assert closure() < 5
        state.optimizers[0].step()

    data, steps = make_loader(48), Steps(AMP("fp16", **RESTLESS))
    scales = textbook(expected := make_model(), data, sgd, torch.float16, **RESTLESS)
    state = fit(make_model(), data, optimizer=sgd, plugins=[run_optimizer, steps.amp, steps])
    assert_same_weights(state.model, expected)
    assert steps.scales == scales


def test_a_loss_that_stays_nan_ends_the_run_unless_the_check_is_off():
    data = [(torch.full((2, 6), torch.nan), torch.tensor([0, 1]))] * 40
    model, amp = make_model(), AMP("fp16")
    with pytest.raises(NonFiniteLossError, match=r"at step 31 .*loss scale.*bf16"):
        fit(model, data, plugins=[amp])
    assert_same_weights(model, make_model())

    fit(model, data + make_batches(4), optimizer=sgd, check_finite=False, plugins=[amp])
    assert amp.scale == 2**-14
    assert not torch.equal(model[-1].bias, make_model()[-1].bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inference_runs_under_autocast_and_gives_float32(dtype):
    [(x, y)] = data = make_batches(8)
    with torch.autocast("cpu", dtype), torch.no_grad():
        logits = make_model()(x)
        loss = F.cross_entropy(logits, y).item()
    predictions = predict(make_model(), data, plugins=[AMP(dtype)])
    torch.testing.assert_close(predictions, logits.float(), rtol=0, atol=0)
    assert evaluate(make_model(), data, plugins=[AMP(dtype)]) == {"loss": loss}


def test_only_bf16_serves_lbfgs_half_parameters_and_a_replaced_backward():
    @hookimpl
    def run_backward(loss):
        loss.backward()

    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=2)

    def run(dtype, model, *plugins, **options):
        fit(model, make_batches(8), plugins=[AMP(dtype), *plugins], **options)

    run("bf16", make_model(), run_backward, optimizer=lbfgs)
    with pytest.raises(UsageError, match=r"LBFGS.*bf16"):
        run("fp16", make_model(), optimizer=lbfgs)
    with pytest.raises(UsageError, match=r"model\.float\(\)"):
        run("fp16", make_model().half())
    with pytest.raises(PluginError, match="each replace 'run_backward'"):
        run("fp16", make_model(), run_backward)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "'bf16' or 'fp16'"),
        ({"dtype": torch.float32}, "'bf16' or 'fp16'"),
        ({"init_scale": 8}, "would be ignored"),
        ({"dtype": "fp16", "init_scale": 0}, "cannot scale"),
        ({"dtype": "fp16", "init_scale": 1000}, "power of two"),
        ({"dtype": "fp16", "growth_interval": 0.5}, "whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        AMP(**options)


def test_fp16_on_a_gpu(device):
    data = [(x.to(device), y.to(device)) for x, y in make_loader(80)]
    expected, scaler = make_model().to(device), torch.amp.GradScaler(device, **RESTLESS)
    optimizer = sgd(expected)
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = F.cross_entropy(expected(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    state = fit(make_model().to(device), data, optimizer=sgd, plugins=[AMP("fp16", **RESTLESS)])
    assert_same_weights(state.model, expected)
