"""The range checks refuse just what the CPU's kernels refuse."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

from hookfit.inspection.kernels import RangeChecks
from hookfit.toolkit import checked_indices, without_cudnn

OPERATIONS = {
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "another ignore_index": lambda x, i: F.cross_entropy(x[:2], i, ignore_index=5),
    "one sample": lambda x, i: F.cross_entropy(x[0], i[1]),
    "images": lambda x, i: F.cross_entropy(x[:2, :, None, None], i[:, None, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x[0, :2], i / 2),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "gather": lambda x, i: x.gather(-1, i[None]),
    "scatter_": lambda x, i: x.scatter_(1, i[None], 1.0),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "take": lambda x, i: x[0].take(i),
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "after a mask": lambda x, i: x[None][torch.tensor([[True, False, True]]), i],
    "assignment": lambda x, i: x.__setitem__((slice(None), i), 1.0),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0, :2], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2),
    "bernoulli": lambda x, i: torch.bernoulli(i / 2),
    "bernoulli_": lambda x, i: x[0, :2].bernoulli_(i / 2),
    "multinomial": lambda x, i: torch.multinomial(i / 2, 1),
    "poisson": lambda x, i: torch.poisson(i / 2),
    "repeat_interleave": lambda x, i: x[:2].repeat_interleave(i, 0),
    "masked_scatter": lambda x, i: x.masked_scatter(torch.arange(4).to(i) < i[1], x.new_ones(6)),
    "an assertion": lambda x, i: torch._assert_async(i[1]),
}


@pytest.fixture(params=[False, True], ids=["", "inference mode"])
def in_each_mode(request):
    with torch.inference_mode(request.param):
        yield


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_checks_agree_with_the_cpus_kernels(name, in_each_mode):
    outcomes = set()
    for value in (-100, *range(-6, 7)):
        arguments = torch.full((3, 4), 0.5), torch.tensor([0, value])
        try:
            OPERATIONS[name](*arguments)
        except (IndexError, RuntimeError):
            outcomes.add("refused")
            with pytest.raises(IndexError, match="outside the range"), RangeChecks():
                OPERATIONS[name](*arguments)
        else:
            outcomes.add("accepted")
            with RangeChecks():
                OPERATIONS[name](*arguments)
    assert outcomes == {"refused", "accepted"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_device_works_after_a_value_out_of_range(device, name):
    for value in (-7, 0, 7):
        x, indices = torch.full((3, 4), 0.5, device=device), torch.tensor([0, value], device=device)
        with suppress(IndexError), checked_indices(x.device):
            OPERATIONS[name](x, indices)
        assert indices.sum().item() == value


def test_values_that_are_only_overwritten_are_not_checked():
    with RangeChecks():
        assert torch.full((50,), 7.0).bernoulli_(0.5).unique().tolist() == [0, 1]


def test_a_compiled_function_is_checked_too():
    table = torch.ones(3, 2)
    compiled = torch.compile(lambda rows: table[rows] * 2, backend="eager", fullgraph=True)
    with pytest.raises(IndexError, match="outside the range"), checked_indices(table.device):
        compiled(torch.tensor([3]))


def test_cudnn_is_switched_on_again_after_an_error():
    with pytest.raises(KeyError), without_cudnn():
        assert not torch.backends.cudnn.enabled
        raise KeyError
    assert torch.backends.cudnn.enabled
