"""The plugin itself: it leaves no trace, and how it reports."""

import copy
import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, evaluate, fit, hookimpl, init, snapshot, train_step
from hookfit_checkpoint import Checkpoint
from hookfit_doctor import CannotRun, Doctor, DoctorError, check, examine
from hookfit_doctor.checks import CHECKS
from hookfit_recipes import EMA
from hookfit_schedulers import OneCycle
from hookfit_speed import AMP
from reference import ROOT

from .parts import Apply, cnn, diagnose, digits, loader, mlp, names, split, table


def restless_program():
    """Its forward pass draws, edits its batch, and changes weights, buffers and a counter."""
    torch.manual_seed(0)
    calls = 0

    def body(self, x):
        if self.training:
            self.average.data.lerp_(x.detach().float().mean(0), 0.1)
        return x + self.average + torch.randn(32, generator=self.noise) / 10

    def forward(model, batch):
        nonlocal calls
        calls += model.training
        return F.cross_entropy(model(batch[0].mul_(0.9)), batch[1]) * (1 + calls / 100)

    @hookimpl
    def on_batch_end(state, batch):
        order.extend(batch[1].tolist() if state.training else ())

    order = []
    average = nn.Parameter(torch.zeros(32), requires_grad=False)
    model = cnn(nn.Dropout(), Apply(body, average=average, noise=torch.Generator().manual_seed(1)))
    x, y = (each[:480] for each in table("digits"))
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "forward": forward}
    options |= {"model": model, **split(x, y), "epochs": 4, "progress": False}
    return options, on_batch_end, order


def outcome(state, order):
    optimizer = state.optimizers[0].state_dict()["state"]
    losses = [each["val/loss"] for each in state.history if each["kind"] == "epoch"]
    return state.model.state_dict(), optimizer, torch.tensor(order), losses, torch.rand(1)


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_a_run_is_bit_identical_with_and_without(precision):
    ends, doctor = [], Doctor()
    for extra in ([], [doctor]):
        options, note, order = restless_program()
        amp = [AMP(precision)] if precision else []
        ends.append(outcome(fit(**options, plugins=[note, *amp, *extra]), order))
    assert_identical(*ends)
    assert not doctor.findings
    assert not {"samples-mix", "dropout-in-validation", "dead-layer"} & doctor.skipped.keys()


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_resumed_run_is_bit_identical_too(before, after):
    options, note, order = restless_program()
    unbroken = outcome(fit(**options, plugins=[note]), order)

    options, note, order = restless_program()
    stopped = fit(**options, steps=13, plugins=[note, *["doctor"] * before])
    saved, doctor = snapshot(stopped), Doctor()
    options["model"], options["optimizer"] = map(restless_program()[0].get, ("model", "optimizer"))
    resumed = fit(**options, resume=saved, plugins=[note, *[doctor] * after])
    assert_identical(outcome(resumed, order), unbroken)
    assert not doctor.findings


def test_examine_leaves_the_real_run_as_it_would_have_been(tmp_path):
    ends = []
    for rehearses in (False, True):
        options, note, order = restless_program()
        folder = tmp_path / str(rehearses)
        plugins = [note, OneCycle(0.01), EMA(0.9), "csv", Checkpoint(every_steps=5)]
        if rehearses:
            findings = examine(**options, plugins=plugins, run_dir=folder)
            assert findings == []
            assert "dropout-in-validation" not in findings.skipped
            assert not folder.exists()
        ends.append(outcome(fit(**options, plugins=plugins, run_dir=folder), order))
    assert_identical(*ends)


def faulty():
    return digits(nn.Sequential(mlp(), nn.Softmax(1)))


def test_examine_makes_a_few_steps_and_one_validation_of_a_long_job():
    program, sizes = faulty(), []
    program["val"] = loader(*(each[100:900] for each in table("digits")), batch_size=2)
    program["model"].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    before = copy.deepcopy(program["model"].state_dict())
    findings = examine(**program, epochs=1000)
    assert [each.check for each in findings] == ["probabilities-as-logits", "validation-leak"]
    assert len(sizes) < 100
    assert_identical(program["model"].state_dict(), before)


