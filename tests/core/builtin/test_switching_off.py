"""The kernel alone, and what goes with each built-in plugin that is switched off."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hookfit import (
    HookfitWarning,
    PluginError,
    ResumeWarning,
    UsageError,
    builtin_plugins,
    describe,
    evaluate,
    fit,
    predict,
    snapshot,
)
from reference import (
    StopAt,
    adam,
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    run_python,
    sgd,
    timeless,
)

ALL_OFF = [f"no:{builtin.name}" for builtin in builtin_plugins()]


def train(model, data, *plugins, **options):
    return fit(model, data, plugins=plugins, **{"optimizer": sgd, "progress": False, **options})


@pytest.mark.parametrize("off", [ALL_OFF, *([switch] for switch in ALL_OFF)], ids=" ".join)
def test_fit_gives_the_hand_loops_weights(off):
    def build():
        return make_model(dropout=0.3, norm=True), make_loader(22, shuffle=True)

    state = train(*build(), *off, optimizer=adam, epochs=3)
    assert len(state.hooks.builtin) == len(ALL_OFF) - len(off)
    assert_same_weights(state.model, hand_loop(*build(), adam, epochs=3))


def test_the_kernel_alone_accumulates_validates_and_predicts():
    data, val = make_batches(4, 2, 5, 3), make_batches(4, 1, seed=2)
    state = train(make_model(), data, *ALL_OFF, accumulate=2, val=val)
    expected = hand_loop(make_model(), [joined(data[:2]), joined(data[2:])])
    assert_same_weights(state.model, expected, atol=1e-6)
    x, y = joined(val)
    loss = pytest.approx(F.cross_entropy(expected(x), y).item())
    assert state.history[-1]["val/loss"] == loss
    assert evaluate(state.model, val, plugins=ALL_OFF, progress=False)["loss"] == loss
    found = predict(state.model, val, plugins=ALL_OFF, progress=False)
    torch.testing.assert_close(found, expected(x))


def test_the_kernel_alone_imports_no_built_in_plugin():
    run_python(
        """
        import sys, hookfit
        from reference import make_batches, make_model

        def imported(*packages):
            return [name for name in sys.modules if name.startswith(packages)]

        assert not imported("hookfit.builtin", "hookfit.toolkit")
        off = [f"no:{builtin.name}" for builtin in hookfit.builtin_plugins()]
        first = hookfit.fit(make_model(), make_batches(4, 4), val=make_batches(4), plugins=off)
        hookfit.fit(make_model(), make_batches(4, 4), epochs=2, resume=first, plugins=off)
        assert not imported("hookfit.builtin", "hookfit.toolkit")
        """
    )


@pytest.mark.parametrize("stop", [2, 6, 8])
@pytest.mark.parametrize(("saved_without", "resumed_without"), [(1, 1), (1, 0), (0, 1)])
def test_an_ordinary_run_resumes_exactly_with_or_without_them(stop, saved_without, resumed_without):
    def run(seed, *plugins, **options):
        model, data = make_model(seed, dropout=0.3), make_loader(22, shuffle=True)
        return train(model, data, *plugins, optimizer=adam, epochs=2, **options)

    saved = snapshot(run(0, StopAt(stop), *ALL_OFF * saved_without))
    resumed, unbroken = run(5, *ALL_OFF * resumed_without, resume=saved), run(0)
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)


@pytest.mark.parametrize("builtin", builtin_plugins(), ids=lambda builtin: builtin.name)
@pytest.mark.parametrize("in_first_run", [True, False])
def test_a_resume_is_called_inexact_if_it_needs_the_plugin(builtin, in_first_run, capsys):
    off = [f"no:{builtin.name}"]
    first = train(make_model(), make_batches(4), *off * in_first_run)
    resumed = train(
        make_model(), make_batches(4), *off * (not in_first_run), epochs=2, resume=first
    )
    needs_it = builtin.name in ("no-trace", "changes", "exact-data")
    assert [repr(builtin.name) in cause for cause in resumed.inexact] == [True] * needs_it
    assert ("may not be exact" in capsys.readouterr().err) == needs_it
    assert not first.inexact


def test_without_audit_nothing_is_said_of_a_run_that_trains_nothing():
    def run(*plugins):
        train(make_model(), make_batches(4), *plugins, weight=lambda batch: 0)

    with pytest.warns(HookfitWarning, match="Nothing was trained"):
        run()
    run("no:audit")  # The suite turns any warning into an error.


def test_without_splits_nothing_is_said_of_a_loss_that_does_not_add_up():
    def run(*plugins):
        def root_of_mean(scores, target):
            return F.cross_entropy(scores, target).sqrt()

        return train(make_model(), make_batches(4, 4), *plugins, loss=root_of_mean, accumulate=2)

    with pytest.warns(HookfitWarning, match="may differ from one step on its batches joined"):
        warned = run()
    assert_same_weights(run("no:splits").model, warned.model)


def test_without_no_trace_validation_draws_from_trainings_generator():
    def run(*plugins, **options):
        model = make_model(dropout=0.5)
        return train(model, make_batches(4), *plugins, epochs=2, **options).model[0].weight

    assert torch.equal(run(val=make_loader()), run())
    assert not torch.equal(run("no:no-trace", val=make_loader()), run())


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(("plugins", "calls"), [([], 4), (["no:changes"], 2)])
def test_without_changes_a_plain_attribute_starts_again(plugins, calls):
    first = train(Counting(6, 3), make_batches(4, 4), *plugins)
    resumed = train(Counting(6, 3), make_batches(4, 4), *plugins, epochs=2, resume=first)
    assert resumed.model.calls == calls


class Unrepeatable(IterableDataset):
    seeds = itertools.count()

    def __iter__(self):
        return zip(*make_tensors(16, seed=next(self.seeds)), strict=True)


def test_without_exact_data_other_batches_give_no_warning():
    def run(*plugins):
        first = train(make_model(), DataLoader(Unrepeatable(), 4), StopAt(2), *plugins)
        return train(make_model(), DataLoader(Unrepeatable(), 4), *plugins, resume=first)

    with pytest.warns(ResumeWarning):
        assert run().inexact
    assert run("no:exact-data").step == 4


def test_without_describe_there_is_no_description():
    state = train(make_model(), make_batches(4), "no:describe")
    with pytest.raises(UsageError, match="no:describe"):
        describe(state)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("no:split", "Did you mean 'no:splits'"),
        ("no:csv", "Any other plugin is off unless you list it"),
        ("no:", "names no built-in plugin"),
        ("audit", "built in"),
    ],
)
def test_a_wrong_name_is_an_error(given, message):
    with pytest.raises(PluginError, match=message):
        train(make_model(), make_batches(4), given)


def test_a_switch_is_no_plugin():
    state = train(make_model(), make_batches(4), "no:audit", "no:audit", "ema")
    assert list(state.hooks.plugins) == ["EMA"]
    assert list(describe(state)["plugins"]) == ["EMA"]
