"""Programs that use logits in many ways give the values and gradients of plain torch."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from plugins.speed.lazy_logits.parts import (
    LENGTH,
    ROWS,
    WIDTH,
    WORDS,
    MostRows,
    Words,
    make_text,
    token_loss,
)
from torch.utils.checkpoint import checkpoint

from hookfit import Output, UsageError
from hookfit_speed.lazy_logits import LazyHeads, join_lazily

PER_CLASS = torch.linspace(0.5, 2, WORDS, dtype=torch.float64)


def run(program, is_lazy, scored=0.6, dtype=torch.float64, **options):
    """The program's results and the gradients of their sum; and the most rows of logits at once."""
    model, (ids, labels) = Words(**options).to(dtype), make_text(scored=scored)[0]
    heads = LazyHeads(model, min_size=0 if is_lazy else 10**9, chunk_rows=5)
    with MostRows() as most:
        with heads.lazy():
            results = program(model(ids), labels)
        results = results if isinstance(results, tuple) else (results,)
        (3 * sum(result.sum() for result in results)).backward()
    assert bool(heads.work.plain) == is_lazy
    return [results, [weight.grad for weight in model.parameters()]], most.rows


def compare(program, tolerance=1e-10, **options):
    (found, rows), (expected, _) = run(program, True, **options), run(program, False, **options)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return rows


def preference(logits, labels):
    picked = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:].clamp(min=0).unsqueeze(2))
    chosen, rejected = (picked.squeeze(2) * (labels[:, 1:] != -100)).sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


IN_CHUNKS = {
    "mean": token_loss,
    "sum": lambda z, y: token_loss(z, y, reduction="sum"),
    "each token": lambda z, y: token_loss(z, y, reduction="none").square(),
    "each token, changed": lambda z, y: token_loss(z, y, reduction="none").mul_(2),
    "smoothing": lambda z, y: token_loss(z, y, label_smoothing=0.1),
    "class weights": lambda z, y: token_loss(z, y, weight=PER_CLASS, label_smoothing=0.2),
    "another ignore_index": lambda z, y: token_loss(z, y.clamp(min=0), ignore_index=0),
    "classes second": lambda z, y: torch.nn.CrossEntropyLoss()(z.transpose(1, 2), y),
    "shifted": lambda z, y: token_loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "time first": lambda z, y: token_loss(z.transpose(0, 1), y.T),
    "last position": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1].clamp(min=0)),
    "each sample": lambda z, y: sum(map(F.cross_entropy, z, y.clamp(min=0))),
    "masked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "reordered": lambda z, y: token_loss(z.index_select(0, torch.tensor([2, 0, 0, 1])), y),
    "soft cap": lambda z, y: token_loss(torch.tanh(z / 0.5) * 0.5, y),
    "bias": lambda z, y: token_loss(PER_CLASS[None] + z, y),
    "ruled out": lambda z, y: token_loss(z.masked_fill(PER_CLASS > 1.9, -9), y),
    "padded vocabulary": lambda z, y: token_loss(z[..., 2:40], y.clamp(max=37)),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).view(-1, WORDS), y.flatten()),
    "z-loss": lambda z, y: token_loss(z, y) + z.logsumexp(dim=-1).square().mean(),
    "accuracy": lambda z, y: (token_loss(z, y), z.argmax(-1), z.mT.argmin(1, keepdim=True)),
    "picked": lambda z, y: (token_loss(z, y), z.detach().gather(-1, y.clamp(min=0)[..., None])),
    "preference": preference,
    "new shape in place": lambda z, y: F.cross_entropy(z.transpose_(1, 2), y),
}


@pytest.mark.parametrize("options", [{}, {"tied": True, "bias": False}], ids=["own", "tied"])
@pytest.mark.parametrize("name", IN_CHUNKS)
def test_the_whole_logits_never_exist(name, options):
    assert compare(IN_CHUNKS[name], **options) <= WIDTH  # The weight's transpose has so many.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_through_a_view(logits, labels):
    flat, before = logits.view(-1, WORDS), logits * 2
    logits[..., 3] = -5
    logits /= 2
    return F.cross_entropy(flat, labels.flatten()), token_loss(before, labels)


