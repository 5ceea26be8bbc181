"""Pinning takes every batch that a DataLoader would pin, and only its values."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from hookfit_speed.pinning import pinned


@pytest.fixture
def pins(device, monkeypatch):
    """The tensors that `pin_memory` has returned."""
    made, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: made.append(pin(x)) or made[-1])
    return made


LAYOUTS = {
    "expanded": torch.arange(5).expand(3, 5),
    "a window": torch.arange(4000).view(4, 1000)[:, :7],
    "transposed": torch.arange(6).view(2, 3).T,
    "channels last": torch.arange(48).view(2, 3, 2, 4).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_only_the_values_are_pinned_in_the_layout_that_a_move_gives(device, pins, name):
    result = pinned(tensor := LAYOUTS[name])
    assert result is pins[0] and torch.equal(result, tensor)
    assert result.untyped_storage().nbytes() == tensor.nbytes
    assert result.stride() == tensor.to(device).stride()


@dataclass
class Fields:
    x: torch.Tensor


class PinsItself:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        self.x = self.x.pin_memory()
        return self


BATCHES = {
    "a mapping": (lambda x: UserDict(x=x, name="a"), lambda batch: batch["x"]),
    "a dataclass": (Fields, lambda batch: batch.x),
    "its own method": (lambda x: [PinsItself(x)], lambda batch: batch[0].x),
    "packed": (lambda x: pack_sequence([x]), lambda batch: batch.data),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_of_any_type_is_pinned_unless_it_is_on_the_device(device, pins, name):
    make, tensor_of = BATCHES[name]
    batch = make(torch.ones(3))
    result = pinned(batch)
    assert type(result) is type(batch) and tensor_of(result) is pins[0]
    assert tensor_of(batch) is not pins[0]
    assert tensor_of(pinned(make(torch.ones(3, device=device)))).device.type == device
