"""`LazyLogits` in whole runs, against hand-written loops."""

import copy
import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from devices.steps import STEPS, assert_waits_a_step
from plugins.speed.lazy_logits.parts import (
    LENGTH,
    ROWS,
    WIDTH,
    WORDS,
    MostRows,
    Words,
    by_hand,
    forward,
    lazy,
    make_text,
    token_loss,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations

from hookfit import Output, UsageError, accuracy, evaluate, hookimpl, predict, snapshot
from hookfit_distill import Distill
from hookfit_speed import AMP, Compile, MicroBatch, Recompute
from hookfit_speed.lazy_logits import LazyHeads, LazyLogits
from reference import StopAt, assert_same_weights, joined, make_model, sgd, timeless

assert_close_weights = functools.partial(assert_same_weights, atol=1e-6)
PRODUCT = WORDS * WIDTH  # The multiply-adds of one row.


def count_scored(data):
    return sum(int((labels != -100).sum()) for _, labels in data)


@pytest.mark.parametrize("options", [{"forward": forward}, {"loss": token_loss}])
def test_only_scored_rows_are_computed_and_only_once(options):
    plugin, data = lazy(), make_text()
    model = train(Words(tied=True), data, plugin, **options).model
    assert_close_weights(model, by_hand(Words(tied=True), data))
    assert plugin.work.plain == 3 * len(data) * ROWS * LENGTH * PRODUCT
    assert plugin.work.done == 3 * count_scored(data) * PRODUCT
    assert not model.head._forward_hooks and not model.head._forward_pre_hooks


class Functional(Words):
    def __init__(self, product):
        super().__init__()
        self.head, self.product = None, product

    def forward(self, ids):
        return self.product(self.hidden(ids), self.embedding.weight)


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WORDS)
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, WORDS)

    def forward(self, hidden):
        return super().forward(hidden) + self.up(self.down(hidden))


class Tempered(Words):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, ids):
        return super().forward(ids) / self.temperature


class Noisy(Words):
    """Its head has other weights during the forward pass than during the backward pass."""

    def forward(self, ids):
        self.head.weight.data.mul_(2)
        logits = super().forward(ids)
        self.head.weight.data.div_(2)
        return logits


def changed(change):
    def make():
        model = Words()
        change(model)
        return model

    return make


def quantize(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model.head.requires_grad_(False), quantization.Int8WeightOnlyConfig())


def four_bits(model):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(WIDTH, WORDS, bias=False)
    model.head = layer.to("cpu")


SAVES_WORK = {
    "F.linear": lambda: Functional(F.linear),
    "matmul": lambda: Functional(lambda hidden, weight: hidden @ weight.T),
    "tied to a slice": lambda: Functional(lambda hidden, weight: F.linear(hidden, weight[:])),
    "frozen": changed(lambda m: m.head.requires_grad_(False)),
    "only the head": changed(lambda m: m.requires_grad_(False).head.requires_grad_()),
    "hook": changed(lambda m: m.head.register_forward_hook(lambda _, __, out: out * 2)),
    "pre-hook": changed(lambda m: m.head.register_forward_pre_hook(lambda _, x: x[0] * 2)),
    "hook on the weight": changed(lambda m: m.head.weight.register_hook(torch.sign)),
    "weight norm": changed(lambda m: parametrizations.weight_norm(m.head)),
}
OTHERS = {
    "adapter": changed(lambda m: setattr(m, "head", Adapted())),
    "learned temperature": Tempered,
    "changed for the call": Noisy,
    "detached tie": lambda: Functional(lambda hidden, weight: hidden @ weight.T.detach()),
    "backward hook": changed(
        lambda m: m.head.register_full_backward_pre_hook(lambda _, g: (g[0].clamp(min=0),))
    ),
    "hook that writes": changed(lambda m: m.head.register_forward_hook(lambda _, __, z: z.relu_())),
    "int8": changed(quantize),
    "4 bits": changed(four_bits),
}


@pytest.mark.parametrize("name", SAVES_WORK | OTHERS)
def test_kinds_of_head(name):
    make, plugin, data = (SAVES_WORK | OTHERS)[name], lazy(), make_text()
    model, expected = train(make(), data, plugin, loss=token_loss).model, by_hand(make(), data)
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (model, expected)]
    torch.testing.assert_close(*trained, rtol=0, atol=1e-6)
    assert name in OTHERS or plugin.work.done < 0.7 * plugin.work.plain