def written_after_the_loss(logits, labels):
    loss = token_loss(logits, labels, reduction="none")
    with torch.no_grad():
        logits.zero_()
    return loss, logits


def written_through_data(logits, labels):
    logits.data.clamp_(max=0.1)
    return token_loss(logits, labels)


def data_replaced(logits, labels):
    logits.data = logits.data.clamp(max=0.1)
    return token_loss(logits, labels)


def memory_replaced(logits, labels):
    loss = token_loss(logits, labels)
    return loss, logits.detach().set_(PER_CLASS.clone()).exp()


def hook_before(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(min=0))
    return token_loss(logits, labels)


def hook_after(logits, labels):
    loss = token_loss(logits.tanh(), labels)
    logits.register_hook(lambda gradient: gradient.clamp(min=0))
    return loss


def gradient_penalty(logits, labels):
    loss = token_loss(logits, labels)
    return loss, torch.autograd.grad(loss, logits, create_graph=True)[0].square()


def two_backward_passes(logits, labels):
    loss = token_loss(logits, labels)
    loss.backward(retain_graph=True)
    return loss


def read_without_a_graph_first(logits, labels):
    with torch.inference_mode():
        largest = logits.max().item()
    return token_loss(logits, labels) * largest


def read_outside_torch(logits, labels):
    values = logits.detach()
    copies = values.numpy(), values.tolist(), copy.deepcopy(values), pickle.dumps(values)
    assert "tensor(" in repr(logits)
    arrays = torch.from_numpy(copies[0]), torch.tensor(copies[1], dtype=values.dtype)
    return token_loss(logits, labels), *arrays, copies[2], pickle.loads(copies[3])


