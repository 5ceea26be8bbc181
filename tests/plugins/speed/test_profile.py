"""The profiler reads a clock that only the tests move, so its sums are exact."""

import numpy as np
import pytest
import torch
from torch import nn

import hookfit_speed.profile
from hookfit import SkipStep, evaluate, fit, hookimpl, snapshot
from hookfit_speed import AMP, FastBatches, Profile
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    sgd,
)


@pytest.fixture
def spend(monkeypatch):
    spent = []
    monkeypatch.setattr(hookfit_speed.profile, "perf_counter", lambda: float(sum(spent)))
    return spent.append


@pytest.mark.parametrize("first", [False, True])
def test_each_second_goes_to_the_part_that_spent_it(spend, capsys, first):
    class Slow:
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            spend(0.5)
            return (spend(1) or batch for batch in self.batches)

    class Teacher:
        @hookimpl(wrapper=True, trylast=True)
        def run_forward(self):
            spend(100)
            output = yield
            spend(200)
            return output

    class Saver:
        @hookimpl
        def on_record(self):
            spend(1000)

        @hookimpl(trylast=True)
        def on_fit_end(self):
            spend(5000)

    def optimizer(model):
        built = sgd(model)
        built.register_step_pre_hook(lambda *_: spend(8))
        return built

    model, profile = make_model(), Profile()
    model.register_forward_pre_hook(lambda *_: spend(2))
    model[0].weight.register_hook(lambda _: spend(4))
    plugins = [Teacher(), Saver(), AMP("fp16", init_scale=1)]
    plugins.insert(0 if first else 3, profile)
    for _ in range(2):
        data, val = Slow(make_batches(4, 4, 4)), Slow(make_batches(4))
        fit(model, data, val=val, optimizer=optimizer, plugins=plugins, progress=False)
        assert profile.seconds == {
            "data": 3.5,
            "forward": 6,
            "backward": 12,
            "optimizer": 24,
            "validation": 3.5,
            "plugin Saver": 6000,
            "plugin Teacher": 1200,
            "plugin AMP": 0,
            "other": 0,
        }
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert lines[0] == ["Profile", "of", "3", "steps", "seconds", "share", "ms/step"]
        assert lines[6] == ["plugin", "Saver", "6000.000", "82.8%", "2000000.000"]
        assert lines[10][:3] == ["total", "7249.000", "100.0%"]


def test_a_closure_counts_as_forward_and_an_evaluation_as_its_callers(spend, capsys):
    profile = Profile()

    @hookimpl
    def run_optimizer(closure):
        closure()
        spend(8)

    @hookimpl
    def on_epoch_end(state):
        evaluate(state.model, make_batches(4), plugins=[profile])

    model = make_model()
    model.register_forward_pre_hook(lambda *_: spend(1))
    fit(model, make_batches(4), plugins=[profile, run_optimizer, on_epoch_end])
    spent = {name: seconds for name, seconds in profile.seconds.items() if seconds}
    assert spent == {"forward": 2, "optimizer": 8, "plugin on_epoch_end": 1}
    assert capsys.readouterr().out.count("Profile of 1 step ") == 1


def test_skips_and_errors_pass_through_and_the_table_is_still_printed(capsys):
    class Faulty:
        @hookimpl(wrapper=True)
        def run_backward(self, state):
            yield
            if state.step == 1:
                raise SkipStep

        @hookimpl(wrapper=True)
        def run_optimizer(self):
            try:
                return (yield)
            except KeyError as error:
                raise KeyboardInterrupt from error

    model = make_model()
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: {}["missing"])
    with pytest.raises(KeyboardInterrupt):
        fit(model, make_loader(), optimizer=optimizer, plugins=["profile", Faulty()])
    assert "Profile of 1 step " in capsys.readouterr().out


@pytest.mark.parametrize("plugins", [[Profile(), FastBatches()], [FastBatches(), Profile()]])
def test_training_and_resuming_are_unchanged_and_fast_batches_stay_fast(plugins):
    def run(*more, seed=0, **options):
        model, data = make_model(seed, dropout=0.3), make_loader(shuffle=True)
        return fit(model, data, optimizer=sgd, epochs=2, plugins=[*plugins, *more], **options)

    expected = hand_loop(make_model(dropout=0.3), make_loader(shuffle=True), epochs=2)
    with torch.profiler.profile() as trace:
        state = run(seed=9, resume=snapshot(run(StopAt(7))))
    assert_same_weights(state.model, expected)
    assert state.total_steps == 10
    assert not any("DataLoader" in event.name for event in trace.events())


def test_data_without_a_length_whose_batches_are_arrays():
    def forward(model, batch):
        return model(torch.from_numpy(batch)).sum()

    data = (np.ones((2, 2), "float32") for _ in range(3))
    state = fit(nn.Linear(2, 1), data, forward=forward, plugins=[Profile()])
    assert (state.step, state.total_steps) == (3, None)
