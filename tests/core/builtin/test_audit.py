"""Weights are never destroyed, or left untrained, without a word."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import (
    HookfitWarning,
    NonFiniteLossError,
    SkipStep,
    UsageError,
    finish,
    fit,
    hookimpl,
    init,
    train_epoch,
)
from reference import StopAt, assert_same_weights, hand_loop, make_batches, make_model, sgd

DATA = make_batches(4, 4, 4)


def train(model=None, data=DATA, **options):
    return fit(model or make_model(), data, **{"optimizer": sgd, "progress": False, **options})


def norm_of_zero(model, batch):
    """Finite, but its gradient is NaN for the last batch."""
    x, y = batch
    scores = model(x)
    return F.cross_entropy(scores, y) + (scores * (x is not DATA[2][0])).square().sum().sqrt() * 0


def test_gradients_are_checked_on_request():
    model = make_model()
    with pytest.raises(NonFiniteLossError, match="largest gradient is nan at step 3"):
        train(model, forward=norm_of_zero, check_finite="gradients")
    assert_same_weights(model, hand_loop(make_model(), DATA[:2]))


def test_sparse_gradients_are_checked_too():
    model = nn.Embedding(5, 3, sparse=True)
    options = {"forward": lambda m, b: (m(b) * 0).sqrt().mean(), "check_finite": "gradients"}
    with pytest.raises(NonFiniteLossError):
        train(model, [torch.tensor([1, 1])], **options)


def test_a_plugin_may_add_a_value_to_the_check():
    @hookimpl
    def on_gradients(state):
        state.check_finite("trust ratio", torch.tensor(1.0 if state.step < 2 else math.inf))

    with pytest.raises(NonFiniteLossError, match="trust ratio is inf at step 2"):
        train(plugins=[on_gradients])
    assert train(plugins=[on_gradients], check_finite=False).step == 3


def test_a_run_that_ends_in_nan_says_so(capsys):
    with pytest.warns(HookfitWarning, match="ended with NaN or infinity in '0.weight'"):
        train(forward=norm_of_zero)
    train(forward=norm_of_zero, check_finite=False)
    assert "ended with NaN" in capsys.readouterr().err


def test_an_infinity_that_was_there_from_the_start_is_no_fault():
    model = make_model()
    model[2].bias.data[2] = -math.inf
    assert train(model, [(x, y % 2) for x, y in DATA]).model[2].bias.isinf().any()


def test_an_optimizer_whose_parameters_never_get_a_gradient():
    def options():
        model = nn.ModuleList([make_model(), nn.Linear(3, 3)])
        forward = lambda m, b: F.cross_entropy(m[0](b[0]), b[1])  # noqa: E731
        return {"model": model, "forward": forward, "optimizer": lambda m: list(map(sgd, m))}

    with pytest.warns(HookfitWarning, match="Optimizer 1, a SGD, trained nothing"):
        train(**options())
    train(**options(), plugins=[StopAt(2)])  # Its turn may still come.


def test_a_loss_with_parameters_that_the_factory_cannot_know():
    class Scaled(nn.Linear):
        def forward(self, scores, target):
            return F.cross_entropy(super().forward(scores), target)

    with pytest.warns(HookfitWarning, match="loss= has the parameter 'weight'"):
        train(loss=Scaled(3, 3))
    train(loss=Scaled(3, 3).requires_grad_(False))
    loss = Scaled(3, 3)
    train(loss=loss, optimizer=lambda model: [sgd(model), sgd(loss)])


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"steps": 2}])
def test_a_run_in_which_nothing_counts(limit):
    with pytest.warns(HookfitWarning, match="every batch had the weight 0") as said:
        train(weight=lambda batch: 0, **limit)
    assert len(said) == 1


def test_a_run_in_which_every_step_is_skipped():
    @hookimpl
    def on_gradients():
        raise SkipStep

    with pytest.warns(HookfitWarning, match="hooks skipped all 3 steps"):
        train(plugins=[on_gradients])


def test_a_forward_object_with_hooks_must_be_a_plugin_too():
    class Task:
        def __call__(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])

        @hookimpl
        def on_epoch_start(self):
            pass

    with pytest.warns(HookfitWarning, match="forward= has the hook 'on_epoch_start'"):
        train(forward=Task())
    train(forward=(task := Task()), plugins=[task])


@pytest.mark.parametrize("name", ["check_finite", "progress"])
def test_a_flag_that_is_text(name):
    with pytest.raises(UsageError, match=f"{name}='false' is text"):
        train(**{name: "false"})


def test_a_hook_that_updates_the_weights_itself_may_skip_every_step():
    @hookimpl
    def on_gradients(state):
        state.optimizers[0].step()
        raise SkipStep

    assert_same_weights(train(plugins=[on_gradients]).model, hand_loop(make_model(), DATA))


def test_weights_that_a_wrapper_mends_as_the_run_ends_give_no_warning():
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_end(state):
        state.model[0].bias.data.fill_(torch.nan)
        yield
        state.model[0].bias.data.zero_()

    assert not train(plugins=[on_fit_end]).failed


def test_a_run_that_failed_is_not_audited_even_if_finish_is_not_told():
    @hookimpl
    def on_gradients(state):
        state.model[0].bias.data.fill_(torch.nan)
        raise KeyError

    state = init(make_model(), plugins=[on_gradients])
    with pytest.raises(KeyError):
        train_epoch(state, make_batches(4))
    assert finish(state).failed
