import pytest
import torch
from torch import nn

from hookfit import ResumeError, get_weights, set_weights
from reference import assert_same_weights, make_model


def wrapped(seed):
    model = make_model(seed)
    model[0], model[2] = torch.compile(model[0]), nn.DataParallel(model[2])
    return torch.compile(model)


def test_wrappers_leave_no_trace_in_the_names():
    target = wrapped(1)
    set_weights(target, get_weights(wrapped(0)))
    torch.testing.assert_close(
        get_weights(target), dict(make_model(0).state_dict()), rtol=0, atol=0
    )


def test_a_submodule_that_is_called_module_keeps_its_name():
    assert list(get_weights(nn.ModuleDict({"module": nn.Linear(1, 1, False)}))) == ["module.weight"]


def test_lazy_modules_take_their_shape_from_the_weights():
    lazy, source = nn.LazyLinear(3), nn.Linear(2, 3)
    set_weights(lazy, get_weights(nn.LazyLinear(3)))
    set_weights(lazy, get_weights(source))
    assert_same_weights(lazy, source)


def test_a_mismatch_changes_nothing():
    model, weights = make_model(0), get_weights(make_model(1))
    weights["other"] = weights.pop("2.bias")
    with pytest.raises(ResumeError, match=r"'other' is not in the model; '2\.bias' is missing"):
        set_weights(model, weights)
    assert_same_weights(model, make_model(0))


def test_a_module_may_resize_its_buffers_as_it_loads():
    class Observer(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.register_buffer("scale", torch.rand(channels))

        def _load_from_state_dict(self, weights, prefix, *rest):
            self.scale.resize_(weights[f"{prefix}scale"].shape)
            super()._load_from_state_dict(weights, prefix, *rest)

    fresh, trained = nn.Sequential(Observer(1)), nn.Sequential(Observer(8))
    set_weights(fresh, get_weights(trained))
    assert_same_weights(fresh, trained)
    with pytest.raises(ResumeError, match="running_mean"):
        set_weights(nn.BatchNorm1d(2, affine=False), get_weights(nn.BatchNorm1d(3, affine=False)))
