"""Mistakes are named at the start, errors cost no finished step, and nothing piles up."""

import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

from hookfit import (
    Monitor,
    SkipStep,
    UsageError,
    accuracy,
    finish,
    fit,
    hookimpl,
    init,
    snapshot,
    train_epoch,
    train_step,
)
from reference import (
    Records,
    StopAt,
    assert_same_weights,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    sgd,
    timeless,
)

DATA = make_batches(4, 4, 4)


class Watching:
    def __init__(self, key):
        self.monitor = Monitor(key, "max")

    @hookimpl
    def on_fit_setup(self, state):
        self.monitor.check(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugins": [Watching("val/accuracy")]}, "Did you mean 'val/acc'"),
        ({"plugins": [Watching("train_loss")]}, "Did you mean 'train/loss'"),
        ({"plugins": [Watching("val/acc")], "val": {"a": DATA}}, "Did you mean 'val/a/acc'"),
        ({"val": {"a": DATA, "a/b": DATA}, "metrics": {"b/c": accuracy}}, "'val/a/b/c'"),
        ({"val": {"a": DATA, "b": make_loader(3, drop_last=True)}}, r"val\['b'\]= has no batches"),
        ({"run_dir": "s3://bucket/run"}, "is a URL"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(options, message):
    with pytest.raises(UsageError, match=message):
        init(make_model(), DATA, **{"val": DATA, "metrics": {"acc": accuracy}, **options})


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("val/kl", {"forward": print}),
        ("val/acc/0", {"metrics": {"acc": MulticlassAccuracy(3, average=None)}}),
        ("val/logged", {"plugins": [hookimpl(specname="on_batch_end")(lambda state: None)]}),
        ("anything", {"plugins": [hookimpl(specname="transform_record")(lambda record: None)]}),
    ],
)
def test_a_key_that_may_yet_appear_is_not_refused(key, options):
    options = {**options, "plugins": [*options.get("plugins", ()), Watching(key)]}
    assert init(make_model(), DATA, val=DATA, **options).stop_reason is None


def test_a_model_that_is_a_plugin_may_log_the_monitored_key():
    class Logging(torch.nn.Linear):
        @hookimpl
        def on_fit_start(self, state):
            self.log = state.log

        def forward(self, x):
            self.log("rows", len(x))
            return super().forward(x)

    model = Logging(6, 3)
    state = fit(model, DATA, val=DATA, plugins=[model, Watching("val/rows")], progress=False)
    assert state.history[-1]["val/rows"] == 4


def test_scheduled_validations_are_the_same_in_a_run_of_two_parts():
    def run(steps, resume=None):
        @hookimpl
        def on_record(state, record):
            if Monitor("val/loss").read_scheduled(state, record) is not None:
                seen.append(state.step)

        unsized = type("Stream", (), {"__iter__": lambda self: iter(DATA)})()
        options = {"val": DATA, "val_every_steps": 4, "plugins": [on_record], "progress": False}
        return fit(make_model(), unsized, steps=steps, resume=resume, **options)

    seen = []
    run(8, snapshot(run(5, snapshot(run(3)))))
    assert seen == [3, 4, 6, 8]


class Flaky(Dataset):
    """Augments from the global generator and its own, and can fail at one of its reads."""

    def __init__(self, fail_at=None):
        self.x, self.y = make_tensors(24)
        self.generator = torch.Generator().manual_seed(0)
        self.reads = iter(range(1, 1000))
        self.fail_at = fail_at

    def __len__(self):
        return 24

    def __getitem__(self, index):
        noise = torch.rand(6) + torch.rand(6, generator=self.generator)
        if next(self.reads) == self.fail_at:
            raise OSError("a bad file")
        return self.x[index] + noise, self.y[index]


class KeepsTheEnd:
    @hookimpl
    def on_fit_end(self, state):
        self.saved = snapshot(state)