def test_examine_refuses_what_it_cannot_put_back():
    with pytest.raises(UsageError, match="iterator"):
        examine(mlp(), iter(faulty()["data"]))
    with pytest.raises(UsageError, match="lazy"):
        examine(nn.LazyLinear(10), faulty()["data"])


def test_a_finding_is_said_once_and_before_the_first_update(capsys):
    doctor, program = Doctor(), faulty()
    state = init(program["model"], plugins=[doctor], progress=False)
    state = train_step(state, next(iter(program["data"])))
    assert [(each.check, each.step) for each in doctor.findings] == [("probabilities-as-logits", 1)]
    for batch in program["data"]:
        state = train_step(state, batch)
    said = capsys.readouterr().err
    assert said.count("[probabilities-as-logits]") == 1
    assert "Fix: Remove the model's last softmax" in said


def test_strict_raises_with_the_weights_untouched():
    program = faulty()
    before = copy.deepcopy(program["model"].state_dict())
    with pytest.raises(DoctorError, match="output of a softmax") as raised:
        diagnose(program, strict=True)
    assert pickle.loads(pickle.dumps(raised.value)).findings[0].check == "probabilities-as-logits"
    assert_identical(program["model"].state_dict(), before)


def test_ignore_silences_a_check():
    assert not diagnose(faulty(), strict=True, ignore="probabilities-as-logits").findings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["sees-futur"]}, "The checks are: .*sees-future"),
        ({"strict": "no"}, "is text"),
        ({"checks": [print]}, "Decorate"),
        ({"checks": check("dead-layer", fix="")(print)}, "already"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Doctor(**options)


def test_checks_of_ones_own_and_checks_that_cannot_run():
    @check("ten-outputs", fix="Use fewer.", at="review")
    def ten_outputs(exam):
        return f"It has {exam.run(exam.batch).prediction.shape[1]} outputs."

    @check("broken", fix="")
    def broken(exam):
        return 1 / 0

    @check("unwilling", fix="")
    def unwilling(exam):
        raise CannotRun("Not today.")

    doctor = diagnose(digits(mlp()), checks=[broken, unwilling, ten_outputs])
    assert list(map(str, doctor.findings)) == [
        "[ten-outputs] at step 16: It has 10 outputs.\n  Fix: Use fewer."
    ]
    assert "ZeroDivisionError" in doctor.skipped["broken"]
    assert doctor.skipped["unwilling"] == "Not today."


def test_a_model_that_refuses_experiments_still_trains():
    model = mlp(Apply(lambda _, x: x.view(32, 32)))
    doctor = diagnose(digits(model), strict=True)
    assert "RuntimeError" in doctor.skipped["samples-mix"]


def test_one_doctor_serves_one_run_after_another_and_evaluate():
    doctor, program = Doctor(), faulty()
    fit(**program, steps=2, plugins=[doctor], progress=False)
    evaluate(program["model"], program["val"], plugins=[doctor], progress=False)
    assert names(doctor) == ["probabilities-as-logits"]
    fit(**digits(mlp()), steps=2, plugins=[doctor], progress=False)
    assert not doctor.findings


def test_it_looks_again_in_a_long_run_and_makes_no_pass_between():
    model, passes, step = mlp(inputs=4, outputs=3), [], [0]
    model.register_forward_pre_hook(lambda *_: passes.append(step[0]))

    @hookimpl
    def on_step_end(state):
        step[0] = state.step
        if state.step == 1000:
            nn.init.constant_(model[0].bias, -100)

    data = loader(*table("iris"), batch_size=30)
    doctor = diagnose({"model": model, "data": data, "steps": 1030, "plugins": [on_step_end]})
    assert ("dead-layer", 1024) in [(each.check, each.step) for each in doctor.findings]
    assert [each for each in passes if 16 < each < 1024] == list(range(17, 1024))


def test_the_manual_has_a_row_for_each_check():
    page = (ROOT / "docs/doctor.md").read_text(encoding="utf-8")
    assert [each.name for each in CHECKS if f"| `{each.name}` |" not in page] == []


def test_its_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    memory = runpy.run_path(str(ROOT / "benchmarks/doctor_cost.py"))["memory"]
    # Four times the samples add only the few batches that it keeps, of 96 KiB each.
    assert memory(2**20) - memory(2**18) < 2**19
