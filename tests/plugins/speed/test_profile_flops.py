"""Profile's FLOP count, peak memory and trace."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from plugins.distributed.ranks import on_ranks, rank
from torch import nn

import hookfit_speed.profile
from hookfit import UsageError, fit, hookimpl
from hookfit_speed import AMP, Compile, Profile, Recompute
from reference import assert_same_weights, make_batches, sgd

# For one sample: both forward products, both weights' gradients, and the hidden layer's gradient.
MLP_FLOPS = 2 * (2 * 6 * 8 + 3 * 8 * 3)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def profiled(model, data, *plugins, profile=None, **options):
    profile = profile or Profile()
    fit(model, data, optimizer=sgd, plugins=[profile, *plugins], progress=False, **options)
    return profile


def of_function(function, *shapes):
    """The profile of a step that differentiates `function` by tensors of these shapes."""
    model = nn.ParameterList(torch.randn(shape) / 100 for shape in shapes)
    return profiled(model, make_batches(1, 1, 1), forward=lambda m, _: function(*m).mean())


def profiler_is_on():
    return torch.autograd._profiler_enabled()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_mlp_with_a_short_batch_in_the_counted_step(accumulate, capfd):
    sizes = [4] * (3 * accumulate - 1) + [1]
    profile = profiled(mlp(), make_batches(*sizes), accumulate=accumulate, val=make_batches(9))
    assert profile.flops_per_step == pytest.approx(MLP_FLOPS * sum(sizes) / 3)
    printed = capfd.readouterr()
    assert not profile.uncounted and "at least" not in printed.out and not printed.err


def test_grouped_strided_and_transposed_convolutions():
    profile = of_function(
        lambda x, w: F.conv2d(x, w, stride=2, groups=4), (2, 4, 9, 9), (8, 1, 3, 3)
    )
    assert profile.flops_per_step == 3 * 2 * (2 * 8 * 4 * 4) * (3 * 3)
    profile = of_function(lambda x, w: F.conv_transpose1d(x.detach(), w), (2, 4, 9), (4, 5, 3))
    assert profile.flops_per_step == 2 * 2 * (2 * 4 * 9) * (5 * 3)


def test_the_cpus_fused_attention():
    profile = of_function(F.scaled_dot_product_attention, *[(2, 3, 5, 8)] * 3)
    # Two products forward. Four backward, and one to compute the scores again.
    assert profile.flops_per_step == 7 * 2 * (2 * 3) * (5 * 5 * 8)
    assert not profile.uncounted


@torch.library.custom_op("hookfit_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.eye(4).to_sparse() @ x, "aten::addmm"),
        (lambda x: nn.LSTM(4, 4)(x[None])[0], "aten::mkldnn_rnn_layer"),
        (lambda x: torch.fft.rfft(x).abs(), "aten::_fft_r2c"),
        (lambda x: x + doubled(x.detach()), "hookfit_tests::doubled"),
    ],
)
def test_operators_without_a_formula_are_named(function, name, capsys):
    profile = of_function(function, (4, 4))
    assert name in profile.uncounted and profile.flops_per_step == 0
    printed = capsys.readouterr().out
    assert "Compute: at least" in printed and name in printed


def test_common_layers_are_not_reported_as_missed():
    def function(x):
        x = F.interpolate(F.group_norm(x, 2), scale_factor=2, mode="bilinear")
        return F.normalize(F.gelu(F.max_pool2d(x, 2))).lgamma().cummax(0)[0].softmax(1)

    assert of_function(function, (2, 4, 3, 3)).uncounted == []


def test_steps_of_unequal_work_are_called_an_estimate(capsys):
    data = [torch.randn(2, length, 6) for length in range(1, 11)]
    profiled(mlp(), data, forward=lambda model, x: model(x).mean())
    assert "estimate from 2 steps" in capsys.readouterr().out


def test_recorded_steps_do_not_distort_the_times(monkeypatch):
    spent = []
    monkeypatch.setattr(hookfit_speed.profile, "perf_counter", lambda: float(sum(spent)))

    def spend(seconds):
        spent.append(1000 if profiler_is_on() else seconds)

    class Slow(list):
        def __iter__(self):
            return (spend(1) or batch for batch in list.__iter__(self))

    model = mlp()
    model.register_forward_pre_hook(lambda module, _: spend(2) if module.training else None)
    profile, data = Profile(trace="trace.json", trace_steps=2), Slow(make_batches(*[4] * 12))
    profiled(model, data, profile=profile, val=make_batches(4), val_every_steps=4)
    assert spent.count(1000) == 2 + 2 * 2  # Two counted steps. Two traced ones, with their data.
    assert profile.seconds["forward"] == 24
    assert profile.seconds["data"] == pytest.approx(12, abs=0.3)
    assert profile.flops_per_s == pytest.approx(4 * MLP_FLOPS / 3, rel=0.02)


def test_the_trace_has_its_steps_and_no_validation():
    profile = Profile(trace="traces/a.json", trace_after=2, trace_steps=4)
    data = make_batches(*[4] * 8)
    profiled(mlp(), data, profile=profile, val=make_batches(4), val_every_steps=4, run_dir="run")
    assert profile.trace_path.resolve() == Path("run/traces/a.json").resolve()
    events = json.loads(profile.trace_path.read_text())["traceEvents"]
    names = [each["name"] for each in events]
    assert [names.count(each) for each in ("forward", "optimizer", "aten::relu")] == [4, 4, 4]


@pytest.mark.parametrize("step", [3, 5])
def test_an_error_in_a_recorded_step_leaves_no_profiler_running(step):
    @hookimpl
    def on_gradients(state):
        if state.step == step:
            raise KeyError

    profile = Profile(trace="trace.json")
    with pytest.raises(KeyError):
        profiled(mlp(), make_batches(*[4] * 6), on_gradients, profile=profile)
    assert not profiler_is_on() and (profile.trace_path is not None) == (step == 5)


def test_it_says_why_there_is_no_trace_or_count(capsys):
    profiled(mlp(), make_batches(4, 4), profile=Profile(trace="trace.json"))
    printed = capsys.readouterr().out
    assert "did not get past step 3" in printed and "Compute: not counted" in printed
    with torch.profiler.profile() as outer:
        profiled(mlp(), make_batches(*[4] * 5), profile=Profile(trace="trace.json"))
    assert "since another torch profiler was running" in capsys.readouterr().out
    assert sum(each.name == "aten::relu" for each in outer.events()) == 5
    Path("file").touch()
    profiled(mlp(), make_batches(*[4] * 7), profile=Profile(trace="file/a.json"), run_dir=".")
    assert "cannot be written" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"trace": True}, {"trace": "a"}, {"trace_after": 1}, {"trace_steps": 0}, {"flops": "no"}],
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Profile(**options)


def transformer_run(*plugins):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = nn.Sequential(layer, nn.Dropout(0.2), nn.Flatten(), nn.Linear(40, 3))
    data = [(torch.randn(4, 5, 8), torch.randint(3, (4,))) for _ in range(28)]
    return fit(model, data, accumulate=2, plugins=plugins, progress=False).model


@pytest.mark.parametrize("others", [[], [AMP("bf16")], [Recompute("0")]])
def test_counting_and_tracing_change_no_bit(others):
    profile = Profile(trace="trace.json")
    assert_same_weights(transformer_run(profile, *others), transformer_run(*others))
    assert profile.flops_per_step and profile.trace_path and not profile.uncounted


@pytest.mark.slow
def test_compiled_code_stays_compiled_and_its_compiling_is_not_counted():
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    torch.compiler.reset()
    # The new shape makes torch compile again in the counted step.
    profile = profiled(mlp(), make_batches(4, 4, 2, 2), Compile(backend=backend))
    assert len(calls) == 4 and profile.flops_per_step == 3 * MLP_FLOPS
    assert profile.uncounted == ["kernels generated by torch.compile"]
    compiled = Compile(backend="aot_eager")
    observed = transformer_run(Profile(trace="trace.json"), compiled)
    assert_same_weights(observed, transformer_run(compiled))


@pytest.mark.slow
@on_ranks(2)
def test_each_process_counts_and_traces_its_own_work():
    profile = Profile(trace="trace.json")
    assert_same_weights(transformer_run("ddp", profile), transformer_run("ddp"))
    assert profile.trace_path.name == ["trace.json", "trace.rank1.json"][rank()]
    for kind in ("ddp", "fsdp"):
        profile = profiled(mlp(), make_batches(*[4] * 6), kind)
        assert (profile.flops_per_step, profile.uncounted) == (4 * MLP_FLOPS, [])


PEAKS = """
import torch, hookfit, hookfit_speed
profile = hookfit_speed.Profile()
for mib in (0, 1024, 0):
    forward = lambda model, x: torch.ones(mib * 2**18).sum() + model(x).sum()
    hookfit.fit(torch.nn.Linear(1, 1), [torch.ones(1, 1)], forward=forward, plugins=[profile])
    print("MiB", profile.peak_memory // 2**20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not report the peak")
def test_peak_memory_of_the_process():
    # Through a shell, because Linux starts a program at the peak of the process that it replaces.
    command = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, PEAKS]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    before, during, _ = (int(line.split()[1]) for line in lines if line.startswith("MiB"))
    assert during - before == pytest.approx(1024, abs=40)
    reports = [line for line in lines if line.startswith("Peak memory")]
    assert "in this process" in reports[1] and "at most" in reports[2]