WHOLE = {
    "mean of all": lambda z, y: token_loss(z, y) + z.square().mean(),
    "probabilities": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "entropy": lambda z, y: torch.distributions.Categorical(logits=z).entropy(),
    "softmax over time": lambda z, y: token_loss(z.softmax(1), y),
    "joined": lambda z, y: token_loss(torch.cat([z[2:], z[:2].detach()]), y),
    "other rows": lambda z, y: token_loss(z.view(ROWS, -1, WORDS // 2), y.repeat(1, 2) % 5),
    "every other class": lambda z, y: token_loss(z[..., ::2], y % 5),
    "a factor for each row": lambda z, y: token_loss(z * (y > 9)[..., None], y),
    "reversed gradient": lambda z, y: token_loss(Reverse.apply(z), y),
    "checkpoint": lambda z, y: checkpoint(token_loss, z, y, use_reentrant=False),
    "reentrant checkpoint": lambda z, y: checkpoint(token_loss, z, y, use_reentrant=True),
    "a new leaf": lambda z, y: token_loss(z.detach().requires_grad_(), y),
    "top": lambda z, y: (*z.topk(3), *z.max(-1)),
    **{
        program.__name__: program
        for program in (
            *(written_through_a_view, written_after_the_loss, written_through_data, data_replaced),
            *(memory_replaced, hook_before, hook_after, gradient_penalty, two_backward_passes),
            *(read_without_a_graph_first, read_outside_torch),
        )
    },
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_the_real_logits(name):
    compare(WHOLE[name], tied=True)


@pytest.mark.parametrize("scored", [0, 0.1, 1])
@pytest.mark.parametrize("name", ["mean", "sum", "each token", "preference"])
def test_none_few_or_all_are_scored(name, scored):
    compare(IN_CHUNKS[name], scored=scored)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    compare(lambda z, y: (token_loss(z, y), token_loss(z.float(), y)), 0.05, dtype=dtype)


CHANGES = [
    lambda z: z.transpose(0, 1),
    lambda z: z.transpose(-1, -2),
    lambda z: z[1:] if len(z) > 1 else z,
    lambda z: z[:, ::2],
    lambda z: z[..., 1:] if z.shape[-1] > 2 else z,
    lambda z: z[:1].expand(2, -1, -1),
    lambda z: z.reshape(z.shape[1], z.shape[0], -1),
    lambda z: z.reshape(1, z.shape[0], -1),
    lambda z: z.contiguous(),
    lambda z: z.clone(),
    lambda z: z[[0, -1]],
    lambda z: z.tanh(),
    lambda z: 1 - z * z,
    lambda z: z.log_softmax(-1),
    lambda z: z.clone().add_(1),
    lambda z: z + torch.arange(z.shape[-1]),
]


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_views_and_steps(seed):
    changes = random.Random(seed).choices(CHANGES, k=5)

    def program(logits, _):
        results = []
        for change in changes:
            logits = change(logits)
            labels = torch.arange(logits.shape[:2].numel()) % logits.shape[2]
            results += [token_loss(logits, labels), torch.tensor(logits.is_contiguous())]
        return (*results, logits.sin())

    compare(program)


def test_a_second_derivative_of_the_weights():
    def gradients(min_size):
        model, (ids, labels) = Words(tied=True).double(), make_text()[0]
        with LazyHeads(model, min_size=min_size).lazy():
            loss = token_loss(model(ids).tanh(), labels)
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), list(model.parameters()))

    torch.testing.assert_close(gradients(0), gradients(10**9))


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda z, y: token_loss(z, y + WORDS * (y > 0)), IndexError, "out of bounds"),
        (lambda z, y: token_loss(z, y[1:]), ValueError, "batch_size"),
        (lambda z, y: token_loss(z, y.int()), RuntimeError, "Long"),
        (lambda z, y: z[:, 1:].view(-1, WORDS), RuntimeError, "view|View"),
        (lambda z, y: z + torch.ones(3), RuntimeError, "must match"),
    ],
)
def test_mistakes_get_the_errors_of_torch(program, error, message):
    with pytest.raises(error, match=message):
        run(program, True)


def test_the_heads_input_may_change_afterwards():
    model, hidden = Words(), torch.randn(ROWS, WIDTH)
    expected = model.head(hidden)
    with LazyHeads(model, min_size=0).lazy():
        logits = model.head(hidden)
    hidden.zero_()
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_weight_that_first_changes_in_a_later_pass_is_an_error(through_data):
    model, (ids, labels) = Words(), make_text()[0]
    heads = LazyHeads(model, min_size=0)
    with heads.lazy():
        heads.finish(Output(token_loss(model(ids), labels)), "train")
    with heads.lazy():
        logits = model(ids)
    (model.head.weight.data if through_data else model.head.weight.detach()).mul_(2)
    with pytest.raises(UsageError, match="changed in place"):
        logits.sum()


@pytest.mark.parametrize("has_graph", [False, True])
def test_groups_are_joined_without_being_computed(has_graph):
    def join(groups):
        return torch.cat([F.pad(group, (0, 0, 0, LENGTH - group.shape[1])) for group in groups])

    def loss_and_gradients(is_lazy):
        model, (ids, labels) = Words(tied=True), make_text()[0]
        labels[2:, 6:] = -100
        heads = LazyHeads(model, min_size=0 if is_lazy else 10**9, chunk_rows=5)
        with heads.lazy(), MostRows() as most, torch.set_grad_enabled(has_graph):
            groups = [(model(part) + PER_CLASS).tanh() for part in (ids[:2], ids[2:, :6])]
            loss = token_loss(join_lazily(groups, join) if is_lazy else join(groups), labels)
            assert join_lazily([groups[0], groups[1] * 2], join) is None
        assert (most.rows <= WIDTH) == is_lazy
        return loss, has_graph and torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(loss_and_gradients(True), loss_and_gradients(False))
