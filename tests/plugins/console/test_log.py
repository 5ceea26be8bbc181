import logging
import re

import pytest

from hookfit import UsageError, World, evaluate, fit, hookimpl
from hookfit_console import Log
from reference import StopAt, make_batches, make_model

DATA = make_batches(4, 4)


@pytest.fixture(autouse=True)
def at_info(caplog):
    caplog.set_level(logging.INFO)


def train(*plugins, **options):
    return fit(make_model(), DATA, plugins=plugins, **{"epochs": 4, "val": DATA, **options})


def starts(caplog):
    return [message.split("  train/")[0] for message in caplog.messages]


def test_one_line_an_epoch(caplog):
    record = train("log").history[0]
    assert starts(caplog) == [f"epoch {n}/4 ({25 * n}%)" for n in (1, 2, 3, 4)]
    values = f"train/loss {record['train/loss']:.4f}  val/loss {record['val/loss']:.4f}"
    assert re.search(rf"{values}  lr 1.00e-03  elapsed [\dms.]+$", caplog.messages[0])
    first = caplog.records[0]
    assert (first.name, first.levelno) == ("hookfit", logging.INFO)
    assert first.hookfit.items() >= record.items()


def test_every_epochs_keeps_the_last(caplog):
    log = Log("mine", every_epochs=2, level=logging.WARNING)
    train(log, epochs=5)
    train(log, StopAt(7), epochs=5)
    assert [line.split()[1] for line in caplog.messages] == ["2/5", "4/5", "5/5", "2/5", "3/5"]
    assert {(each.name, each.levelname) for each in caplog.records} == {("mine", "WARNING")}


def test_progress_by_steps(caplog):
    options = {"steps": 4, "log_every_steps": 2}
    fit(make_model(), iter(DATA * 9), plugins=[Log(logging.getLogger("mine"))], **options)
    assert starts(caplog) == ["epoch 1  step 2/4 (50%)", "epoch 1  step 4/4 (100%)"]


def test_other_ranks_log_only_when_asked(caplog):
    @hookimpl
    def get_world():
        return World(rank=1)

    train("log", get_world)
    evaluate(make_model(), DATA, plugins=["log"])
    assert not caplog.messages
    train(Log(rank=True), get_world, epochs=1)
    assert starts(caplog) == ["[rank 1/1]  epoch 1/1 (100%)"]


def test_without_a_handler_the_line_is_printed(capsys):
    train(Log(logging.Logger("alone")), epochs=1)
    out, err = capsys.readouterr()
    assert out.startswith("epoch 1/1 (100%)  train/loss")
    assert err == ""


@pytest.mark.parametrize("name, value", [("logger", print), ("every_epochs", 0), ("level", "x")])
def test_bad_input(name, value):
    with pytest.raises(UsageError, match=f"{name}="):
        Log(**{name: value})


@pytest.mark.parametrize("rank", [None, "false", "true", 2])
def test_rank_is_a_flag(rank):
    with pytest.raises(UsageError, match=r"rank=.*Pass True"):
        Log(rank=rank)
