"""Every plugin of this repository on an accelerator. A new plugin needs one row in `ROWS`."""

from typing import NamedTuple

import pytest
import torch
from devices.steps import STEPS, assert_waits_a_step, moved
from plugins.devkit.test_first_party import first_party
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import HookfitWarning, accuracy, fit, hookimpl, plugin, snapshot
from reference import StopAt, adam, assert_same_weights, hand_loop, timeless


def make_model(seed=0, channels=3):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, channels, 2), nn.Dropout(0.3), nn.Flatten(), nn.Linear(4 * channels, 3)
    return nn.Sequential(*layers)


def make_loader(batches, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(batches * 4, 2, 3, 3, generator=generator), torch.arange(batches * 4) % 3
    return DataLoader(TensorDataset(x, y), 4, shuffle=True, generator=generator)


def teacher():
    with torch.random.fork_rng():
        return make_model(5, channels=4)


class Row(NamedTuple):
    name: str
    options: dict
    same_weights: bool
    waits: tuple[int, int]

    def make(self):
        if self.name in ("mlflow", "wandb"):  # A machine with a GPU may lack these large clients.
            pytest.importorskip(self.name)
        options = {
            key: teacher() if each is teacher else each for key, each in self.options.items()
        }
        return plugin(self.name, **options)


def row(name, *, same_weights=False, waits=(0, 1), **options):
    """A plugin with its options, which should make it act within two epochs of three steps.

    Args:
        same_weights: Whether it leaves the hand loop's weights, bit for bit.
        waits: How often the host waits in an ordinary step, without and with `check_finite`.
    """
    return pytest.param(Row(name, options, same_weights, waits), id=name)


ROWS = [
    row("amp"),
    row("amp", dtype="fp16", init_scale=2.0**10, growth_interval=2, waits=(1, 1)),
    row("autotune"),
    row("autotune", same_weights=True, exact=True),
    row("channels-last"),
    row("checkpoint", same_weights=True, monitor="val/loss"),
    row("checkpoint", same_weights=True, background=True),
    row("clip", max_norm=0.1, value=0.01),
    row("compile", same_weights=True, backend="eager"),
    row("csv", same_weights=True),
    row("ddp", same_weights=True),
    row("distill", teacher=teacher, features={"2": "2"}),
    row("distill", teacher=teacher, cache=True, waits=(2, 3)),  # It reads keys and logits.
    row("doctor", same_weights=True, waits=(3, 4)),  # In its first steps it reads every batch.
    row("early-stop", patience=2, min_delta=10, restore_best=True),
    row("ema", decay=0.5),
    row("fast-batches", same_weights=True),
    row("fast-batches", same_weights=True, resident=True),
    row("freeze", patterns="0.*", thaw_epoch=2),
    row("fsdp", same_weights=True),
    row("fused-optimizer"),
    row("keep-memory", same_weights=True),
    row("layer-stats", same_weights=True),
    row("lazy-logits", same_weights=True),
    row("log", same_weights=True),
    row("log-rates", same_weights=True),
    row("loss-summary", same_weights=True),
    row("matmul-precision"),
    row("micro-batch", same_weights=True),
    row("micro-batch", size=3),
    row("mirror", same_weights=True, url="file://mirror"),
    row("mixup"),
    row("mlflow", same_weights=True),
    row("one-cycle"),
    row("plateau", patience=0, threshold=0.9),
    row("plot", same_weights=True),
    row("prefetch", same_weights=True),
    row("profile", same_weights=True, waits=(10, 11)),  # It waits in order to time each part.
    row("recompute", same_weights=True, blocks=["0", "1", "3"]),
    row("rollback", same_weights=True, waits=(1, 1)),  # It must know the loss before the update.
    row("run-info", same_weights=True),
    row("schedule", factory=torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5),
    row("table", same_weights=True),
    row("tensorboard", same_weights=True),
    row("threads", same_weights=True, count=1),
    row("time-limit", same_weights=True, hours=1),
    row("trim-padding", same_weights=True),
    row("wandb", same_weights=True),
    row("warmup-cosine", warmup=0.3),
    row("warmup-stable-decay", warmup=0.3, decay=0.4),
]


def test_no_plugin_is_left_out():
    # SavePretrained needs a Transformers model, and does nothing until the run has ended.
    assert {each.id for each in ROWS} == first_party() - {"save-pretrained"}


class StopAndSave(StopAt):
    @hookimpl
    def on_save_point(self, state):
        if state.step == self.step:
            self.saved = snapshot(state)


def common_options(device, run_dir):
    options = {"optimizer": adam, "val": list(make_loader(1, 2)), "metrics": {"acc": accuracy}}
    return options | {"device": device, "run_dir": run_dir, "progress": False}


@pytest.mark.parametrize("row", ROWS)
def test_the_weights_and_an_exact_resume(device, row):
    def run(run_dir, *others, seed=0, resume=None):
        options = common_options(device, run_dir) | {"plugins": [row.make(), *others]}
        return fit(make_model(seed), make_loader(3), epochs=2, resume=resume, **options)

    unbroken = run("unbroken")
    run("broken", stop := StopAndSave(4))
    # Checkpoint resumes by itself, from its files.
    resumed = run("broken", seed=9, resume=None if row.name == "checkpoint" else stop.saved)
    assert resumed.resumed and {each.device.type for each in resumed.parameters()} == {device}
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)

    if row.same_weights:
        loader = make_loader(3)
        both_epochs = moved([*loader, *loader], device)
        assert_same_weights(unbroken.model, hand_loop(make_model().to(device), both_epochs, adam))


def test_a_warning_says_that_bf16_is_emulated(device, monkeypatch):
    def run(has_hardware):
        def is_supported(including_emulation=True):
            return has_hardware or including_emulation

        module = torch.get_device_module(device)
        monkeypatch.setattr(module, "is_bf16_supported", is_supported, raising=False)
        fit(make_model(), make_loader(1), device=device, plugins=["amp"])

    run(has_hardware=True)
    with pytest.warns(HookfitWarning, match="emulates bf16"):
        run(has_hardware=False)


def test_fp16_with_clip_waits_for_the_overflow_and_then_for_the_norm(device):
    plugins = [plugin("amp", dtype="fp16", init_scale=1), plugin("clip", max_norm=1)]
    assert_waits_a_step(2, make_model(), make_loader(STEPS), device=device, plugins=plugins)


@pytest.mark.parametrize("check_finite", [False, True])
@pytest.mark.parametrize("row", ROWS)
def test_waits(device, row, check_finite):
    options = common_options(device, "run") | {"plugins": [row.make()]}
    expected, data = row.waits[check_finite], make_loader(STEPS)
    assert_waits_a_step(expected, make_model(), data, check_finite=check_finite, **options)
