"""`Clip` with several optimizers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_

from hookfit import HookfitWarning, NonFiniteLossError, UsageError, fit, hookimpl, snapshot
from hookfit_recipes import Clip
from reference import assert_same_weights, make_batches, make_model, sgd

DATA = make_batches(4, 4, 4)


def by_layer(model):
    return [sgd(model[0]), sgd(model[2])]


def overlapping(model):
    return [sgd(model[0]), sgd(model)]


class TakeTurns:
    """Each optimizer gets a pass of its own, which leaves gradients in the whole model."""

    def __init__(self, *order):
        self.order = order

    @hookimpl
    def run_optimizer(self, state, closure):
        for turn, index in enumerate(self.order):
            if turn:
                closure()
            state.optimizers[index].step()


def train(*plugins, optimizer=by_layer, model=None, **options):
    model = model or make_model()
    return fit(model, DATA, optimizer=optimizer, plugins=plugins, progress=False, **options)


def by_hand(passes, limits, make_optimizers=by_layer):
    """`passes` lists the optimizers that step after each pass. Gives the model and the norms."""
    model, norms = make_model(), {index: [] for index in limits}
    optimizers = make_optimizers(model)
    for x, y in DATA:
        for indices in passes:
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for index in indices:
                if index in limits:
                    parameters = optimizers[index].param_groups[0]["params"]
                    norms[index].append(clip_grad_norm_(parameters, limits[index]).item())
                optimizers[index].step()
    return model, {index: sum(each) / len(each) for index, each in norms.items()}


@pytest.mark.parametrize("make", [by_layer, overlapping])
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 0, 1)])
def test_each_turn_is_clipped_by_the_gradients_that_it_applies(order, make):
    model, norms = by_hand([[index] for index in order], {0: 0.1, 1: 0.1}, make)
    state = train(Clip(0.1), TakeTurns(*order), optimizer=make)
    assert_same_weights(state.model, model)
    mean = sum(norms[index] for index in order) / len(order)
    assert state.history[-1]["train/grad_norm"] == pytest.approx(mean)


@pytest.mark.parametrize("in_turns", [False, True])
@pytest.mark.parametrize("limits", [{1: 0.1}, {0: 0.05, 1: 0.2}])
def test_an_optimizer_can_have_a_clip_of_its_own(limits, in_turns):
    model, norms = by_hand([[0], [1]] if in_turns else [[0, 1]], limits)
    clips = [Clip(limit, optimizer=index) for index, limit in limits.items()]
    state = train(*clips, *[TakeTurns(0, 1)] * in_turns)
    assert_same_weights(state.model, model)
    for index, norm in norms.items():
        key = "train/grad_norm" if len(clips) == 1 else f"train/grad_norm/{index}"
        assert state.history[-1][key] == pytest.approx(norm)


def test_an_optimizer_with_a_closure_has_each_of_its_passes_clipped():
    class Again(torch.optim.SGD):
        def step(self, closure):
            closure(), closure()
            super().step()

    def optimizers(model):
        return [sgd(model[0]), Again(model[2].parameters(), **sgd(model).defaults)]

    model, _ = by_hand([[0], [1]], {0: 0.1, 1: 0.1})
    assert_same_weights(train(Clip(0.1), optimizer=optimizers).model, model)


def test_a_wrapper_of_the_step_leaves_the_norm_joint():
    @hookimpl(wrapper=True)
    def run_optimizer():
        return (yield)

    assert_same_weights(
        train(Clip(0.1), run_optimizer).model, train(Clip(0.1), optimizer=sgd).model
    )


def test_only_an_applied_gradient_must_be_finite():
    def spoiling(layer):
        @hookimpl(tryfirst=True)
        def on_gradients(state):
            state.model[layer].bias.grad[0] = math.nan

        return on_gradients

    trained = train(Clip(0.1), TakeTurns(1), spoiling(0), optimizer=by_layer).model
    assert_same_weights(trained, by_hand([[1]], {1: 0.1})[0])
    with pytest.raises(NonFiniteLossError, match="optimizer 1 is nan at step 1"):
        train(Clip(0.1), TakeTurns(1), spoiling(2), model=(model := make_model()))
    assert_same_weights(model, make_model())


def test_turns_resume_exactly_and_leave_no_hook_behind():
    saved = snapshot(train(Clip(0.1), TakeTurns(0, 1)))
    resumed = train(Clip(0.1), TakeTurns(0, 1), epochs=2, resume=saved)
    assert_same_weights(resumed.model, train(Clip(0.1), TakeTurns(0, 1), epochs=2).model)
    assert not any(each._optimizer_step_pre_hooks for each in resumed.optimizers)


def test_a_run_that_was_saved_before_clip_took_an_optimizer_resumes_exactly():
    saved = snapshot(train(Clip(0.1)))
    described = saved["processes"][0]["objects"]["builtin:describe"]
    for key in ("plugins", "plugins_at_save"):
        described[key]["Clip"] = {"max_norm": 0.1, "value": None, "norm_type": 2.0}
    assert not train(Clip(0.1), epochs=2, resume=saved).inexact


def test_it_says_so_if_no_optimizer_was_ever_stepped():
    with pytest.warns(HookfitWarning, match="Clip clipped nothing"):
        train(Clip(0.1), TakeTurns())


@pytest.mark.parametrize("index", [2, -1, "0"])
def test_an_optimizer_that_does_not_exist_is_refused(index):
    with pytest.raises(UsageError, match="optimizer="):
        train(Clip(0.1, optimizer=index))
