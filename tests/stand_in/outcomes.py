"""A test for each outcome. Only the child collects these, so that its reports can be checked."""

import pytest
import torch

from stand_in import NAME


def test_passed():
    pass


def test_failed():
    raise ValueError("on purpose")


def test_skipped():
    pytest.skip("on purpose")


def test_asserted():
    with pytest.raises(torch.AcceleratorError):
        torch.ones(2, device=NAME)[torch.tensor([2])]
