"""In a split step, a batch counts by what its loss turns out to be a mean over."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import HookfitWarning, Output, evaluate, fit, hookimpl, snapshot
from reference import StopAt, assert_same_weights, joined, make_model, make_tensors, sgd

X, Y = make_tensors(24)
MASK = torch.tensor([0.0] * 4 + [1, 0, 0, 0] + [1] * 8 + [0] * 4 + [1, 1, 0, 1])
BATCHES = list(zip(X.split(4), Y.split(4), MASK.split(4), strict=True))
WHOLE = [joined(BATCHES[:3]), joined(BATCHES[3:])]


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def ignored(batch):
    return batch[1].where(batch[2] > 0, -100)


def masked(model, batch):
    return (losses(model, batch) * batch[2]).sum() / batch[2].sum()


FORWARDS = {
    "mask": masked,
    "in place": lambda m, b: (losses(m, b) * b[2]).sum().div_(b[2].sum()),
    "clamped": lambda m, b: (losses(m, b) * b[2]).sum() / b[2].sum().clamp(min=1),
    "epsilon": lambda m, b: (losses(m, b) * b[2]).sum() / (b[2].sum() + 1e-9),
    "number": lambda m, b: (losses(m, b) * b[2]).sum() / max(b[2].sum().item(), 1),
    "ignored": lambda m, b: F.cross_entropy(m(b[0]), ignored(b), label_smoothing=0.1) / 4,
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), ignored(b), b[0].new_tensor([1, 2, 5])),
}


def by_hand(model, forward, data=WHOLE):
    optimizer, seen = sgd(model), []
    for batch in data:
        optimizer.zero_grad()
        seen.append(forward(model, batch))
        seen[-1].backward()
        optimizer.step()
    return model, sum(seen).item() / len(seen)


@pytest.mark.parametrize("name", FORWARDS)
def test_the_step_and_its_reported_loss_are_those_of_the_joined_batch(name, device):
    options = {"forward": FORWARDS[name], "optimizer": sgd, "accumulate": 3}
    expected, loss = by_hand(make_model(), FORWARDS[name])
    for place in ("cpu", device):
        state = fit(make_model(), BATCHES, device=place, progress=False, **options)
        assert_same_weights(state.model.cpu(), expected, atol=1e-6)
        assert state.history[-1]["train/loss"] == pytest.approx(loss)


def test_counts_that_follow_the_samples_change_no_bit():
    data = list(zip(X.split([3, 7, 14]), Y.split([3, 7, 14]), strict=True))
    expected = make_model()
    for x, y in data:
        (expected(x).square().mean() * (len(y) / 24)).backward()
    sgd(expected).step()
    options = {"forward": lambda m, b: m(b[0]).square().mean(), "optimizer": sgd, "accumulate": 3}
    assert_same_weights(fit(make_model(), data, **options).model, expected)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([make_model()])

    def forward(self, x, targets):
        return {"loss": F.cross_entropy(self.blocks[0](x), targets)}


@pytest.mark.parametrize("forward", [None, lambda model, batch: model(**batch)["loss"]])
def test_a_loss_that_the_model_computes_is_counted_too(forward):
    def named(batches):
        return [{"x": batch[0], "targets": ignored(batch)} for batch in batches]

    model = fit(OwnLoss(), named(BATCHES), forward=forward, optimizer=sgd, accumulate=3).model
    expected, _ = by_hand(OwnLoss(), lambda m, b: m(**b)["loss"], named(WHOLE))
    assert_same_weights(model, expected, atol=1e-6)
    whole = model(**named([joined(BATCHES)])[0])["loss"].item()
    assert evaluate(model, named(BATCHES), forward=forward)["loss"] == pytest.approx(whole)


def test_torchs_losses_count_the_elements_of_sequences_of_different_lengths():
    data = [(x.view(2, -1, 6), x[:, :3].view(2, -1, 3)) for x in X.split([4, 20])]
    model = fit(make_model(), data, loss=nn.L1Loss(), optimizer=sgd, accumulate=2).model
    expected, _ = by_hand(make_model(), lambda m, x: F.l1_loss(m(x), x[:, :3]), [X])
    assert_same_weights(model, expected, atol=1e-6)
    whole = F.l1_loss(model(X), X[:, :3]).item()
    assert evaluate(model, data, loss=nn.L1Loss())["loss"] == pytest.approx(whole)


def test_a_divisor_that_is_no_count_is_not_cancelled():
    def forward(model, batch):  # As a diffusion loss is divided by its batch's level of noise.
        return losses(model, batch).mean() / (1 + batch[0][0, 0].abs())

    expected = make_model()
    (sum(forward(expected, batch) for batch in BATCHES) / 6).backward()
    sgd(expected).step()
    with pytest.warns(HookfitWarning, match="may differ"):
        state = fit(make_model(), BATCHES, forward=forward, optimizer=sgd, accumulate=6)
    assert_same_weights(state.model, expected, atol=1e-6)


def test_a_closure_gets_the_joined_loss_and_gradients():
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    twin = copy.deepcopy(model := make_model(dtype=torch.float64))
    data = [(x.double(), y, mask) for x, y, mask in BATCHES[:3]]
    split = fit(model, data, forward=masked, optimizer=lbfgs, accumulate=3)
    whole = fit(twin, [joined(data)], forward=masked, optimizer=lbfgs)
    assert_same_weights(model, twin, atol=1e-9)
    assert split.history[-1]["train/loss"] == pytest.approx(whole.history[-1]["train/loss"])


def test_logs_and_hooks_get_weights_in_the_proportion_of_the_counts():
    def forward(model, batch):
        return Output(loss := masked(model, batch), logs={"again": loss})

    weights = []
    hook = hookimpl(specname="on_batch_end")(lambda output: weights.append(output.weight))
    record = fit(make_model(), BATCHES[:3], forward=forward, accumulate=3, plugins=[hook]).history[
        0
    ]
    assert [weight / sum(weights) for weight in weights] == pytest.approx([0, 0.2, 0.8])
    assert record["train/again"] == record["train/loss"]


def test_a_run_whose_masks_are_all_empty_says_so():
    with pytest.warns(HookfitWarning, match="weight 0"):
        state = fit(make_model(), BATCHES[:1] * 2, forward=masked, optimizer=sgd, accumulate=2)
    assert_same_weights(state.model, make_model())


def test_a_resume_is_exact():
    options = {"forward": masked, "optimizer": sgd, "accumulate": 3, "epochs": 2}
    saved = snapshot(fit(make_model(), BATCHES, plugins=[StopAt(1)], **options))
    resumed, whole = (fit(make_model(), BATCHES, resume=at, **options) for at in (saved, None))
    assert_same_weights(resumed.model, whole.model)
    assert resumed.history[0]["train/loss"] == whole.history[0]["train/loss"]
