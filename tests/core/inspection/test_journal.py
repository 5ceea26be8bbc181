"""The walk and the journal, without a run."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from hookfit.toolkit import Journal, Walk


class Touchy:
    def refuse(self, *arguments):
        raise AssertionError("The walk has run this.")

    __getattr__ = __len__ = __iter__ = __bool__ = __eq__ = __repr__ = refuse
    __hash__ = object.__hash__
    lazy = property(refuse)


def test_the_walk_runs_no_code_and_meets_a_shared_object_once():
    shared = Touchy()
    shared.inner = [shared, tensor := torch.ones(1)]
    walk = Walk({"root": [shared, {"again": shared}]})
    assert list(walk.find(Touchy)) == ["root.0"]
    assert walk.by_path["root.1.again"] is walk.by_path["root.0"]
    assert walk.by_path["root.0.inner.1"].value is tensor


def test_the_items_of_a_long_list_in_the_data_are_not_held():
    dataset = TensorDataset()
    dataset.paths = [f"{n}.jpg" for n in range(200_000)]
    before = sys.getrefcount(dataset.paths[1234])
    journal = Journal({"data": dataset})
    after = sys.getrefcount(dataset.paths[1234])
    dataset.paths.append("new.jpg")
    assert before == after and journal.undo() == ["data.paths"]


@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda size: [0.0] * size])
@pytest.mark.parametrize("size", [1, 1021, 300_000])
@pytest.mark.parametrize("copies", [False, True])
def test_one_changed_item_is_seen_wherever_it_is(make, size, copies):
    for index in {0, size // 3, size - 1}:
        value = make(size)
        journal = Journal({"box": SimpleNamespace(value=value)}, copies=copies)
        assert not journal.changes()
        (value.data if isinstance(value, torch.Tensor) else value)[index] = 1.0
        assert [change.path for change in journal.changes()] == ["box.value"]
        if copies:
            assert journal.undo() == [] and value[index] == 0


def test_two_items_that_have_changed_places_are_seen():
    array = np.arange(300_000.0)
    journal = Journal({"array": array}, copies=False)
    array[[5, 70_000]] = array[[70_000, 5]]
    assert journal.undo() == ["array"]


def test_a_view_in_numpy_still_sees_the_tensor_afterwards():
    tensor = torch.zeros(300_000)
    view = tensor.numpy()
    with Journal({"tensor": tensor}):
        tensor += 1
    tensor += 2
    assert view[0] == 2


def test_without_torchs_copy_on_write_a_tensor_is_simply_copied(monkeypatch):
    monkeypatch.delattr(torch._C, "_data_address")
    tensor = torch.zeros(300_000)
    with Journal({"tensor": tensor}):
        tensor.data += 1
    assert not tensor.any()


def test_a_large_tensor_keeps_its_memory_and_can_be_resized_afterwards():
    tensor = torch.ones(300_000)
    address = tensor.data_ptr()
    with Journal({"tensor": tensor}):
        tensor.sum()
    assert torch._C._data_address(tensor) == address
    assert not tensor.resize_(400_000).zero_().any()


def test_a_dict_gets_its_order_back():
    queue = {"a": 1, "b": 2, "c": 3}
    with Journal({"queue": queue}):
        del queue["a"], queue["b"]
        queue["d"] = 4
    assert list(queue.items()) == [("a", 1), ("b", 2), ("c", 3)]


def test_a_flag_that_marks_hooks_stays_with_them():
    module = nn.Identity()
    module.is_ready, module.calls = False, 0
    with Journal({"module": module}):
        module.register_forward_hook(lambda *arguments: None)
        module.is_ready, module.calls = True, 1
    assert (module.is_ready, module.calls) == (True, 0)
