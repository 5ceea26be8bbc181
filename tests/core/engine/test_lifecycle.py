import os

import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from hookfit import (
    HookfitWarning,
    Output,
    UsageError,
    World,
    accuracy,
    finish,
    fit,
    hookimpl,
    init,
)
from reference import assert_same_weights, make_batches, make_loader, make_model, make_tensors, sgd


class Ending:
    def __init__(self, name, log, fail_in=()):
        self.name, self.log, self.fail_in = name, log, fail_in

    def note(self, place):
        self.log.append(f"{place} {self.name}")
        if place in self.fail_in:
            raise OSError(f"{place} {self.name} failed")

    @hookimpl
    def on_fit_setup(self, state):
        state.add_cleanup(lambda: self.note("cleanup"))
        if "setup" in self.fail_in:
            raise OSError("setup failed")

    @hookimpl
    def on_fit_end(self, error):
        self.error = error
        self.note("end")


def test_ctrl_c_runs_every_cleanup_and_propagates():
    @hookimpl
    def on_step_end():
        raise KeyboardInterrupt

    log, model = [], make_model().eval()
    plugins = [Ending("a", log, ["end"]), Ending("b", log, ["cleanup"]), on_step_end]
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(model, make_batches(4), plugins=plugins, progress=False)
    assert log == ["end a", "end b", "cleanup b", "cleanup a"]
    assert plugins[1].error is caught.value
    assert ["failed" in note for note in caught.value.__notes__] == [True, True]
    assert not model.training


def test_an_error_in_on_fit_end_propagates_after_the_rest():
    log = []
    plugins = [Ending("a", log, ["end"]), Ending("b", log)]
    with pytest.raises(OSError, match="end a failed"):
        fit(make_model(), make_batches(4), plugins=plugins, progress=False)
    assert log == ["end a", "end b", "cleanup b", "cleanup a"]


def test_a_failed_setup_is_cleaned_up():
    log = []
    with pytest.raises(OSError, match="setup failed"):
        init(make_model(), plugins=[Ending("a", log), Ending("b", log, ["setup"])])
    assert log == ["cleanup b", "cleanup a"]


def test_finishing_twice_ends_once():
    log = []
    finish(finish(init(make_model(), plugins=[Ending("a", log)])))
    assert log == ["end a", "cleanup a"]


