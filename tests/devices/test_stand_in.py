"""The stand-in is as strict as CUDA. Where there is a GPU, these tests check that claim on it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit.toolkit import without_cudnn
from stand_in import asserts
from stand_in.parent import child
from stand_in.waits import count_waits


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="the stand-in is known to work up to 2.14")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the device tests run on CUDA")
def test_ci_does_not_skip_the_device_tests():
    assert child.problem is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the device tests run on CUDA")
def test_the_child_reports_each_outcome():
    if child.problem:
        pytest.skip(child.problem)
    names = "passed", "failed", "skipped", "missing", "asserted"
    passed, failed, skipped, missing, asserted = (
        child.run(f"tests/stand_in/outcomes.py::test_{each}") for each in names
    )
    assert passed == ["passed", ""] and skipped == ["skipped", "on purpose"]
    assert failed[0] == missing[0] == "failed" and "ValueError: on purpose" in failed[1]
    assert asserted[0] == "failed" and "left the device with a device-side assert" in asserted[1]


def test_it_is_the_accelerator(device):
    assert torch.accelerator.current_accelerator().type == device
    assert type(torch.ones(2, device=device)) is torch.Tensor


def test_it_does_not_mix_with_the_cpu(device):
    ones = torch.ones(3, device=device)
    assert (ones * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(RuntimeError):
        torch.zeros(()).add_(ones.sum())
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()


def test_it_has_its_own_generator(device):
    torch.manual_seed(3)
    on_cpu = torch.get_rng_state()
    first, second = torch.rand(4, device=device), torch.rand(4, device=device)
    assert torch.equal(torch.get_rng_state(), on_cpu) and not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(torch.rand(4, device=device), first)


def test_modules_keep_their_parameters_and_can_be_copied(device):
    model = nn.Linear(2, 2)
    weight = model.weight
    assert model.to(device).weight is weight
    other = copy.deepcopy(model)
    assert torch.equal(other.weight, weight) and other.weight.data_ptr() != weight.data_ptr()


@pytest.mark.skipif(torch.cuda.is_available(), reason="on CUDA it would end the process")
@pytest.mark.parametrize("operation", [F.cross_entropy, lambda x, i: F.embedding(i, x)])
def test_it_fails_for_good_after_a_value_out_of_range(device, operation):
    x = torch.ones(2, 2, device=device)
    with pytest.raises(IndexError, match="Dimension out of range"):
        x.sum(5)  # The host finds this, and the device goes on.
    bad = torch.tensor([0, 2], device=device)
    for work in (lambda: operation(x, bad), x.sum, x.cpu):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            work()
    assert asserts.repair()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_in_eval_mode_has_a_backward_pass_only_without_cudnn(device, kind):
    on_cpu, x = kind(3, 4), torch.randn(5, 2, 3)
    rnn = copy.deepcopy(on_cpu).to(device).eval()
    with pytest.raises(RuntimeError, match="can only be called in training mode"):
        rnn(x.to(device))[0].sum().backward()
    with without_cudnn():
        rnn(x.to(device))[0].sum().backward()
    on_cpu(x)[0].sum().backward()
    torch.testing.assert_close(rnn.weight_hh_l0.grad.cpu(), on_cpu.weight_hh_l0.grad)
    rnn.train()(x.to(device))[0].sum().backward()


def test_it_pins_by_strides(device):
    window = torch.zeros(4, 100)[:, :5]
    assert window.pin_memory().stride() == (100, 1)
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.arange(5).expand(3, 5).pin_memory()


OPERATIONS = {
    "item": (1, lambda x: x.sum().item()),
    "if": (1, lambda x: bool(x.any())),
    "tolist": (1, lambda x: x.tolist()),
    "mask": (1, lambda x: x[x > 0]),
    "nonzero": (1, lambda x: x.nonzero()),
    "blocking copy": (1, lambda x: torch.ones(2).to(x.device)),
    "synchronize": (1, lambda x: torch.accelerator.synchronize()),
    "non-blocking copy": (0, lambda x: torch.ones(2).to(x.device, non_blocking=True)),
    "arithmetic": (0, lambda x: x.where(x > 0, 0).mul(2).sum()),
    "indices": (0, lambda x: x[x.argsort()]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_waits_are_counted(device, name):
    expected, operation = OPERATIONS[name]
    x = torch.tensor([1.0, -1.0, 2.0], device=device)
    with count_waits(device) as waits:
        operation(x)
    assert len(waits) == expected and all(__file__ in each for each in waits)
