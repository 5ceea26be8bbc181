import pytest

from hookfit import Monitor, UsageError, fit, hookimpl, init
from reference import make_batches, make_model


def readings(monitor, data, **options):
    steps = []

    @hookimpl
    def on_record(state, record):
        if (value := monitor.read(state, record)) is not None:
            assert value == record[monitor.key]
            steps.append(record["step"])

    options = {"val": make_batches(4), "val_every_steps": 1, "log_every_steps": 1, **options}
    fit(make_model(), data, plugins=[on_record], progress=False, **options)
    return steps


def test_each_step_is_read_once():
    assert readings(Monitor("val/loss"), iter(make_batches(4, 4))) == [1, 2]
    assert readings(Monitor("train/loss"), make_batches(4, 4), epochs=2) == [2, 4]


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="mode='max' if higher"):
        Monitor("val/acc")
    with pytest.raises(UsageError, match=r"Did you mean 'val/loss'\? They have: epoch, step"):
        readings(Monitor("val_loss"), make_batches(4, 4))
    with pytest.raises(UsageError, match="needs validation data"):
        Monitor("val/loss").check(init(make_model()))


def test_what_counts_as_better():
    low, high = Monitor("val/loss"), Monitor("val/acc", "max")
    assert low.improves(1, None) and low.improves(1, 2) and high.improves(2, 1)
    assert not (low.improves(1, 1) or high.improves(1, 2) or high.improves(2, 1, min_delta=1))
    assert not (low.improves(float("nan"), None) or high.improves(float("inf"), 1))
