"""The plain functions, against NumPy arithmetic and the losses of torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hookfit import UsageError
from hookfit_distill import chunks, distillation_loss, soft_loss

SOFT = ["kl", "reverse_kl", "jsd"]


def logits(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [3 * torch.randn(shape, generator=generator, dtype=dtype) for _ in range(2)]


def probabilities(scores, temperature):
    powers = np.exp(scores.detach().double().numpy() / temperature)
    return powers / powers.sum(-1, keepdims=True)


def by_hand(p, q, divergence="kl"):
    def kl(a, b):
        return (a * np.log(a / b)).sum(-1).mean()

    middle = (p + q) / 2
    values = {"kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": (kl(p, middle) + kl(q, middle)) / 2}
    return values[divergence]


@given(st.floats(0.5, 20), st.floats(0, 1), st.sampled_from(SOFT), st.integers(0, 99))
def test_formula(temperature, alpha, divergence, seed):
    teacher, student = logits(7, 10, seed=seed)
    target = torch.arange(7)
    p, q = probabilities(teacher, temperature), probabilities(student, temperature)
    soft = temperature**2 * by_hand(p, q, divergence)
    hard = -np.log(probabilities(student, 1)[range(7), range(7)]).mean()
    options = {"temperature": temperature, "divergence": divergence}
    assert soft_loss(teacher, student, **options).item() == pytest.approx(soft)
    whole = distillation_loss(teacher, student, target, alpha=alpha, **options)
    assert whole.item() == pytest.approx(alpha * soft + (1 - alpha) * hard)


def test_regression():
    teacher, student = logits(5, 3)
    target = logits(5, 3, seed=1)[0]
    loss = distillation_loss(teacher, student, target, alpha=0.25, divergence="mse")
    assert_close(loss, 0.25 * F.mse_loss(student, teacher) + 0.75 * F.mse_loss(student, target))


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_one_logit_is_a_binary_classifier(shape):
    teacher, student = logits(*shape)
    p, q = (torch.distributions.Bernoulli(logits=each / 2) for each in (teacher, student))
    target = torch.tensor([0, 1, 1, 0, 1, 0])
    hard = F.binary_cross_entropy_with_logits(student.flatten(), target.double())
    soft = 4 * torch.distributions.kl_divergence(p, q).mean()
    assert_close(distillation_loss(teacher, student, target), (soft + hard) / 2)


def test_probabilities_as_targets():
    teacher, student = logits(5, 4)
    target = logits(5, 4, seed=1)[0].softmax(1)
    assert_close(
        distillation_loss(teacher, student, target, alpha=0), F.cross_entropy(student, target)
    )


@pytest.mark.parametrize("divergence", [*SOFT, "mse"])
def test_padding_changes_nothing_whatever_it_holds(divergence):
    teacher, student = logits(2, 3, 7)
    target = torch.tensor([[0, 1, 2], [3, 4, 5]])
    padded = [F.pad(each, (0, 0, 0, 2), value=torch.nan) for each in (teacher, student)]
    pairs = [(teacher, student, target), (*padded, F.pad(target, (0, 2), value=-100))]
    losses = [
        distillation_loss(t, s.requires_grad_(), y, divergence=divergence) for t, s, y in pairs
    ]
    sum(losses).backward()
    assert_close(*losses)
    assert_close(padded[1].grad, F.pad(student.grad, (0, 0, 0, 2)))


def test_all_padding_gives_zero():
    teacher, student = logits(2, 3, 7)
    loss = distillation_loss(teacher, student.requires_grad_(), torch.full((2, 3), -100))
    loss.backward()
    assert loss == 0 and not student.grad.any()


@pytest.mark.parametrize(
    ("shape", "target", "given", "dim"),
    [
        ((2, 5, 3, 4), None, None, 1),
        ((2, 3, 3, 3), (2, 3, 3), None, 1),
        ((2, 3, 4, 5), (2, 3, 4), None, 3),
        ((2, 5, 3), (2, 3), None, 1),
        ((2, 5, 3), (2, 5), None, 2),
        ((2, 4, 4), (2, 4), 1, 1),
        ((2, 4, 4), None, -1, 2),
    ],
)
def test_class_dimension(shape, target, given, dim):
    teacher, student = logits(*shape)
    target = target and torch.zeros(target, dtype=torch.long)
    p, q = (probabilities(each.movedim(dim, -1), 2) for each in (teacher, student))
    loss = soft_loss(teacher, student, target, class_dim=given)
    assert loss.item() == pytest.approx(4 * by_hand(p, q))


@pytest.mark.parametrize("target", [None, torch.zeros(2, 4, dtype=torch.long)])
def test_ambiguous_classes_are_refused(target):
    with pytest.raises(UsageError, match="class_dim=-1"):
        soft_loss(*logits(2, 4, 4), target)


@pytest.mark.parametrize("divergence", SOFT)
def test_teachers_are_averaged_in_probability(divergence):
    (first, second), student = logits(5, 4), logits(5, 4, seed=1)[0]
    p = 0.75 * probabilities(first, 2) + 0.25 * probabilities(second, 2)
    loss = soft_loss([first, second, first * 9], student, weights=[3, 1, 0], divergence=divergence)
    assert loss.item() == pytest.approx(4 * by_hand(p, probabilities(student, 2), divergence))


@pytest.mark.parametrize("divergence", SOFT)
def test_a_class_that_both_rule_out(divergence):
    teacher, student = logits(5, 4)
    wide = [F.pad(each, (0, 1), value=-torch.inf) for each in (teacher, student)]
    losses = [
        soft_loss(t, s.requires_grad_(), divergence=divergence)
        for t, s in [(teacher, student), wide]
    ]
    sum(losses).backward()
    assert_close(*losses)
    assert_close(wide[1].grad, F.pad(student.grad, (0, 1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_computed_in_fp32(dtype):
    teacher, student = logits(5, 100, dtype=dtype)
    with torch.autocast("cpu", dtype):
        loss = distillation_loss(teacher, student, torch.arange(5))
    assert torch.equal(loss, distillation_loss(teacher.float(), student.float(), torch.arange(5)))


@pytest.mark.parametrize("chunk", [5, 30, 100])
@pytest.mark.parametrize("divergence", [*SOFT, "mse"])
def test_chunks_give_the_same_loss_and_gradient(monkeypatch, chunk, divergence):
    teacher, student = (each.requires_grad_() for each in logits(5, 7, 8))
    target = torch.tensor([1, 2, -100]).repeat(5, 2)

    def run():
        loss = 3 * soft_loss(teacher[:, :-1], student[:, :-1], target, divergence=divergence)
        return loss, *torch.autograd.grad(loss, (student, teacher), allow_unused=True)

    whole = run()
    monkeypatch.setattr(chunks, "CHUNK", chunk)
    assert_close(run(), whole)
    assert whole[2] is None


def test_a_large_loss_keeps_only_its_inputs_for_the_backward_pass():
    teacher, student = logits(2, 12, 50_000, dtype=torch.float32)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = soft_loss(teacher[:, :-1], student.requires_grad_()[:, :-1], class_dim=-1)
    assert sum(kept.values()) < 2.01 * student.nbytes
    assert set(kept) >= {teacher.data_ptr(), student.data_ptr()}
    p, q = (probabilities(each[:, :-1], 2) for each in (teacher, student))
    assert loss.item() == pytest.approx(4 * by_hand(p, q), rel=1e-5)


def test_errors():
    teacher, student = logits(5, 4)
    with pytest.raises(UsageError, match=r"\(5, 3\).*\(5, 4\).*same classes"):
        soft_loss(teacher[:, :3], student)
    with pytest.raises(UsageError, match="alpha=1"):
        distillation_loss(teacher, student)
    with pytest.raises(UsageError, match="class_dim=2 is not a dimension"):
        soft_loss(teacher, student, class_dim=2)
    with pytest.raises(UsageError, match="temperature=0"):
        soft_loss(teacher, student, temperature=0)
