"""Validation and records leave no trace, on models that are not ordinary."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from hookfit import evaluate, fit, get_weights, hookimpl, set_weights, snapshot
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_model,
    make_tensors,
    sgd,
)

DATA, VAL = make_batches(4, 4, 4), [(9 * x, y) for x, y in make_batches(5, 3, seed=2)]


def train(model, data=DATA, **options):
    return fit(model, data, **{"optimizer": sgd, "epochs": 3, "progress": False, **options})


class Centring(nn.Module):
    """Updates a statistic in any mode, in one of the ways that modules do."""

    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.how == "in place":
            self.mean.lerp_(x.mean(0), 0.3)
        elif self.how == "through data":
            self.mean.data.add_(x.mean(0), alpha=0.1)
        else:
            self.calls += 1
            self.mean = self.mean + (x.mean(0) - self.mean) / self.calls
        return x - self.mean


class Sampling(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.noise = {"source": generator}

    def forward(self, x):
        source = self.noise["source"]
        is_torch = isinstance(source, torch.Generator)
        return x + (torch.rand((), generator=source) if is_torch else source.random())


class Merging(nn.Module):
    """An adapter that adds itself to another module's weight in eval mode."""

    def __init__(self, in_place=True):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.delta, self.merged, self.in_place = (
            nn.Parameter(torch.randn(6, 6) / 9),
            False,
            in_place,
        )

    def train(self, mode=True):
        if mode == self.merged:
            change = -self.delta.data if mode else self.delta.data
            if self.in_place:
                self.base.weight.data += change
            else:
                self.base.weight.data = self.base.weight.data + change
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + F.linear(x, self.delta)


FIRST_LAYERS = {
    "buffer written in place": lambda: Centring("in place"),
    "buffer written through .data": lambda: Centring("through data"),
    "buffer replaced, with a counter": lambda: Centring("replaced"),
    "observer": lambda: torch.ao.quantization.FakeQuantize(),
    "torch generator": lambda: Sampling(torch.Generator().manual_seed(0)),
    "Python generator": lambda: Sampling(random.Random(0)),
    "NumPy generator": lambda: Sampling(np.random.default_rng(0)),
    "adapter that merges in place": Merging,
    "adapter that merges by assignment": lambda: Merging(in_place=False),
}


def build(name):
    rest = make_model()
    return nn.Sequential(FIRST_LAYERS[name](), rest)


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_validation_leaves_the_hand_loops_weights(name):
    model = train(build(name), val=VAL, val_every_steps=2).model
    assert_same_weights(model, hand_loop(build(name), DATA, epochs=3))


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_such_models_resume_exactly(name):
    saved = snapshot(train(build(name), val=VAL, plugins=[StopAt(5)]))
    resumed = train(build(name), val=VAL, resume=saved).model
    assert_same_weights(resumed, hand_loop(build(name), DATA, epochs=3))


def test_a_generator_that_forward_closes_over():
    def run(**options):
        generator = torch.Generator().manual_seed(0)

        def forward(model, batch):
            return F.cross_entropy(model(batch[0] + torch.rand(6, generator=generator)), batch[1])

        return train(make_model(), forward=forward, **options)

    resumed = run(val=VAL, resume=snapshot(run(val=VAL, plugins=[StopAt(4)])))
    assert_same_weights(resumed.model, run().model)


class Jitter:
    def __init__(self):
        self.generator, self.for_pictures = random.Random(0), random.Random(1)
        self.pictures = []

    @hookimpl
    def transform_batch(self, batch):
        return batch[0] + self.generator.random(), batch[1]

    @hookimpl
    def on_record(self):
        self.pictures.append(self.for_pictures.random())


def test_a_plugins_generators():
    plain = train(make_model(), plugins=[Jitter()]).model
    saved = snapshot(train(make_model(), val=VAL, plugins=[Jitter(), StopAt(4)]))
    resumed = train(make_model(), val=VAL, plugins=[jitter := Jitter()], resume=saved)
    assert_same_weights(resumed.model, plain)
    assert len(set(jitter.pictures)) == 2  # The one that training never uses is not held still.


@pytest.mark.parametrize("hook", ["transform_record", "on_record"])
def test_a_record_hook_may_run_the_model_and_set_other_buffers(hook):
    @hookimpl(specname=hook)
    def probe(state):
        state.model[:2](VAL[0][0])
        state.model.temperature.fill_(state.step)

    model = make_model(norm=True)
    model.register_buffer("temperature", torch.tensor(0.0))
    train(model, plugins=[probe], log_every_steps=3)
    assert model.temperature == 9
    del model.temperature
    assert_same_weights(model, hand_loop(make_model(norm=True), DATA, epochs=3))


