"""Under MicroBatch, any loss gets the whole batch's result, in training and in scoring."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import Output, evaluate, fit, hookimpl, snapshot
from hookfit_speed import MicroBatch
from reference import StopAt, assert_same_weights, sgd


class Limited(nn.Linear):
    """Runs out of memory on more than `most` rows."""

    def __init__(self, inputs, outputs, most):
        super().__init__(inputs, outputs)
        self.most = most

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError
        return super().forward(x)


class Towers(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.left = nn.Sequential(Limited(6, 8, most), nn.Tanh(), nn.Linear(8, 3))
        self.right = Limited(6, 3, most)

    def forward(self, x, other=None):
        return self.left(x) if other is None else self.left(x) @ self.right(other).T


def pairs(model, batch):
    chosen, rejected = model(batch[0])[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def neighbours(model, batch):
    chosen, rejected = model(batch[0])[:, 0].view(-1, 2).T
    return -F.logsigmoid(chosen - rejected).mean()


def against_a_reference(model, batch):
    """As in DPO's first step, every loss is the same number, and only the gradients differ."""
    scores = model(batch[0])[:, 0]
    gain = scores - scores.detach()
    return -F.logsigmoid(gain - gain.roll(1) * batch[2]).mean()


def negatives(model, batch):
    scores = model(batch[0]) @ model(batch[0].flip(1)).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def negatives_in_the_model(model, batch):
    return F.cross_entropy(model(batch[0], batch[0].flip(1)), torch.arange(len(batch[0])))


def towers_called_directly(model, batch):
    return (model.left(batch[0]).T @ model.right(batch[0])).square().mean()


def dice(model, batch):
    guess, truth = model(batch[0]).sigmoid(), F.one_hot(batch[1], 3)
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


def root_of_a_mean(model, batch):
    return F.mse_loss(model(batch[0]), batch[0][:, :3]).sqrt()


def weighted_mean(model, batch):
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return (losses * batch[2]).sum() / batch[2].sum()


def mean(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def total(model, batch):
    return Output(F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 9, reduction="sum")


LOSSES = [pairs, neighbours, against_a_reference, negatives, negatives_in_the_model]
LOSSES += [towers_called_directly, dice, root_of_a_mean, weighted_mean, mean, total]


def draw(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    samples, most = rng.choice([8, 12, 18]), rng.choice([2, 3, 5])
    data = [
        (torch.randn(samples, 6), torch.randint(3, (samples,)), torch.rand(samples) + 0.1)
        for _ in range(3)
    ]
    limited = Towers(most)
    roomy = copy.deepcopy(limited)
    roomy.left[0].most = roomy.right.most = 99
    return data, limited, roomy, MicroBatch(rng.choice([None, most]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("forward", LOSSES)
def test_the_update_and_the_scores_are_those_of_the_whole_batch(forward, seed):
    data, limited, roomy, plugin = draw(seed)
    options = {"forward": forward, "progress": False}
    cut = fit(limited, data, val=data, optimizer=sgd, plugins=[plugin], **options)
    optimizer = sgd(roomy)
    for batch in data:
        optimizer.zero_grad()
        result = forward(roomy, batch)
        getattr(result, "loss", result).backward()
        optimizer.step()
    torch.testing.assert_close(limited.state_dict(), roomy.state_dict())
    whole = pytest.approx(evaluate(roomy, data, **options)["loss"], rel=1e-5)
    assert cut.history[-1]["val/loss"] == whole
    assert evaluate(limited, data, plugins=[plugin], **options)["loss"] == whole
    assert not any("forward" in vars(module) for module in limited.modules())


@pytest.mark.parametrize(("forward", "rows"), [(mean, 4), (negatives, 12)])
def test_only_a_loss_that_mixes_samples_sees_whole_batches(forward, rows):
    def watched(model, batch):
        seen.extend([len(batch[0])] if torch.is_grad_enabled() else [])
        return forward(model, batch)

    seen, data = [], [(torch.randn(12, 6), torch.randint(3, (12,)))]
    fit(Towers(99), data, forward=watched, plugins=[MicroBatch(4)], progress=False)
    assert set(seen) == {rows}


def test_a_random_loss_is_not_taken_to_be_a_mean():
    def forward(model, batch):
        return negatives(model, (batch[0] + torch.randn_like(batch[0]),))

    data, limited, roomy, _ = draw(0)
    for model, plugins in ((limited, [MicroBatch(2)]), (roomy, [])):
        torch.manual_seed(0)
        fit(model, data, forward=forward, optimizer=sgd, plugins=plugins)
    assert_same_weights(limited, roomy, atol=1e-5)


def test_a_term_that_mixes_samples_may_begin_in_a_later_epoch():
    @hookimpl
    def on_epoch_start(state):
        state.model.is_warm = state.epoch > 2

    def forward(model, batch):
        return mean(model, batch) + (negatives(model, batch) if model.is_warm else 0)

    data, limited, roomy, _ = draw(0)
    for model, plugins in ((limited, [MicroBatch(2)]), (roomy, [])):
        options = {"forward": forward, "optimizer": sgd, "epochs": 3}
        fit(model, data, plugins=[on_epoch_start, *plugins], **options)
    assert_same_weights(limited, roomy, atol=1e-5)


def test_a_closure_is_cut_inside_the_model_too():
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    data, limited, roomy, _ = draw(0)
    fit(limited, data[:1], forward=negatives, optimizer=lbfgs, plugins=[MicroBatch(2)])
    fit(roomy, data[:1], forward=negatives, optimizer=lbfgs)
    assert_same_weights(limited, roomy, atol=1e-4)


def test_a_resume_is_exact_with_dropout():
    def train(*stops, resume=None):
        data, limited, _, _ = draw(0)
        limited.left[1] = nn.Dropout(0.3)
        plugins = [MicroBatch(2), *stops]
        return fit(limited, data, forward=negatives, epochs=2, plugins=plugins, resume=resume)

    assert_same_weights(train(resume=snapshot(train(StopAt(2)))).model, train().model)


def test_a_transformer_whose_pairs_are_taken_apart_after_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=24, num_attention_heads=2, **sizes)
    whole = transformers.LlamaForCausalLM(config)
    cut, data = copy.deepcopy(whole), [{"input_ids": torch.randint(24, (8, 5))}] * 2

    def forward(model, batch):
        scores = model(**batch).logits.log_softmax(-1).gather(2, batch["input_ids"][..., None])
        chosen, rejected = scores.sum((1, 2)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    fit(whole, data, forward=forward, optimizer=sgd)
    fit(cut, data, forward=forward, optimizer=sgd, plugins=[MicroBatch(3)])
    torch.testing.assert_close(cut.state_dict(), whole.state_dict())


class Untidy(nn.Module):
    """It keeps a term for the loss, works in place and returns an object."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
        self.critic = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0), nn.Linear(3, 1))

    def forward(self, x):
        self.penalty = (mean := self.net(x)).square().mean()
        return torch.distributions.Normal(mean, 1)


def test_what_a_model_keeps_or_returns_beside_tensors_is_the_whole_batchs_too():
    def forward(model, x):
        mean = model(x).mean
        model.critic.eval().requires_grad_(False)
        score = model.critic(mean).std()
        model.critic.train().requires_grad_(True)
        return score + model.penalty

    cut, data = copy.deepcopy(whole := Untidy()), [torch.randn(12, 6)] * 2
    fit(whole, data, forward=forward, optimizer=sgd)
    fit(cut, data, forward=forward, optimizer=sgd, plugins=[MicroBatch(4)])
    torch.testing.assert_close(cut.state_dict(), whole.state_dict())
