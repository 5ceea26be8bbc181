"""What happens once torch has renamed or changed a private name that the core uses."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.optim import Optimizer

from hookfit import fit
from hookfit.builtin import audit
from hookfit.builtin.splits import plugin as splits
from hookfit.inspection import graph, loss_terms, nodes
from hookfit.toolkit import read_loss_graph
from reference import (
    assert_same_weights,
    hand_loop,
    joined,
    make_batches,
    make_model,
    run_python,
    sgd,
)

DATA = make_batches(4, 2, 4, 3)


def assert_trains_as_by_hand(optimizer=sgd):
    """The suite turns a warning into an error, so this also shows that none is given."""
    state = fit(make_model(), DATA, optimizer=optimizer, accumulate=2, progress=False)
    expected = hand_loop(make_model(), [joined(DATA[:2]), joined(DATA[2:])], optimizer)
    assert_same_weights(state.model, expected, atol=1e-6)


@pytest.fixture
def rewrite(monkeypatch):
    """Make the code that reads graphs ask for another name. torch's nodes cannot be changed."""

    def replace(name, other):
        found = False
        for module in (nodes, loss_terms):
            with open(module.__file__, encoding="utf-8") as file:
                source = file.read()
            found |= name in source
            names = {"__name__": module.__name__}
            exec(source.replace(name, other), names)
            for key in names.keys() - {"__name__", "__builtins__", "__doc__", "LossTerm"}:
                monkeypatch.setattr(module, key, names[key], raising=False)
        assert found
        monkeypatch.setattr(graph, "read_terms", loss_terms.read_terms)
        monkeypatch.setattr(graph, "rows_compared", nodes.rows_compared)
        monkeypatch.setattr(graph, "reduced_dims", nodes.reduced_dims)
        graph._can_read_graphs.cache_clear()

    yield replace
    graph._can_read_graphs.cache_clear()


def read_a_loss():
    x, y = DATA[0]
    return read_loss_graph(F.cross_entropy(make_model()(x), y), samples=4)


@pytest.mark.parametrize(
    "name", ["_input_metadata", "_saved_reduction", "_saved_dim", "_saved_{name}", '"Mean"', "Mm"]
)
def test_a_graph_that_cannot_be_read_gives_neither_an_error_nor_a_false_warning(name, rewrite):
    rewrite(name, name.replace("_", "_new_", 1).replace("M", "NewM"))
    assert read_a_loss() is None
    assert_trains_as_by_hand()


def test_this_torch_lets_graphs_be_read(rewrite):
    rewrite("_input_metadata", "_input_metadata")
    assert [term.kind for term in read_a_loss().terms] == ["mean"]


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (splits, "read_loss_graph"),
        (splits, "find_problem"),
        (audit, "sample_weights"),
        (audit, "_not_finite"),
        (audit, "_warn_of_untrained_loss"),
    ],
)
def test_an_advisory_check_that_fails_says_so_and_ends_no_run(
    module, function, monkeypatch, capsys
):
    def fail(*arguments):
        raise RuntimeError("torch has changed")

    monkeypatch.setattr(module, function, fail)
    assert_trains_as_by_hand()
    assert "is left out, because it failed with RuntimeError" in capsys.readouterr().err


@pytest.mark.parametrize("by", ["torch", "a patch"])
def test_a_zero_grad_that_does_more_than_today_is_called(by, monkeypatch):
    calls, zero_grad = [], Optimizer.zero_grad
    names = {"__name__": Optimizer.__module__, "calls": calls, "old": zero_grad}
    exec("def zero_grad(self, set_to_none=True): calls.append(old(self))", names)
    patch = functools.wraps(zero_grad)(lambda self: calls.append(zero_grad(self)))
    monkeypatch.setattr(Optimizer, "zero_grad", names["zero_grad"] if by == "torch" else patch)
    state = fit(make_model(), DATA, optimizer=sgd, progress=False)
    assert len(calls) >= len(DATA)
    assert_same_weights(state.model, hand_loop(make_model(), DATA))


def test_a_step_needs_no_name_from_torchs_wrapper(monkeypatch):
    optimizers = sys.modules[Optimizer.__module__]
    monkeypatch.delattr(optimizers, "_global_optimizer_pre_hooks")
    monkeypatch.setattr(Optimizer, "profile_hook_step", staticmethod(lambda step: step))

    class Plain(Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    assert_trains_as_by_hand(lambda model: Plain(model.parameters(), {}))


WITH_ANOTHER_LOADER = r"""
    import inspect, re, sys, warnings
    import torch.utils.data
    from torch.utils.data import dataloader

    source, count = re.subn(rf"\b{sys.argv[1]}\b", "_renamed", inspect.getsource(dataloader))
    assert count
    exec(source, vars(dataloader))
    torch.utils.data.DataLoader = dataloader.DataLoader

    from hookfit import HookfitWarning, fit
    from reference import StopAt, assert_same_weights, hand_loop, make_loader, make_model, sgd

    warnings.simplefilter("error", HookfitWarning)

    def build(seed):
        loader = make_loader(24, shuffle=True, num_workers=2, persistent_workers=True)
        return make_model(seed, dropout=0.3), loader

    def run(seed, *plugins, **options):
        model, loader = build(seed)
        options |= {"val": loader, "val_every_steps": 4, "epochs": 3, "optimizer": sgd}
        return fit(model, loader, plugins=plugins, progress=False, **options)

    expected = hand_loop(*build(0), epochs=3)
    assert_same_weights(run(0).model, expected)
    resumed = run(5, resume=run(0, StopAt(9)))
    assert_same_weights(resumed.model, expected)
    assert not resumed.inexact
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["_iterator", "_index_sampler", "_collate_fn", "_next_index"])
def test_a_loader_with_other_private_names_validates_and_resumes_exactly(name):
    run_python(WITH_ANOTHER_LOADER, name)
