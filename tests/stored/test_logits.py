"""The stored logits that 0.2.0 wrote, by `write_logits(teacher(), DATA, folder, k=3)`."""

from pathlib import Path

import torch
from torch import nn

from hookfit import fit
from hookfit_distill import Distill, StoredLogits
from reference import assert_same_weights, sgd

DATA = [((torch.arange(24.0).view(6, 4) % 7 - 3) / 4, torch.arange(6) % 3)]


def teacher():
    model = nn.Linear(4, 3, bias=False)
    model.weight.data = (torch.arange(12.0).view(3, 4) % 5 - 2) / 2
    return model


def test_they_teach_as_their_teacher_does():
    def student(source):
        torch.manual_seed(0)
        return fit(nn.Linear(4, 3), DATA, optimizer=sgd, plugins=[Distill(source)]).model

    stored = StoredLogits(Path(__file__).with_name("0.2.0-logits"))
    assert_same_weights(student(stored), student(teacher()), atol=1e-3)
