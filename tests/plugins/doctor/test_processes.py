"""The doctor and LayerStats in two real processes."""

import pytest
import torch
import torch.distributed.nn.functional as collective
import torch.nn.functional as F
from plugins.distributed.ranks import on_ranks, rank
from plugins.doctor.parts import cnn, diagnose, digits, mlp, names
from torch import nn

from hookfit import fit, get_weights, hookimpl
from hookfit_doctor import Doctor, DoctorError
from reference import Records

pytestmark = pytest.mark.slow


def in_one_group():
    torch.distributed.init_process_group("gloo")  # So that several fits can share it.


@on_ranks(2)
def test_runs_are_bit_identical_and_silent():
    in_one_group()

    def gathers(model, batch):
        scores = model(batch[0])
        return F.cross_entropy(scores, batch[1]) + sum(collective.all_gather(scores[0])).mean()

    for plugin, forward in (("ddp", None), ("ddp", gathers), ("fsdp", None)):
        ends, doctor = [], Doctor()
        for extra in ([], [doctor]):
            torch.manual_seed(0)
            program = digits(cnn(nn.Dropout()), forward=forward, weight=lambda batch: len(batch[1]))
            state = fit(**program, epochs=2, plugins=[plugin, *extra], progress=False)
            ends.append((get_weights(state.model), torch.rand(1)))
        torch.testing.assert_close(*ends, rtol=0, atol=0)
        assert not doctor.findings
        assert "replicas-drift" not in doctor.skipped
        assert ("samples-mix" in doctor.skipped) == (plugin == "fsdp" or forward is not None)


@on_ranks(2)
def test_replicas_that_drift_are_named_in_every_process():
    in_one_group()
    for net in (mlp, cnn):
        for faulty in (True, False):
            model = net()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + faulty * rank()))
            doctor = diagnose(digits(model, optimizer=optimizer, plugins=["ddp"]))
            assert names(doctor) == ["replicas-drift"] * faulty


@on_ranks(2)
def test_strict_raises_in_all_processes_for_what_one_has_seen():
    @hookimpl
    def transform_batch(batch):
        return batch[0] * 255 ** rank(), batch[1]

    with pytest.raises(DoctorError, match="On rank 1: The layer '0'"):
        diagnose(digits(mlp(), plugins=["ddp", transform_batch]), strict=True)


@on_ranks(2)
def test_layer_stats_of_a_sharded_model_are_those_of_the_whole():
    in_one_group()
    found = []
    for plugin in ("ddp", "fsdp"):
        torch.manual_seed(0)
        records = Records()
        fit(**digits(mlp()), steps=2, log_every_steps=2, plugins=[plugin, "layer-stats", records])
        found.append({k: v for k, v in records[0].items() if "_norm/" in k or "_ratio/" in k})
    assert len(found[0]) == 6
    assert found[1] == pytest.approx(found[0], rel=1e-3)