@pytest.mark.parametrize("plugins", [[], [AMP("bf16")]], ids=["float32", "bf16"])
def test_accuracy_takes_no_further_product(plugins):
    def own_forward(model, batch):
        logits = model(batch[0])
        return Output(token_loss(logits.float(), batch[1]), logits, batch[1], class_dim=-1)

    def run(*plugins):
        data = [(ids, Words()(ids).argmax(-1).where(ids > 20, 0)) for ids, _ in make_text()]
        options = {"val": data, "metrics": {"acc": accuracy}, "forward": own_forward}
        return train(Words(), data, *plugins, **options).history[-1]

    found, expected = run(plugin := lazy(), *plugins), run(*plugins)
    for key in ("train/acc", "val/acc"):
        assert 0 < found[key] == pytest.approx(expected[key], abs=0.02 * len(plugins))
    assert plugin.work.done == plugin.work.plain


def test_accuracy_asks_only_for_scored_rows():
    plugin, data = lazy(), make_text()
    train(Words(), data, plugin, metrics={"acc": accuracy})
    assert plugin.work.done == 3 * count_scored(data) * PRODUCT


def test_a_kept_loss_holds_neither_a_copy_of_the_weight_nor_the_hidden_states():
    def count_large_tensors():
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
        shapes = (WORDS, WIDTH), (ROWS * LENGTH, WIDTH)
        return len({tensor.data_ptr() for tensor in tensors if tensor.shape in shapes})

    def own_forward(model, batch):
        losses.append(token_loss(model(batch[0]), batch[1]))
        return losses[-1]

    losses, model = [], Words()
    train(model, make_text(), lazy(), forward=own_forward)
    before = count_large_tensors()
    train(model, make_text(), lazy(), forward=own_forward)
    assert count_large_tensors() == before


def test_a_head_as_wide_as_a_hidden_layer_is_found():
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8), nn.Linear(8, 32))
    assert LazyHeads(model).modules == [model[2]]


def test_a_classifier_has_no_head_and_small_logits_are_left_alone():
    assert not LazyHeads(make_model())
    model = Words()
    assert LazyHeads(model).modules == [model.head]
    model = train(model, make_text(), plugin := LazyLogits()).model
    assert_same_weights(model, by_hand(Words(), make_text()))
    assert plugin.work.plain == 0


@pytest.mark.parametrize("option", [{"min_size": -1}, {"chunk_rows": 0}, {"may_wait": "no"}])
def test_bad_options(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        LazyLogits(**option)


class Keeping(Words):
    def __init__(self):
        super().__init__()
        self.kept, self.last = [], torch.zeros(ROWS, LENGTH, WORDS)

    def forward(self, ids):
        logits = super().forward(ids)
        self.kept.append(logits.detach()[:, 1:])
        mixed, self.last = logits + 0.1 * self.last.detach().mean((0, 1)), logits
        return mixed


def fused_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, fused=True)  # It counts no edits.


@pytest.mark.parametrize("options", [{"forward": forward}, {"loss": token_loss}])
def test_kept_logits_are_those_of_their_own_step(options):
    model = train(Keeping(), make_text(), lazy(), optimizer=fused_sgd, **options).model
    expected = by_hand(Keeping(), make_text(), optimizer=fused_sgd)
    assert {type(logits) for logits in model.kept} == {torch.Tensor}
    torch.testing.assert_close(model.kept, expected.kept)
    assert_close_weights(model, expected)


def test_logits_that_are_read_just_after_the_update():
    class TwoHeads(Words):
        def __init__(self):
            super().__init__()
            self.unscored = nn.Linear(WIDTH, WORDS)

        def forward(self, ids):
            self.both = self.head(self.hidden(ids)), self.unscored(self.hidden(ids))
            return self.both[0]

    def read(*plugins):
        found = []

        @hookimpl(wrapper=True)
        def run_optimizer(state):
            yield
            state.model.unscored.weight.data.mul_(2)
            found.extend(logits.exp().detach() for logits in state.model.both)

        train(TwoHeads(), make_text(), *plugins, run_optimizer, loss=token_loss)
        return found

    torch.testing.assert_close(read(lazy()), read())


