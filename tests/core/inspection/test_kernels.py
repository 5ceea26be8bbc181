"""The range checks refuse just what the CPU's kernels refuse."""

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
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_checks_agree_with_the_cpus_kernels(name):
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


def test_the_device_works_after_an_index_out_of_range(device):
    table = torch.ones(3, 2, device=device)
    with pytest.raises(IndexError, match="outside the range 0 to 2"), checked_indices(table.device):
        F.embedding(torch.tensor([3], device=device), table)
    assert table.sum().item() == 6


def test_cudnn_is_switched_on_again_after_an_error():
    with pytest.raises(KeyError), without_cudnn():
        assert not torch.backends.cudnn.enabled
        raise KeyError
    assert torch.backends.cudnn.enabled
