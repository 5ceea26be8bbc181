import copy

import pytest
import torch
import torch.nn.functional as F

from hookfit import UsageError, fit
from hookfit_doctor import LayerStats
from hookfit_recipes import Clip
from reference import Records, assert_same_weights, make_batches, make_model


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def test_the_records_hold_what_a_hand_loop_measures():
    model, batches, records = make_model(), make_batches(4, 4, 4, 4), Records()
    by_hand = copy.deepcopy(model)
    plugins = [Clip(0.01), "layer-stats", records]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    fit(model, batches, optimizer=optimizer, log_every_steps=2, plugins=plugins, progress=False)

    optimizer, expected = torch.optim.SGD(by_hand.parameters(), lr=0.5), []
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(by_hand(x), y).backward()
        layer = list(by_hand[0].parameters())
        gradient, weight = flat(each.grad for each in layer).norm(), flat(layer)
        torch.nn.utils.clip_grad_norm_(by_hand.parameters(), 0.01)
        optimizer.step()
        expected.append([gradient, weight.norm(), (flat(layer) - weight).norm() / weight.norm()])
    keys = ("grad_norm/0", "weight_norm/0", "update_ratio/0")
    found = [[each[key] for key in keys] for each in records if each["kind"] == "step"]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected[1::2]), rtol=1e-4, atol=0)
    assert_same_weights(model, by_hand)


def test_patterns_choose_the_layers():
    records = Records()
    fit(make_model(), make_batches(1), log_every_steps=1, plugins=[LayerStats("0"), records])
    assert [key for key in records[0] if key.startswith("grad_norm/")] == ["grad_norm/0"]


def test_what_would_log_nothing_is_refused():
    with pytest.raises(UsageError, match="matches no layer"):
        fit(make_model(), make_batches(1), plugins=[LayerStats("head")])
    with pytest.raises(UsageError, match="log_every_steps"):
        fit(make_model(), make_batches(1), log_every_steps=None, plugins=[LayerStats()])