def test_a_weight_that_is_put_back_after_the_loss():
    def own_forward(model, batch):
        model.head.weight.data.mul_(2)
        loss = token_loss(model(batch[0]), batch[1])
        model.head.weight.data.div_(2)
        return loss

    model = train(Words(), make_text(), lazy(), forward=own_forward).model
    assert_close_weights(model, by_hand(Words(), make_text(), own_forward))


def test_a_forward_that_swaps_the_weights_for_one_call():
    def own_forward(model, batch):
        before = model.head.weight.data.clone()
        model.head.weight.data.mul_(0.5)
        with torch.no_grad():
            teacher = model(batch[0])
        model.head.weight.data.copy_(before)
        logits = model(batch[0])
        return token_loss(logits, batch[1]) + F.mse_loss(logits, teacher)

    model = train(Words(), make_text(), lazy(), forward=own_forward).model
    assert_close_weights(model, by_hand(Words(), make_text(), own_forward))


@pytest.mark.parametrize("make", [Words, Keeping])
def test_a_resume_is_exact(make):
    def run(*plugins, **options):
        data = make_text(4)
        options |= {"val": data[:1], "epochs": 2, "metrics": {"acc": accuracy}}
        return train(make(), data, lazy(), *plugins, **options)

    whole, resumed = run(), run(resume=snapshot(run(StopAt(3))))
    assert_same_weights(resumed.model, whole.model)
    assert timeless(resumed.history) == timeless(whole.history)


def test_accumulation_is_the_joined_step():
    plugin, data = lazy(), make_text(2)
    model = train(Words(), data, plugin, accumulate=2).model
    assert_close_weights(model, by_hand(Words(), [joined(data)]))
    assert plugin.work.done == 3 * count_scored(data) * PRODUCT


@pytest.mark.parametrize(
    ("make", "other", "saves_work"),
    [
        (Words, lambda: MicroBatch(2), True),
        (Words, lambda: Recompute("body"), True),
        (Words, lambda: Recompute("head"), False),
        (Words, lambda: Compile(backend="aot_eager"), True),
        (Words, lambda: Compile(backend="aot_eager", fullgraph=True), False),
        (SAVES_WORK["matmul"], lambda: MicroBatch(2), True),
        (SAVES_WORK["matmul"], lambda: Recompute("body"), True),
        (SAVES_WORK["matmul"], lambda: Compile(backend="aot_eager", fullgraph=True), False),
    ],
)
def test_with_other_plugins(make, other, saves_work):
    torch.compiler.reset()
    model = train(make(), make_text(), plugin := lazy(), other(), loss=token_loss).model
    assert_close_weights(model, by_hand(make(), make_text()))
    assert (plugin.work.done < 0.7 * plugin.work.plain) == saves_work


def capped_loss(logits, labels):
    is_tensor = torch.is_tensor(logits) and isinstance(logits, torch.Tensor)
    return token_loss(logits.tanh() if is_tensor else logits, labels)


class OwnLoss(Words):
    def forward(self, ids, labels):
        return capped_loss(super().forward(ids), labels)


@pytest.mark.parametrize("where", ["loss", "inside the loss", "model"])
def test_compiled_code_that_reads_the_logits(where):
    torch.compiler.reset()
    compiled = torch.compile(capped_loss, backend="aot_eager", fullgraph=where == "loss")
    plugin, data = lazy(), make_text()
    if where == "model":
        options = {"forward": lambda model, batch: model(*batch), "val": data}
        model = train(OwnLoss(), data, plugin, Compile(backend="aot_eager"), **options).model
    else:
        loss = compiled if where == "loss" else lambda z, y: compiled(z, y)
        model = train(Words(), data, plugin, loss=loss).model
    assert_close_weights(model, by_hand(OwnLoss(), data, lambda model, batch: model(*batch)))
    assert bool(plugin.work.plain) == (where != "loss")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    def run(*plugins):
        amp = AMP("fp16", init_scale=1024) if precision == "fp16" else AMP("bf16")
        return train(Words(tied=True), make_text(), *plugins, amp, val=make_text(1))

    found, expected = run(plugin := lazy()), run()
    assert_same_weights(found.model, expected.model, atol=2e-3)
    assert found.history[-1]["val/loss"] == pytest.approx(expected.history[-1]["val/loss"], 1e-3)
    assert plugin.work.done < 0.8 * plugin.work.plain


