"""How often the core makes the host wait in an ordinary step: once for `check_finite`, or never."""

import pytest
import torch
import torch.nn.functional as F
from devices.steps import STEPS, assert_waits_a_step, moved
from torch import nn

from hookfit import Output, accuracy, hookimpl
from reference import hand_loop, make_batches, make_model
from stand_in.waits import count_waits

both_checks = pytest.mark.parametrize("check_finite", [False, True])


def test_the_hand_loop_never_waits(device):
    model, batches = make_model().to(device), moved(make_batches(4, 4), device)
    with count_waits(device) as waits:
        hand_loop(model, batches)
    assert waits == []


def forward_with_logs(model, batch):
    logits = model(batch[0])
    loss = F.cross_entropy(logits, batch[1])
    return Output(loss, logits, batch[1], logs={"largest": logits.max()})


@hookimpl
def on_gradients(state):
    norm = state.model[0].weight.grad.norm()
    state.log("norm", norm)
    state.check_finite("norm", norm)


SETTINGS = {
    "plain": dict,
    "metrics": lambda: {"metrics": {"acc": accuracy}},
    "class weights": lambda: {"loss": nn.CrossEntropyLoss(torch.tensor([0.0, 1.0, 2.0]))},
    "weight=": lambda: {"weight": lambda batch: (batch[1] != -100).sum()},
    "forward=": lambda: {"forward": forward_with_logs},
    "a hook that logs and checks": lambda: {"plugins": [on_gradients]},
}


@both_checks
@pytest.mark.parametrize(("accumulate", "resident"), [(1, False), (1, True), (2, False), (2, True)])
@pytest.mark.parametrize("name", SETTINGS)
def test_pairs(device, name, accumulate, resident, check_finite):
    batches = make_batches(*[3, 4] * STEPS)[: STEPS * accumulate]
    batches = moved(batches, device) if resident else batches
    options = SETTINGS[name]() | {"accumulate": accumulate, "check_finite": check_finite}
    assert_waits_a_step(int(check_finite), make_model(), batches, device=device, **options)


def test_checking_the_gradients_too_takes_the_same_one_wait(device):
    batches = make_batches(*[4] * STEPS)
    assert_waits_a_step(1, make_model(), batches, device=device, check_finite="gradients")


class Tagger(nn.Module):
    """It takes and returns what a Hugging Face model does, but has no waits of its own."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 10)

    def forward(self, input_ids, labels):
        logits = self.embedding(input_ids)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


@both_checks
@pytest.mark.parametrize(("accumulate", "resident"), [(1, False), (2, False), (2, True)])
def test_hugging_face_batches(device, accumulate, resident, check_finite):
    from transformers import BatchEncoding

    tokens = torch.randint(10, (STEPS * accumulate, 2, 5), generator=torch.manual_seed(0))
    tokens = tokens.to(device) if resident else tokens
    batches = [BatchEncoding({"input_ids": x, "labels": x.where(x > 2, -100)}) for x in tokens]
    options = {"accumulate": accumulate, "check_finite": check_finite, "device": device}
    assert_waits_a_step(int(check_finite), Tagger(), batches, metrics={"acc": accuracy}, **options)
