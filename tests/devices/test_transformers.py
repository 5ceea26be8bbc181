"""Each family of Transformers' models trains on an accelerator as it does by hand there."""

import pytest
import torch
import torch.nn.functional as F
from core.test_other_libraries_transformers import PAIRINGS, each_model, make, split
from devices.steps import slow_on_the_stand_in

from hookfit import evaluate, fit, to_device
from reference import assert_same_weights, sgd

pytestmark = slow_on_the_stand_in


@each_model
def test_the_weights_are_a_hand_loops(device, name):
    expected, batch = make(name)
    optimizer = sgd(expected.to(device))
    for part in split(batch):
        optimizer.zero_grad()
        expected(**to_device(part, torch.device(device))).loss.backward()
        optimizer.step()
    model, batch = make(name)
    fit(model, split(batch), val=[batch], optimizer=sgd, device=device)
    assert_same_weights(model, expected, atol=1e-5)  # Some of CUDA's kernels add in any order.


@pytest.mark.parametrize("name", PAIRINGS)
def test_the_callers_loss_gets_the_labels_shifted_as_the_model_shifts_them(device, name):
    model, batch = make(name)
    positions, labels = PAIRINGS[name]
    logits = model.eval()(**batch).logits[:, positions]
    expected = F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, labels].flatten())
    scores = evaluate(model, [batch], loss=F.cross_entropy, device=device)
    assert scores["loss"] == pytest.approx(expected.item(), rel=1e-4)