def test_evaluate():
    def largest(logits, _):
        return logits.max()

    options = {"forward": forward, "progress": False}
    for metrics in ({}, {"acc": accuracy}, {"largest": largest}):
        expected = evaluate(Words(), make_text(), metrics=metrics, **options)
        with MostRows() as most:
            found = evaluate(Words(), make_text(), metrics=metrics, plugins=[lazy()], **options)
        assert found == pytest.approx(expected)
        assert "largest" in metrics or most.rows <= WIDTH


@pytest.mark.parametrize(
    ("read", "rows"),
    [(None, 0), (lambda z: z.argmax(-1), LENGTH), (lambda z: z[:, -1], 1), (lambda z: z, LENGTH)],
    ids=["all", "classes", "last", "same"],
)
def test_predict(read, rows):
    plugin, data = lazy(), make_text()
    own = read and (lambda model, batch: {"answer": read(model(batch[0]))})
    found = predict(Words(), data, forward=own, plugins=[plugin], progress=False)
    torch.testing.assert_close(found, predict(Words(), data, forward=own, progress=False))
    assert type(found["answer"] if read else found) is torch.Tensor
    assert plugin.work.done == len(data) * ROWS * rows * PRODUCT


@pytest.mark.parametrize("divergence", ["kl", "jsd", "mse"])
def test_distill_keeps_the_gain(divergence):
    def run(*plugins):
        distill = Distill(Words(seed=1), divergence=divergence)
        return train(Words(), data, distill, *plugins).model

    data = make_text(scored=0.3)
    with MostRows() as most:
        model = run(plugin := lazy())
    assert_close_weights(model, run())
    # Three products for each of the two losses, and two for the teacher, which runs `forward`.
    assert most.rows <= WIDTH and plugin.work.done == 8 * count_scored(data) * PRODUCT


def test_a_reference_model_is_lazy_too():
    reference = Words(seed=1).requires_grad_(False)

    def own_forward(model, batch):
        own, other = (
            token_loss(m(batch[0]), batch[1], reduction="none") for m in (model, reference)
        )
        chosen, rejected = (other - own).view(ROWS, -1).sum(1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    with MostRows() as most:
        model = train(Words(), make_text(), lazy(), forward=own_forward).model
    assert_close_weights(model, by_hand(Words(), make_text(), own_forward))
    assert most.rows <= WIDTH


def test_a_failed_run_computes_no_logits():
    def loss(logits, labels):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        train(Words(), make_text(), plugin := lazy(), loss=loss)
    assert plugin.work.plain and not plugin.work.done


def test_an_error_in_the_head_leaves_no_mode_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Words()
    model.head.forward = interrupt
    with pytest.raises(KeyboardInterrupt), LazyHeads(model).lazy():
        model(make_text()[0][0])
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_adds_no_wait(device, reduction, accumulate):
    def own_forward(model, batch):
        logits = model(batch[0])[:, 1:].tanh()
        loss = token_loss(logits, batch[1][:, 1:], reduction=reduction)
        loss = loss.sum() / (batch[1][:, 1:] != -100).sum() if loss.ndim else loss
        return Output(loss, logits, batch[1][:, 1:], class_dim=-1)

    model, data, plugin = Words(), make_text(STEPS * accumulate), lazy()
    expected = train(copy.deepcopy(model), data, forward=own_forward, accumulate=accumulate).model
    options = {"forward": own_forward, "accumulate": accumulate, "metrics": {"acc": accuracy}}
    options |= {"optimizer": sgd, "check_finite": False}
    assert_waits_a_step(0, model, data, plugins=[plugin], device=device, **options)
    assert_same_weights(model.cpu(), expected, atol=1e-5)
    assert plugin.work.plain


def test_with_may_wait_a_device_leaves_rows_out_too(device):
    data, plugin = make_text(STEPS), lazy(may_wait=True)
    options = {"forward": forward, "check_finite": False, "device": device}
    assert_waits_a_step(1, Words(), data, plugins=[plugin], **options)
    assert plugin.work.done == 3 * count_scored(data) * PRODUCT
