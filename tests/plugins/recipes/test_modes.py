"""EMA and restore_best where the weights depend on train and eval mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import evaluate, fit, hookimpl, snapshot
from hookfit_recipes import EMA, EarlyStop
from reference import StopAt, assert_same_weights, make_batches, make_model, sgd, timeless

DATA, VAL = make_batches(4, 4, 4), make_batches(8, seed=2)


class LowRank(nn.Linear):
    """A frozen layer with an adapter. If it `merges`, eval() adds the adapter to the weight."""

    def __init__(self, merges):
        super().__init__(8, 3)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(3, 2) / 9)
        self.merges, self.merged = merges, False

    def train(self, mode=True):
        if self.merges and mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        weight = self.weight if self.merged else self.weight + self.up @ self.down
        return F.linear(x, weight, self.bias)


def adapted(merges=True):
    model = make_model()
    model[2] = LowRank(merges)
    return model


def train(model, *plugins, **options):
    options = {"optimizer": sgd, "val": VAL, "epochs": 3, "progress": False, **options}
    return fit(model, DATA, plugins=plugins, **options)


def score(model, *plugins):
    return evaluate(model, VAL, plugins=plugins, progress=False)["loss"]


def scores(state):
    return [record["val/loss"] for record in state.history]


def test_an_adapter_that_merges_is_averaged_like_one_that_does_not():
    plain = train(adapted(merges=False), expected := EMA(0.7))
    state = train(adapted(), ema := EMA(0.7))
    assert scores(state) == pytest.approx(scores(plain), rel=1e-5)
    assert_same_weights(state.model, train(adapted(), val=None).model)
    torch.testing.assert_close(ema.weights, expected.weights, rtol=0, atol=0)

    last = pytest.approx(scores(state)[-1], rel=1e-5)
    assert score(state.model) != last
    assert score(state.model, ema) == last
    assert score(state.model.eval(), ema) == last
    ema.copy_to(other := adapted().eval())
    assert score(other) == last
    state.model.load_state_dict(adapted().eval().state_dict())
    assert score(state.model, ema) == score(state.model)


def test_an_adapter_that_stays_merged_in_training_is_not_merged_twice():
    def frozen(merges):
        model = adapted(merges)
        model[2].requires_grad_(False).eval()
        return model

    expected = scores(train(frozen(False), EMA(0.7)))
    assert scores(train(frozen(True), EMA(0.7))) == pytest.approx(expected, rel=1e-5)


def schedule_free(model):
    return pytest.importorskip("schedulefree").SGDScheduleFree(model.parameters(), lr=0.5)


def test_with_a_schedule_free_optimizer_it_averages_the_hand_written_loops_weights():
    model, average = make_model(), None
    optimizer = schedule_free(model)
    optimizer.train()
    for x, y in DATA * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        now = model.state_dict()
        average = {name: (average or now)[name].lerp(now[name], 0.25) for name in now}
    optimizer.eval()

    state = train(make_model(), ema := EMA(0.75), optimizer=schedule_free)
    assert_same_weights(state.model, model)
    torch.testing.assert_close(ema.weights, average)
    assert score(state.model, ema) == scores(state)[-1] != score(state.model)

    saved = []

    @hookimpl
    def on_save_point(state):
        saved[:] = [snapshot(state)]

    train(make_model(), ema, StopAt(4), on_save_point, optimizer=schedule_free)
    resumed = train(make_model(), ema, optimizer=schedule_free, resume=saved[0])
    assert timeless(resumed.history) == timeless(state.history)


@pytest.mark.parametrize("more", [list, lambda: [EMA(0.5)]], ids=["alone", "with EMA"])
@pytest.mark.parametrize(
    ("make", "optimizer"),
    [(adapted, sgd), (lambda: adapted().eval(), sgd), (make_model, schedule_free)],
    ids=["adapter", "adapter in eval mode", "schedule-free"],
)
def test_restored_weights_score_as_they_did(make, optimizer, more):
    stop = EarlyStop(patience=2, restore_best=True)
    state = train(make(), stop, *more(), optimizer=optimizer, epochs=20)
    assert min(scores(state)) < scores(state)[-1] - 1e-3
    assert score(state.model) == pytest.approx(min(scores(state)), rel=1e-5)