def test_evaluate_may_still_calibrate_observers():
    model = build("observer")
    evaluate(model, VAL, progress=False)
    assert model[0].scale != 1


class Rewinding:
    """A loader that is its own iterator."""

    def __init__(self):
        self.order, self.shuffler = list(range(3)), random.Random(0)

    def __iter__(self):
        self.shuffler.shuffle(self.order)
        self.index = 0
        return self

    def __next__(self):
        self.index += 1
        if self.index > len(self.order):
            raise StopIteration
        return DATA[self.order[self.index - 1]]


def with_persistent_workers():
    dataset = TensorDataset(*make_tensors(12))
    return DataLoader(dataset, 4, shuffle=True, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize("make", [Rewinding, with_persistent_workers])
def test_validating_on_the_training_loader_does_not_move_it(make):
    model, loader = make_model(), make()
    state = train(model, loader, val={"train": loader}, val_every_steps=2)
    assert state.step == 9
    assert_same_weights(model, hand_loop(make_model(), make(), epochs=3))


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("target_trains", [True, False])
def test_weights_mean_the_same_in_either_mode(in_place, target_trains):
    source, target = Merging(in_place).eval(), Merging(in_place).train(target_trains)
    merged = source.base.weight.clone()
    set_weights(target, get_weights(source))
    torch.testing.assert_close(target(DATA[0][0]), source(DATA[0][0]))
    assert torch.equal(source.base.weight, merged) and target.training == target_trains


@pytest.mark.parametrize("kind", ["SGDScheduleFree", "AdamWScheduleFree"])
@pytest.mark.parametrize("caller_switches", [False, True])
def test_schedule_free_optimizers(kind, caller_switches):
    schedulefree = pytest.importorskip("schedulefree")

    def optimizer(model, training=caller_switches):
        built = getattr(schedulefree, kind)(model.parameters(), lr=0.05)
        if training:
            built.train()
        return built

    by_hand = make_model()
    own = optimizer(by_hand, training=True)
    hand_loop(by_hand, DATA, lambda model: own, epochs=3)
    first = train(make_model(), optimizer=optimizer, val=VAL, plugins=[StopAt(4)])
    state = train(make_model(), optimizer=optimizer, val=VAL, resume=first)
    if caller_switches:  # The optimizer is handed back in the mode that it came in.
        assert_same_weights(state.model, by_hand)
        state.optimizers[0].eval()
    own.eval()
    assert_same_weights(state.model, by_hand)
    assert state.history[-1]["val/loss"] == evaluate(by_hand, VAL, progress=False)["loss"]


class Counting(nn.Module):
    """Counts the samples that it sees in one mode."""

    def __init__(self, training):
        super().__init__()
        self.counts_in = training
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.training == self.counts_in:
            self.seen += len(x)
        return x


def test_a_record_hook_may_read_and_clear_what_training_counts():
    seen = []

    @hookimpl
    def on_record(state):
        seen.append(int(state.model[0].seen))
        state.model[0].seen.zero_()

    train(nn.Sequential(Counting(training=True), make_model()), plugins=[on_record])
    assert seen == [12, 12, 12]


def test_a_record_hook_may_read_what_validation_counts():
    seen = []

    @hookimpl
    def on_record(state):
        seen.append(int(state.model[0].seen))
        state.model[0].latest = state.step

    model = nn.Sequential(Counting(training=False), make_model())
    train(model, val=VAL, plugins=[on_record])
    assert (seen, model[0].seen, model[0].latest) == ([8, 8, 8], 0, 9)


def test_a_record_hook_may_load_earlier_weights():
    def make():
        rest = make_model(norm=True)
        return nn.Sequential(Centring("in place"), rest)

    earlier = hand_loop(make(), DATA)

    @hookimpl
    def on_record(state):
        state.model.load_state_dict(earlier.state_dict())

    assert_same_weights(train(make(), val=VAL, plugins=[on_record]).model, earlier)


def test_a_record_hook_may_estimate_batch_norm_anew():
    @hookimpl
    def on_record(state):
        torch.optim.swa_utils.update_bn(VAL, state.model)

    by_hand = hand_loop(make_model(norm=True), DATA, epochs=3)
    torch.optim.swa_utils.update_bn(VAL, by_hand)
    assert_same_weights(train(make_model(norm=True), plugins=[on_record]).model, by_hand)


def test_a_table_whose_length_is_noted_by_the_parent():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.cache, self.length = make_model(), nn.Module(), 0
            self.cache.register_buffer("table", torch.zeros(0, 1), persistent=False)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.cache.table = len(x), torch.linspace(0, 1, len(x))[:, None]
            return self.net(x + self.cache.table[: len(x)])

    assert_same_weights(train(Positions(), val=VAL).model, hand_loop(Positions(), DATA, epochs=3))


def test_a_metric_inside_the_model():
    classification = pytest.importorskip("torchmetrics.classification")

    class Scored(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.area = make_model(), classification.BinaryAUROC(thresholds=5)

        def forward(self, x):  # The metric has a buffer, and a hash that follows its state.
            self.area.update(x[:, 0].sigmoid(), (x[:, 1] > 0).long())
            self.area.confmat = self.area.confmat.clone()
            return self.net(x)

    @hookimpl
    def on_record(state):
        state.model.area.reset()

    assert train(Scored(), val=VAL, plugins=[on_record]).step == 9


class Touchy:
    __slots__ = ()

    def refuse(self, *arguments):
        raise RuntimeError("This object must be left alone.")

    __getattr__ = __eq__ = __len__ = __iter__ = __bool__ = __repr__ = __format__ = refuse
    __class__ = __array_interface__ = property(refuse)
    __hash__ = object.__hash__


def test_objects_and_buffers_of_any_kind_are_left_alone():
    class LazyList(list):
        __len__ = __iter__ = Touchy.refuse

    def make():
        model = make_model()
        model.things = [Touchy(), {Touchy(): 1}, LazyList(), np.datetime64("2020"), np.array(1)]
        model.things.append(model.things)
        vars(model)["thing"] = Touchy()
        with torch.inference_mode():
            frozen = torch.tensor([torch.nan])
        buffers = [
            *(frozen, torch.tensor(torch.nan).expand(3), torch.eye(2).to_sparse()),
            *(torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2, dtype=torch.cfloat).conj()),
            *(torch.ones(2, device="meta"), torch.ones(0), None),
        ]
        for index, buffer in enumerate(buffers):
            model.register_buffer(f"odd{index}", buffer, persistent=False)
        return model

    class Plugin:
        def __init__(self):
            self.things = [Touchy()]

        @hookimpl
        def on_epoch_start(self):
            self.things = [Touchy()]

        @hookimpl
        def on_record(self):
            pass

    saved = snapshot(train(make(), val=VAL, plugins=[Plugin(), StopAt(2)]))
    resumed = train(make(), val=VAL, plugins=[Plugin()], resume=saved)
    assert_same_weights(resumed.model, hand_loop(make_model(), DATA, epochs=3))


def test_a_plugins_generator_that_only_validation_draws_from_moves_on():
    class Pictures:
        def __init__(self):
            self.generator, self.drawn = random.Random(0), []

        @hookimpl
        def on_batch_end(self, state):
            if not state.training:
                self.drawn.append(self.generator.random())

        @hookimpl
        def on_record(self):
            pass

    train(make_model(), val=VAL, plugins=[pictures := Pictures()])
    assert len(set(pictures.drawn)) == 6


def test_a_shared_dataset_keeps_what_it_has_cached():
    class Caching(TensorDataset):
        def __init__(self):
            super().__init__(*make_tensors(12))
            self.cache, self.reads = [None] * 12, []

        def __iter__(self):
            return map(self.__getitem__, range(12))

        def __getitem__(self, index):
            if self.cache[index] is None:
                self.cache[index] = super().__getitem__(index)
                self.reads.append(index)
            return self.cache[index]

    dataset = Caching()
    data, val = (DataLoader(Subset(dataset, each), 4) for each in (range(8), range(8, 12)))
    train(make_model(), data, val=val)
    assert dataset.reads == list(range(12))


def test_an_adapter_that_a_hook_has_merged_is_merged_after_a_resume():
    @hookimpl
    def on_step_end(state):
        if state.step == 2:
            state.model[0].eval()

    def run(*stops, resume=None):
        model = build("adapter that merges in place")
        return train(model, plugins=[on_step_end, *stops], resume=resume)

    stopped = []

    @hookimpl
    def on_save_point(state):
        stopped.append(snapshot(state))

    unbroken = run(on_save_point).model
    resumed = run(resume=stopped[4]).model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_on_record_does_not_see_what_transform_record_did_to_the_buffers():
    seen = []

    @hookimpl
    def transform_record(state):
        state.model(DATA[0][0])

    @hookimpl
    def on_record(state):
        seen.append(int(state.model[1].num_batches_tracked))
        state.model[0].weight.data.clamp_(-9, 9)

    state = fit(make_model(norm=True), DATA, epochs=2, plugins=[transform_record, on_record])
    assert seen == [len(DATA), 2 * len(DATA)] == [len(DATA), state.model[1].num_batches_tracked]
