import pytest
import torch

from hookfit import finish, init, to_device, train_step
from hookfit_doctor import Doctor, examine
from stand_in.waits import count_waits

from .parts import diagnose, digits, mlp, names, table
from .test_mistakes import norm_over_the_batch, not_causal, padding_not_masked


@pytest.mark.parametrize(
    ("check", "program", "kind"),
    [
        ("samples-mix", norm_over_the_batch, mlp),
        ("sees-future", not_causal, "convolution"),
        ("padding-changes-output", padding_not_masked, "mean"),
    ],
)
def test_the_experiments_run_on_an_accelerator(device, check, program, kind):
    torch.manual_seed(0)
    doctor = diagnose(program(kind, True) | {"device": device})
    assert names(doctor) == [check], doctor.skipped
    assert [each for each in doctor.skipped.values() if "failed" in each] == []


def test_examine_moves_the_model_back(device):
    model = mlp()
    assert examine(**digits(model), device=device) == []
    assert {each.device.type for each in model.parameters()} == {"cpu"}


def test_the_host_does_not_wait_in_later_steps(device):
    state = init(mlp(), device=device, plugins=[Doctor()], check_finite=False, log_every_steps=None)
    batch = to_device(tuple(each[:8] for each in table("digits")), state.device)
    for _ in range(130):
        state = train_step(state, batch)
    with count_waits(state.device) as waits:
        for _ in range(10):
            state = train_step(state, batch)
    finish(state)
    assert not waits