def test_the_core_writes_nothing(tmp_path):
    first, second = (fit(make_model(), make_batches(4), progress=False) for _ in range(2))
    assert first.run_dir.parent.name == "runs" and first.run_dir != second.run_dir
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": -1}, "epochs=-1 .* whole number from 0"),
        ({"epochs": 1.5}, "epochs=1.5"),
        ({"steps": "10"}, "steps='10'"),
        ({"accumulate": 0}, "accumulate=0 .* from 1"),
        ({"accumulate": None}, "accumulate=None"),
        ({"log_every_steps": 0}, "log_every_steps=0 .* or None"),
        ({"val_every_steps": 2}, "val_every_steps= would be ignored"),
        ({"batch_size": 4}, "batch_size=4 would be ignored"),
        ({"model": nn.ReLU()}, "has no parameters"),
        ({"model": nn.Linear}, "Pass an instance of torch.nn.Module"),
        ({"model": make_model().requires_grad_(False)}, "would train nothing"),
        ({"optimizer": sgd(make_model())}, "built for another model"),
        ({"optimizer": torch.optim.SGD}, "optimizer=lambda model"),
        ({"optimizer": lambda model: None}, "optimizer= gave None"),
        ({"loss": nn.CrossEntropyLoss}, r"loss=CrossEntropyLoss\(\)"),
        ({"loss": "mse"}, "cannot be called"),
        ({"loss": nn.Bilinear(3, 3, 1)}, "default optimizer would not train"),
        ({"loss": nn.MSELoss(), "forward": lambda model, batch: 0}, "loss= would be ignored"),
        ({"loss": lambda p, y: p.sum().detach()}, "has no gradient"),
        ({"loss": lambda p, y: p.sum().item()}, "is a float, not a tensor"),
        ({"forward": lambda model, batch: None}, "is a NoneType, not a tensor"),
        ({"forward": lambda m, b: Output(m(b[0]), reduction="avg")}, "'mean' or 'sum'"),
        ({"forward": lambda m, b: Output(m(b[0]), logs={"a": b[0]})}, r"logs\['a'\] has shape"),
        ({"forward": lambda m, b: m(b[0]), "metrics": {"acc": accuracy}}, "needs a prediction"),
        ({"forward": lambda m, b: Output(m(b[0]), b[0]), "metrics": {"a": accuracy}}, "a target"),
        ({"weight": lambda batch: -1}, "weight= returned -1"),
        ({"metrics": [accuracy]}, "Name each"),
        ({"metrics": {"loss": accuracy}}, "other than 'loss'"),
        ({"metrics": {"hit": lambda p, y: p.argmax(1) == y}}, r"metrics\['hit'\] has shape \(4,\)"),
        ({"metrics": {"acc": MulticlassAccuracy(3)}}, "would be ignored"),
        ({"device": "gpu"}, "device='gpu' is no torch device"),
        ({"device": "cuda:99"}, "device='cuda:99' is not available"),
        ({"run_dir": __file__ + "/run"}, "run_dir=.* is not a folder"),
        ({"data": None}, "data=None"),
        ({"data": "train.csv"}, "data= is a str"),
        ({"data": make_tensors()}, "Pass batch_size="),
        ({"data": make_loader().dataset}, "Pass batch_size="),
        ({"data": (torch.ones(3, 6), torch.ones(2)), "batch_size": 2}, r"lengths \[3, 2\]"),
        ({"data": [(torch.ones(4, 6), torch.rand(4, 3) + 1)]}, "Pass loss=, such as F.mse_loss"),
        ({"data": [(torch.ones(4, 6), torch.ones(4, 1))]}, "Pass loss=, such as F.mse_loss"),
        ({"data": [{"x": torch.ones(4, 6), "y": 1}]}, r"keys \['x', 'y'\].* pass forward="),
        ({"val": make_tensors(), "batch_size": 2}, "a list is taken to hold batches"),
        ({"forward": lambda m, b: Output(m(b[0]), weight=2)}, r"Pass fit\(weight="),
        ({"plugins": [torch.optim.lr_scheduler.StepLR(sgd(make_model()), 1)]}, "call its step"),
        ({"val": 0.1}, "holds out part of a dataset"),
        ({"val": 1.5, "data": make_tensors(), "batch_size": 2}, "between 0 and 1"),
        ({"val": iter(make_batches(4))}, "val= can be iterated only once"),
        ({"resume": "runs/first"}, "resume= got a str"),
    ],
)
def test_bad_input_is_named_before_any_update(options, message):
    model = make_model()
    with pytest.raises(UsageError, match=message):
        fit(**{"model": model, "data": make_batches(4), "progress": False, **options})
    assert_same_weights(model, make_model())


@pytest.mark.skipif(not os.path.isdir("/proc/sys"), reason="needs a folder that nobody may write")
def test_an_unwritable_run_dir():
    with pytest.raises(UsageError, match="may not be written to"):
        init(make_model(), run_dir="/proc/sys/run")


def test_an_optimizer_that_a_scheduler_left_at_zero():
    model = make_model()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    with pytest.raises(UsageError, match="left its learning rate at 0"):
        init(model, optimizer=optimizer)


def test_a_layer_replaced_after_the_optimizer_was_built():
    model = make_model()
    optimizer = sgd(model)
    model[2] = nn.Linear(8, 3)
    with pytest.warns(HookfitWarning, match="lacks '2.weight'"):
        init(model, optimizer=optimizer)


def test_parameters_replaced_by_a_plugin_need_the_factory_form():
    @hookimpl
    def transform_model(model):
        model[2].weight = nn.Parameter(model[2].weight.detach())

    model = make_model()
    with pytest.raises(UsageError, match="Pass a function"):
        init(model, optimizer=sgd(model), plugins=[transform_model])
    state = init(model, optimizer=sgd, plugins=[transform_model])
    assert any(p is model[2].weight for p in state.optimizers[0].param_groups[0]["params"])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.LBFGS])
def test_a_plugins_module_is_trained_and_then_leaves_the_optimizer(kind):
    class Head:
        module = nn.Linear(3, 1)

        @hookimpl
        def get_modules(self):
            return {"head": self.module}

        @hookimpl(wrapper=True)
        def run_forward(self):
            output = yield
            return output.replace(loss=output.loss + self.module(output.prediction).square().mean())

    model, before = make_model(), Head.module.weight.clone()
    optimizer = kind(model.parameters(), lr=0.1)
    state = fit(model, make_batches(4), optimizer=optimizer, plugins=[Head()], progress=False)
    assert state.modules == {"head": Head.module}
    assert not torch.equal(Head.module.weight, before)
    assert len(optimizer.param_groups[0]["params"]) == 4


def test_several_processes_need_a_plugin(monkeypatch):
    @hookimpl
    def get_world():
        return World()

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="one of 2 processes"):
        init(make_model())
    assert init(make_model(), plugins=[get_world]).world.size == 1