def flaky_run(*plugins, train_fails=None, val_fails=None, **options):
    model = make_model(dropout=0.3, norm=True)
    data, val = DataLoader(Flaky(train_fails), 4, shuffle=True), DataLoader(Flaky(val_fails), 8)
    options |= {"val": val, "val_every_steps": 4, "plugins": plugins, "progress": False}
    return fit(model, data, optimizer=sgd, steps=14, **options)


@pytest.mark.parametrize(
    ("failure", "step"),
    [
        ({"val_fails": 10}, 4),
        ({"val_fails": 30}, 6),  # At the epoch's end.
        ({"val_fails": 100}, 14),  # On reaching steps=.
        ({"train_fails": 7}, 1),
        ({"train_fails": 42}, 10),
    ],
)
def test_an_error_in_validation_or_in_the_data_leaves_a_whole_snapshot(failure, step):
    with pytest.raises(OSError, match="a bad file"):
        flaky_run(end := KeepsTheEnd(), **failure)
    assert end.saved["progress"]["step"] == step
    resumed, unbroken = flaky_run(resume=end.saved), flaky_run()
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)


def test_a_step_that_is_tried_again_logs_once():
    @hookimpl
    def transform_batch(state, batch):
        state.log("rows", len(batch[0]))
        if len(batch[0]) > 4:
            raise torch.OutOfMemoryError

    records = Records()
    state = init(make_model(), log_every_steps=2, plugins=[transform_batch, records])
    state = train_step(state, *make_batches(2))
    with pytest.raises(torch.OutOfMemoryError):
        train_step(state, *make_batches(8))
    finish(train_step(state, *make_batches(4)))
    assert records[0]["train/rows"] == 3


class Growing:
    count = 1

    def set_epoch(self, epoch):
        self.count = 1 + 2 * epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(make_batches(*[4] * self.count))


def test_the_totals_follow_epochs_that_change_their_length():
    def run(*plugins, **options):
        options |= {"val": DATA, "val_every_steps": 3, "plugins": plugins, "progress": False}
        return fit(make_model(), Growing(), optimizer=sgd, epochs=3, **options)

    unbroken = run()
    assert (unbroken.step, unbroken.total_steps, unbroken.steps_per_epoch) == (9, 9, 5)
    stopped = run(StopAt(3))
    resumed = run(resume=snapshot(stopped))
    assert stopped.total_steps == 7 and resumed.total_steps == 9
    assert timeless(resumed.history) == timeless(unbroken.history)


class Holding:
    """Holds the model, as many plugins do, and skips a step through a wrapper."""

    def __init__(self, model):
        self.model = model

    @hookimpl(wrapper=True)
    def on_gradients(self, state):
        if state.step == 2:
            raise SkipStep
        return (yield)

    @hookimpl
    def on_epoch_start(self):
        pass


def test_a_dropped_fit_snapshot_or_resume_needs_no_collector():
    def run(**options):
        model = make_model()
        options |= {"loss": torch.nn.CrossEntropyLoss(torch.ones(3)), "plugins": [Holding(model)]}
        state = fit(model, make_loader(), val=DATA, metrics={"acc": accuracy}, **options)
        saved = snapshot(state)
        tensors = [model[0].weight, options["loss"].weight, saved["model"]["0.weight"]]
        alive.extend(map(weakref.ref, tensors))
        return saved

    alive = []
    fit(make_model(), DATA, progress=False)  # First imports leave cycles of their own.
    gc.disable()
    try:
        run(epochs=2, resume=run())
        assert [each() for each in alive] == [None] * 6
    finally:
        gc.enable()


def test_a_snapshot_without_copies_does_not_copy_the_history_either():
    state = train_epoch(init(make_model(), DATA, epochs=2, progress=False))
    first = snapshot(state, copy=False)["history"]
    second = snapshot(train_epoch(state), copy=False)["history"]
    assert len(first) == 1 and len(second) == 2 and first[0] is second[0]
