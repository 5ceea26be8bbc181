"""Distill against a hand-written loop, and what it leaves alone."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hookfit
from hookfit import Output, UsageError, evaluate, fit, predict, snapshot
from hookfit_distill import Distill, distillation_loss
from reference import assert_same_weights, joined, make_batches, make_model, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)
DATA = make_batches(4, 4, 3)


def kl(teacher, student, temperature=2.0):
    p, log_q = (teacher / temperature).softmax(1), (student / temperature).log_softmax(1)
    return F.kl_div(log_q, p, reduction="batchmean") * temperature**2


def by_hand(teacher, loss, data=DATA):
    student, teacher = make_model(), copy.deepcopy(teacher).eval()
    optimizer = sgd(student)
    for x, y in data:
        optimizer.zero_grad()
        loss(teacher(x).detach(), student(x), y).backward()
        optimizer.step()
    return student


def usual(teacher, student, y, temperature=2.0, alpha=0.5):
    return alpha * kl(teacher, student, temperature) + (1 - alpha) * F.cross_entropy(student, y)


def own_forward(model, batch):
    prediction = model(batch[0])
    return Output(F.cross_entropy(prediction, batch[1]), prediction, batch[1])


@pytest.mark.parametrize("forward", [None, own_forward])
@pytest.mark.parametrize(("temperature", "alpha"), [(2, 0.5), (4, 0.9), (1, 1), (3, 0)])
def test_same_as_a_hand_written_loop(temperature, alpha, forward):
    teacher = make_model(5, dropout=0.5, norm=True)
    state = run(make_model(), DATA, forward=forward, plugins=[Distill(teacher, temperature, alpha)])
    expected = by_hand(teacher, functools.partial(usual, temperature=temperature, alpha=alpha))
    assert_same_weights(state.model, expected, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_parts_are_logged_at_any_alpha(alpha):
    teacher, (x, y) = make_model(5), joined(DATA)
    soft, hard = kl(teacher(x), make_model()(x), 3).item(), F.cross_entropy(make_model()(x), y)
    record = run(make_model(), DATA, accumulate=3, plugins=[Distill(teacher, 3, alpha)]).history[0]
    assert record["train/soft_loss"] == pytest.approx(soft, rel=1e-5)
    assert record["train/hard_loss"] == pytest.approx(hard.item())
    assert record["train/loss"] == pytest.approx(alpha * soft + (1 - alpha) * hard.item(), 1e-5)


def test_alpha_zero_is_training_without_a_teacher():
    plugin = Distill(make_model(5, dropout=0.5), alpha=0)
    taught = run(make_model(dropout=0.3), DATA, plugins=[plugin])
    assert_same_weights(taught.model, run(make_model(dropout=0.3), DATA).model)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_unlabelled_data(wrap):
    teacher, data = make_model(5), [wrap(x) for x, _ in DATA]
    state = run(make_model(), data, plugins=[Distill(teacher, alpha=1)])
    assert_same_weights(state.model, by_hand(teacher, lambda t, s, y: kl(t, s)), atol=1e-6)
    assert "train/hard_loss" not in state.history[0]
    with pytest.raises(UsageError, match=r"no labels.*alpha=1"):
        run(make_model(), data, plugins=[Distill(teacher)])


def test_own_loss_replaces_the_formula():
    def loss(teacher_prediction, prediction, target):
        return (prediction - teacher_prediction).abs().sum(1) * target

    teacher = make_model(5)
    state = run(make_model(), DATA, plugins=[Distill(teacher, loss=loss)])
    assert_same_weights(state.model, by_hand(teacher, lambda *each: loss(*each).mean()))


def test_own_loss_with_parameters_is_trained():
    class Scaled(nn.Linear):
        def forward(self, teacher_prediction, prediction, target):
            return F.mse_loss(super().forward(prediction), teacher_prediction)

    loss = Scaled(3, 3)
    before = loss.weight.clone()
    run(make_model(), DATA, plugins=[Distill(make_model(5), loss=loss)])
    assert not torch.equal(loss.weight, before)


def test_several_teachers():
    class Mixture(nn.ModuleList):
        def forward(self, x):
            return 2 * (0.8 * (self[0](x) / 2).softmax(1) + 0.2 * (self[1](x) / 2).softmax(1)).log()

    teachers = [make_model(5), make_model(6)]
    loss = functools.partial(distillation_loss, weights=[4, 1])
    for plugin in (Distill(teachers, weights=[4, 1]), Distill(teachers, loss=loss)):
        state = run(make_model(), DATA, plugins=[plugin])
        assert_same_weights(state.model, by_hand(Mixture(teachers), usual), atol=1e-6)


def test_regression():
    teacher, data = make_model(5), [(x, x[:, :3]) for x, _ in DATA]
    state = run(make_model(), data, loss=F.l1_loss, plugins=[Distill(teacher, divergence="mse")])
    expected = by_hand(teacher, lambda t, s, y: (F.mse_loss(s, t) + F.l1_loss(s, y)) / 2, data)
    assert_same_weights(state.model, expected, atol=1e-6)
    with pytest.raises(UsageError, match="divergence='mse'"):
        run(make_model(), data, loss=F.l1_loss, plugins=[Distill(teacher)])


def test_multi_label_logits_are_separate_questions():
    teacher, data = make_model(5), [(x, (x[:, :3] > 0).float()) for x, _ in DATA]
    bce = nn.BCEWithLogitsLoss()
    state = run(make_model(), data, loss=bce, plugins=[Distill(teacher)])
    # Cross-entropy differs from KL by the teacher's entropy, which has no gradient.
    expected = by_hand(
        teacher, lambda t, s, y: 2 * bce(s / 2, (t / 2).sigmoid()) + bce(s, y) / 2, data
    )
    assert_same_weights(state.model, expected, atol=1e-6)


def test_teacher_forward():
    teacher = make_model(5)
    plugin = Distill(teacher, teacher_forward=lambda model, batch: -model(batch[0]))
    expected = by_hand(teacher, lambda t, s, y: usual(-t, s, y))
    assert_same_weights(run(make_model(), DATA, plugins=[plugin]).model, expected, atol=1e-6)


def test_both_models_see_the_noise_that_forward_draws():
    def noisy(model, batch):
        return own_forward(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    state = run(make_model(), DATA[:1], forward=noisy, plugins=[Distill(make_model())])
    assert state.history[0]["train/soft_loss"] == 0


def test_the_teacher_is_left_as_it_was():
    teacher = make_model(5, dropout=0.5, norm=True)
    teacher[2].eval()
    before, calls = copy.deepcopy(teacher), []
    teacher.register_forward_hook(
        lambda module, inputs, output: calls.append((module[1].training, output))
    )
    state = run(make_model(), DATA, val=DATA, epochs=2, plugins=[Distill(teacher)])
    assert_same_weights(teacher, before)
    assert [each.training for each in teacher.modules()] == [True, True, True, False, True, True]
    assert all(p.grad is None and p.requires_grad for p in teacher.parameters())
    assert len(calls) == 6 and not any(mode or output.requires_grad for mode, output in calls)
    assert torch.equal(calls[0][1], calls[3][1])
    saved = snapshot(state)
    assert saved["modules"] == {} and saved["processes"][0]["objects"]["Distill"] == {}


def test_validation_is_the_tasks_alone():
    teacher = make_model(5)
    plugins = [Distill(teacher, features={"1": "1"})]
    fresh = evaluate(make_model(), DATA, plugins=plugins, progress=False)
    assert fresh == evaluate(make_model(), DATA, progress=False)
    state = run(make_model(), DATA, val=DATA, plugins=plugins)
    teacher.forward = None
    x, y = joined(DATA)
    assert [key for key in state.history[0] if key.startswith("val/")] == ["val/loss"]
    assert state.history[0]["val/loss"] == pytest.approx(F.cross_entropy(state.model(x), y).item())
    assert predict(state.model, DATA, plugins=plugins, progress=False).shape == (11, 3)


def test_a_shared_frozen_part_keeps_the_students_mode():
    body, modes = make_model(dropout=0.5).requires_grad_(False), []
    body[2].register_forward_hook(lambda module, inputs, output: modes.append(module.training))
    student, teacher = (nn.Sequential(body, nn.Linear(3, 3)) for _ in range(2))
    run(student, DATA, plugins=[Distill(teacher)])
    assert modes == [False, True] * 3


def test_one_instance_serves_fit_after_fit_and_holds_no_student():
    plugin = hookfit.plugin("distill", teacher=make_model(5), features={"1": "2"}, cache=True)
    first, second = (run(make_model(), DATA, epochs=2, plugins=[plugin]).model for _ in range(2))
    assert_same_weights(first, second)
    alive = weakref.ref(second[1])
    del second
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"temperature": each}, "above 0") for each in (0, -1, torch.inf, torch.nan, "2")],
        *[({"alpha": each}, "from 0") for each in (-0.1, 1.5, torch.nan, None)],
        ({"divergence": "js"}, "'jsd'"),
        ({"divergence": "mse", "temperature": 4}, "would be ignored"),
        ({"loss": distillation_loss, "alpha": 0.9}, "alpha=...\\) would be ignored"),
        ({"loss": "kl"}, "needs a function"),
        ({"weights": [1, 2]}, "1 teacher"),
        ({"weights": [0]}, "not all 0"),
        ({"class_dim": "last"}, "not a dimension"),
        ({"features": ["1"]}, "maps names"),
        ({"feature_weight": 2}, "without features="),
        ({"cache": 1000}, "cache_bytes="),
        ({"cache_bytes": 1000}, "without cache=True"),
        ({"teacher": []}, "one or more"),
        ({"teacher": "distilgpt2"}, "torch.nn.Module"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        Distill(**{"teacher": make_model(), **options})


@pytest.mark.parametrize("forward", [None, own_forward])
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_mismatched_classes(classes, forward):
    student = make_model()
    with pytest.raises(UsageError, match="classes"):
        run(student, DATA, forward=forward, plugins=[Distill(nn.Linear(6, classes))])
    assert_same_weights(student, make_model())


def test_runs_that_cannot_work():
    model, teacher = make_model(), make_model(5)
    with pytest.raises(UsageError, match="deepcopy"):
        run(model, DATA, plugins=[Distill(model)])
    with pytest.raises(UsageError, match="listed twice"):
        run(model, DATA, plugins=[Distill(teacher), Distill(teacher)])
    with pytest.raises(UsageError, match="prediction=logits"):
        run(model, DATA, forward=lambda *each: own_forward(*each).loss, plugins=[Distill(teacher)])
    assert teacher.training


def test_the_teacher_its_cache_and_the_projections_follow_the_device(device):
    def train(where):
        plugin = Distill(make_model(5), features={"1": "2"}, cache=True)
        return run(make_model(), DATA, epochs=2, device=where, plugins=[plugin]).model.cpu()

    assert_same_weights(train(device), train("cpu"), atol=1e-4)


@pytest.mark.parametrize("target", [[-1.0, 0.5, 1.5], [1.0, 0.0, 1.0]], ids=["values", "tags"])
def test_targets_tell_that_a_loss_of_ones_own_takes_no_logits(target):
    def train(target, **options):
        data = [(x, torch.tensor(target).expand(len(x), 3)) for x, _ in DATA]
        plugin = Distill(make_model(1), **options)
        run(make_model(), data, loss=lambda p, y: (p - y).abs().mean(), plugins=[plugin])

    with pytest.raises(UsageError, match=r"not probabilities of classes.*divergence='mse'"):
        train(target)
    train(target, divergence="mse")
    train(target, class_dim=1)
    train([0.1, 0.1, 0.8])


def test_a_teacher_that_merges_an_adapter_in_eval_mode_gets_it_back():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if mode == self.merged:
                self.bias.data += -1 if mode else 1
                self.merged = not mode
            return super().train(mode)

    teacher = nn.Sequential(Merging(6, 3))
    before = copy.deepcopy(teacher)
    run(make_model(), DATA, plugins=[Distill(teacher)])
    assert not teacher[0].merged
    assert_same_weights(teacher, before, atol=1e-6)


def test_multi_label_logits_are_told_from_the_loss_of_a_forward_of_ones_own():
    def forward(model, batch):
        logits = model(batch[0])
        return Output(F.binary_cross_entropy_with_logits(logits, batch[1]), logits, batch[1])

    # Each row has one label, so the targets alone look like probabilities of classes.
    teacher, data = make_model(5), [(x, F.one_hot(y, 3).float()) for x, y in DATA]
    known = run(make_model(), data, loss=nn.BCEWithLogitsLoss(), plugins=[Distill(teacher)])
    found = run(make_model(), data, forward=forward, plugins=[Distill(teacher)])
    assert_same_weights(found.model, known.model)


@pytest.mark.parametrize(
    "squash", [lambda z: z.sigmoid()[:, 0], lambda z: 1 / (1 + (-z[:, 0]).exp())]
)
def test_probabilities_are_not_taken_for_logits(squash):
    def forward(model, batch):
        chance, target = squash(model(batch[0])), (batch[1] == 0).float()
        return Output(F.binary_cross_entropy(chance, target), chance, target)

    with pytest.raises(UsageError, match="holds probabilities"):
        run(make_model(), DATA, forward=forward, plugins=[Distill(make_model(5))])
    run(make_model(), DATA, forward=forward, plugins=[Distill(make_model(5), divergence="mse")])
