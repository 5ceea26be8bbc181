"""Users' text reaches a terminal only with its control characters as escapes."""

import logging
import sys
from pathlib import Path

import pytest

from hookfit import Output, fit, hookimpl
from hookfit.toolkit import printable, run_command
from reference import make_batches, make_model

TEXT, SHOWN = "a\x1b[2J\x07\x9b\u202eb", r"a\x1b[2J\x07\x9b\u202eb"


@hookimpl
def transform_record(record):
    return {**record, "sample": TEXT, f"val/{TEXT}": 0.5}


def train(*plugins, **options):
    plugins = [transform_record, *plugins]
    return fit(make_model(), make_batches(4), plugins=plugins, progress=False, **options)


def assert_escaped(text, times):
    assert text.replace("\n", "").isprintable() and text.count(SHOWN) == times


def test_only_control_characters_change():
    ordinary = "größe 猫\u3000👨\u200d🔧 1\xa0000 C:\\new"
    assert printable(ordinary) == ordinary
    assert printable("a\n\r\0\udc80", keep="\n") == "a\n" + r"\r\x00\udc80"


def test_the_table_stays_aligned(capsys):
    train("table")
    assert_escaped(out := capsys.readouterr().out, 2)
    assert len(set(map(len, out.splitlines()))) == 1


def test_a_line_that_goes_to_logging(caplog):
    with caplog.at_level(logging.INFO, "hookfit"):
        train("log")
    assert_escaped(caplog.records[0].getMessage(), 2)
    assert caplog.records[0].hookfit["sample"] == TEXT


def test_the_loss_summary(capsys):
    def forward(model, batch):
        loss = model(batch[0]).square().mean()
        return Output(loss, logs={TEXT: loss})

    train("loss-summary", forward=forward)
    assert_escaped(capsys.readouterr().out, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="A folder cannot have such a name.")
@pytest.mark.parametrize("options", [[], ["--csv"]])
def test_the_list_of_runs(options, capsys, monkeypatch):
    train("run-info", run_dir=Path("runs", TEXT))
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command(["runs", *options]) == 0
    out, err = capsys.readouterr()
    assert_escaped(out, 3)
    assert_escaped(err, 3)


def test_csv_in_a_pipe_keeps_the_text(capsys):
    train("run-info", run_dir="runs/a")
    run_command(["runs", "--csv"])
    assert f'"{TEXT}"' in capsys.readouterr().out
