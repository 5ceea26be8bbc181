"""A split step is the joined step, or a warning says why not; and right programs get none."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hookfit import HookfitWarning, Output, fit, hookimpl
from reference import make_batches, make_model, sgd


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def tokens(scores, y):
    """The loss of each position, shaped (samples, positions), and 0 where it is ignored."""
    return F.cross_entropy(scores.transpose(1, 2), y, reduction="none")


def flat(scores, y, **options):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten(), **options)


def decay(model):
    return sum(each.square().sum() + each.norm() for each in model.parameters())


def focal(scores, y):
    losses = tokens(scores, y)
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def dice(scores, y, dims):
    chances, truth = scores.sigmoid(), (y > 0).unsqueeze(-1).expand_as(scores)
    return 1 - (2 * (chances * truth).sum(dims) + 1) / (chances.sum(dims) + truth.sum(dims) + 1)


def tasks(scores, y):
    return torch.stack([tokens(scores, y).mean(), scores.abs().mean()])


def policy(scores, y):
    choices = torch.distributions.Categorical(logits=scores)
    ratio, gain = choices.log_prob(y.clamp(min=0)).exp(), y.sign()
    return -torch.min(ratio * gain, ratio.clamp(0.2, 0.4) * gain).mean() - choices.entropy().mean()


# Means over the samples, however they are written.
BY_SAMPLE = {
    "mean": lambda m, s, y: tokens(s, y).mean(),
    "mse": lambda m, s, y: F.mse_loss(s, torch.ones_like(s)),
    "l1 and huber": lambda m, s, y: F.l1_loss(s, s.detach() + 1) + F.huber_loss(s, 0 * s.detach()),
    "sum over size": lambda m, s, y: tokens(s, y).sum() / len(y),
    "sum times 1/size": lambda m, s, y: tokens(s, y).sum() * (1 / len(y)),
    "mean, then sum": lambda m, s, y: s.square().mean(0).sum(),
    "mean of means": lambda m, s, y: s.square().mean(0).mean(),
    "by sequence": lambda m, s, y: (tokens(s, y).sum(1) / (y >= 0).sum(1)).mean(),
    "python loop": lambda m, s, y: sum(map(F.cross_entropy, s, y)) / len(y),
    "stacked": lambda m, s, y: torch.stack(list(map(F.cross_entropy, s, y))).mean(),
    "batchmean": lambda m, s, y: F.kl_div(s, torch.ones_like(s), reduction="batchmean"),
    "with decay": lambda m, s, y: tokens(s, y).mean() + 0.1 * decay(m),
    "learnt scale": lambda m, s, y: tokens(s, y).mean() * m.bias.exp().sum(),
    "focal": lambda m, s, y: focal(s, y),
    "dice of each": lambda m, s, y: dice(s, y, 1).mean(),
    "triplet": lambda m, s, y: F.triplet_margin_loss(s[:, 0], s[:, 1], s[:, 2]),
    "margin": lambda m, s, y: F.multi_margin_loss(s[:, 0], y[:, 0]),
    "vae": lambda m, s, y: (
        (F.mse_loss(s, 0 * s.detach(), reduction="sum") + s.exp().sum()) / len(y)
    ),
    "diffusion": lambda m, s, y: (s.square().mean((1, 2)) * (y[:, 0] + 0.5)).mean(),
    "policy": lambda m, s, y: policy(s, y),
    "gram of each": lambda m, s, y: (s @ s.mT).square().mean(),
    "weighted tasks": lambda m, s, y: (tasks(s, y) * s.new_tensor([0.3, 2])).sum(),
    "dot of tasks": lambda m, s, y: tasks(s, y) @ s.new_tensor([0.3, 2]),
    "learnt tasks": lambda m, s, y: (tasks(s, y) * m.bias[:2].exp() - m.bias[:2]).sum(),
    "weighted columns": lambda m, s, y: (s.square().mean((0, 1)) * s.new_tensor([1, 2, 5])).sum(),
    "near its start": lambda m, s, y: focal(s, y) + F.mse_loss(m.bias, s.new_ones(3)),
    "terms turned off": lambda m, s, y: focal(s, y) + 0 * s.sum() + 0.0 * s.std(),
}
OTHERS = {
    "tokens": lambda m, s, y: flat(s, y),
    "smoothed": lambda m, s, y: flat(s, y, label_smoothing=0.1),
    "class weights": lambda m, s, y: flat(s, y, weight=s.new_tensor([1, 2, 5])),
    "own mask": lambda m, s, y: tokens(s, y).sum() / (y >= 0).sum(),
    "mask times 1/n": lambda m, s, y: tokens(s, y).sum() * (1 / (y >= 0).sum()),
    "shares": lambda m, s, y: (tokens(s, y) * ((y >= 0) / (y >= 0).sum())).sum(),
    "selected": lambda m, s, y: tokens(s, y)[y >= 0].mean(),
    "sum": lambda m, s, y: flat(s, y, reduction="sum"),
    "half a sum": lambda m, s, y: 0.3 * s.square().sum(),
    "a little of a sum": lambda m, s, y: focal(s, y) + 0.001 * s.square().sum(),
    "sum of means": lambda m, s, y: s.square().mean((1, 2)).sum(),
    "mean and sum": lambda m, s, y: tokens(s, y).mean() + s.square().sum(),
    "two counts": lambda m, s, y: flat(s, y) + s.square().mean(),
    "root": lambda m, s, y: s.square().mean().sqrt(),
    "dice": lambda m, s, y: 1 - s.sigmoid()[..., 0].sum() / s.sigmoid().sum(),
    "variance": lambda m, s, y: s.var(),
    "max": lambda m, s, y: tokens(s, y).max(),
    "shares and a mean": lambda m, s, y: OTHERS["shares"](m, s, y) + s.square().mean(),
    "custom function": lambda m, s, y: Halved.apply(flat(s, y)),
    "checkpointed": lambda m, s, y: checkpoint(flat, s, y, use_reentrant=False),
}
# How a batch is packed, how it is unpacked, and whether its first dimension is the samples.
LAYOUTS = {
    "pair": (lambda x, y: (x, y), lambda b: b, True),
    "mapping": (lambda x, y: {"y": y, "x": x}, lambda b: (b["x"], b["y"]), True),
    "time-major": (
        lambda x, y: (x.transpose(0, 1), y.T),
        lambda b: (b[0].transpose(0, 1), b[1].T),
        False,
    ),
    "table first": (lambda x, y: (torch.ones(7), x, y), lambda b: b[1:], False),
}


def gap_and_warnings(loss, layout, sizes, seed, **options):
    """How far a split step is from the joined one by hand, and what hookfit said."""
    pack, unpack, _ = LAYOUTS[layout]
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(sum(sizes), 5, 6, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (sum(sizes), 5), generator=generator)
    y[:, 1:][torch.rand(sum(sizes), 4, generator=generator) < 0.4] = -100

    def forward(model, batch):
        x, y = unpack(batch)
        return loss(model, model(x), y)

    def new_model():
        torch.manual_seed(0)
        return nn.Linear(6, 3).double()

    joined, split = new_model(), new_model()
    forward(joined, pack(x, y)).backward()
    sgd(joined).step()
    data = list(map(pack, x.split(sizes), y.split(sizes)))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        options |= {"forward": forward, "accumulate": len(sizes), "progress": False}
        fit(split, data, optimizer=sgd, **options)
    messages = [str(each.message) for each in said if "joined" in str(each.message)]
    return (split.weight - joined.weight).abs().max().item(), messages


splits = st.lists(st.integers(1, 6), min_size=2, max_size=4)


@pytest.mark.slow
@settings(max_examples=300)
@given(
    name=st.sampled_from([*BY_SAMPLE, *OTHERS]),
    layout=st.sampled_from(list(LAYOUTS)),
    sizes=splits,
    seed=st.integers(0, 99),
)
def test_a_split_step_is_the_joined_one_or_a_warning_asks_for_weight(name, layout, sizes, seed):
    gap, messages = gap_and_warnings((BY_SAMPLE | OTHERS)[name], layout, sizes, seed)
    assert gap < 1e-7 or (len(messages) == 1 and "weight=" in messages[0])


@pytest.mark.slow
@settings(max_examples=250)
@given(
    name=st.sampled_from(list(BY_SAMPLE)), layout=st.sampled_from(["pair", "mapping"]), sizes=splits
)
def test_a_mean_over_samples_gets_no_warning(name, layout, sizes):
    assume(name != "sum times 1/size" or max(sizes) > 1)  # A sum times 1 cannot be told from a sum.
    gap, messages = gap_and_warnings(BY_SAMPLE[name], layout, sizes, seed=0)
    assert gap < 1e-7 and not messages


COUNTED = ["tokens", "smoothed", "class weights", "own mask", "selected"]


@pytest.mark.slow
@settings(max_examples=150)
@given(
    name=st.sampled_from(COUNTED),
    layout=st.sampled_from(["pair", "mapping"]),
    sizes=splits,
    seed=st.integers(0, 99),
)
def test_a_mean_whose_count_can_be_seen_is_right_with_no_warning(name, layout, sizes, seed):
    gap, messages = gap_and_warnings(OTHERS[name], layout, sizes, seed)
    assert gap < 1e-12 and not messages


@pytest.mark.parametrize("layout", ["time-major", "table first"])
def test_a_cross_entropy_is_counted_whatever_the_batchs_first_tensor_is(layout):
    gap, messages = gap_and_warnings(OTHERS["tokens"], layout, [2, 5, 1], seed=0)
    assert gap < 1e-12 and not messages


@pytest.mark.parametrize("sizes", [[1, 1], [5, 5]])
@pytest.mark.parametrize("name", ["python loop", "stacked"])
def test_an_average_of_each_samples_mean_is_not_weighed_by_tokens(name, sizes):
    gap, messages = gap_and_warnings(BY_SAMPLE[name], "pair", sizes, seed=1)
    assert gap < 1e-12 and not messages
    assert gap_and_warnings(BY_SAMPLE[name], "time-major", sizes, seed=1)[0] < 1e-12


def views(scores):
    return torch.cat([scores[:, 0], scores[:, 1]])


def balance(scores):
    chosen = F.one_hot(scores.argmax(-1), 3).double()
    return (chosen.mean((0, 1)) * scores.softmax(-1).mean((0, 1))).sum()


# Batches of one size have the same count of anything, so only the loss's form shows the fault.
ACROSS_SAMPLES = {
    "dice by class": lambda m, s, y: dice(s, y, (0, 1)).mean(),
    "root by column": lambda m, s, y: s.square().mean((0, 1)).sqrt().mean(),
    "hardest items": lambda m, s, y: tokens(s, y).flatten().topk(3).values.mean(),
    "mask by column": lambda m, s, y: (tokens(s, y).sum(0) / (1 + (y >= 0).sum(0))).mean(),
    "balanced experts": lambda m, s, y: focal(s, y) + balance(s),
    "two towers": lambda m, s, y: F.cross_entropy(s[:, 0] @ s[:, 1].T, torch.arange(len(y))),
    "two views": lambda m, s, y: (
        F.cosine_similarity(views(s)[:, None], views(s)[None], dim=-1).logsumexp(1).mean()
    ),
    "nearest other": lambda m, s, y: torch.cdist(s[:, 0], s[:, 1]).min(1).values.mean(),
    "ranking": lambda m, s, y: F.softplus(s[:, None, 0, 0] - s[None, :, 0, 0]).mean(),
}


@pytest.mark.parametrize("sizes", [[2, 2], [6, 6, 6], [4, 7]])
@pytest.mark.parametrize("name", ACROSS_SAMPLES)
def test_a_loss_that_mixes_the_samples_of_its_batch_gets_a_warning(name, sizes):
    gap, messages = gap_and_warnings(ACROSS_SAMPLES[name], "pair", sizes, seed=0)
    assert gap > 1e-7 and len(messages) == 1 and "weight=" in messages[0]


def test_a_small_factor_does_not_make_a_sum_a_mean():
    gap, messages = gap_and_warnings(OTHERS["a little of a sum"], "pair", [4, 4], seed=0)
    assert gap > 1e-7 and "is a sum" in messages[0]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc(reduction):
    def ctc(model, scores, y):
        lengths = torch.full((len(y),), 5), 1 + (y[:, 1] >= 0)
        chances = scores.log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(chances, y[:, :2].clamp(min=1), *lengths, reduction=reduction)

    gap, messages = gap_and_warnings(ctc, "pair", [2, 4], seed=0)
    assert (gap < 1e-7, len(messages)) == ((True, 0) if reduction == "mean" else (False, 1))


def test_a_compiled_loss_is_read_if_it_keeps_its_count():
    def ignoring(model, scores, y):
        return compiled(scores, y)

    def counting_all(model, scores, y):
        return compiled(scores, y.clamp(min=0))

    compiled = torch.compile(flat, backend="aot_eager", dynamic=True)
    gap, messages = gap_and_warnings(counting_all, "mapping", [2, 4], seed=0)
    assert gap < 1e-7 and not messages
    gap, messages = gap_and_warnings(ignoring, "mapping", [2, 4], seed=0)
    assert gap > 1e-7 and len(messages) == 1


def test_the_advice_works():
    options = {"weight": lambda batch: (batch[1] != -100).sum()}
    gap, messages = gap_and_warnings(OTHERS["custom function"], "time-major", [2, 5], 0, **options)
    assert gap < 1e-12 and not messages

    def summed(model, scores, y):
        return Output(scores.square().mean(-1).sum(), reduction="sum")

    model = make_model()
    fit(model, make_batches(2, 3), forward=lambda m, b: summed(m, m(b[0]), b[1]), accumulate=2)


def test_a_regulariser_in_a_summed_loss_would_count_once_for_each_batch():
    def forward(model, batch):
        return Output(model(batch[0]).square().sum() + decay(model), reduction="sum")

    with pytest.warns(HookfitWarning, match="not a sum over the batch"):
        fit(make_model(), make_batches(2, 2), forward=forward, accumulate=2, progress=False)


def test_a_short_batch_at_the_end_of_a_long_epoch_is_checked():
    data = [(x.T, y) for x, y in make_batches(*[4] * 41, 2)]
    with pytest.warns(HookfitWarning, match="Step 21 .* weighed as 6, 6, .* over 12, 6 items"):
        fit(make_model(), data, forward=lambda m, b: m(b[0].T).square().mean(), accumulate=2)


def test_targets_that_a_hook_masks_in_a_later_epoch():
    @hookimpl
    def transform_batch(state, batch):
        if state.epoch == 9 and state.accumulating:
            return batch[0], batch[1].masked_fill(torch.arange(4) > 0, -100)

    with pytest.warns(HookfitWarning, match="Step 27 "):
        fit(make_model(), make_batches(*[4] * 6), accumulate=2, epochs=9, plugins=[transform_batch])


def test_a_batch_that_is_none_is_left_out_of_its_window():
    first, second, third = make_batches(4, 2, 3)
    options = {"optimizer": sgd, "accumulate": 2, "progress": False}
    state = fit(make_model(), [first, None, second, third], **options)
    expected = fit(make_model(), [first], **options)
    expected = fit(expected.model, [second, third], **options | {"optimizer": expected.optimizers})
    torch.testing.assert_close(
        state.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    assert (state.step, state.samples) == (2, 9)


def test_a_loss_that_is_scaled_by_a_number_is_read_under_a_dispatch_mode():
    def loss(logits, y):
        return 0.5 * F.cross_entropy(logits, y, reduction="sum") + logits.square().mean()

    with FlopCounterMode(display=False), pytest.warns(HookfitWarning, match="sum"):
        fit(make_model(), make_batches(4, 2), loss=loss, accumulate=2)
