"""A log that another program, such as a spreadsheet on Windows, holds open."""

import os
from pathlib import Path

import pandas as pd
import pytest

from hookfit import UsageError, fit, hookimpl, snapshot
from hookfit_csv import table
from open_elsewhere import Holder
from reference import Records, StopAt, make_batches, make_model

PATH, PENDING = Path("run/metrics.csv"), Path("run/metrics.pending.csv")
DATA = make_batches(4, 4, 4)


def train(*plugins, **options):
    options = {"epochs": 3, "log_every_steps": 1, "run_dir": "run", "progress": False, **options}
    plugins = ["csv", transform_record, *plugins]
    return fit(make_model(), DATA, val=DATA[:1], val_every_steps=2, plugins=plugins, **options)


@hookimpl
def transform_record(record):
    """Adds a column in each epoch, so that the file must be replaced and not only appended to."""
    return {**record, f"in epoch {record['epoch']}": 0.5}


def assert_hold(records, *paths):
    found = pd.concat([pd.read_csv(path) for path in paths], ignore_index=True)
    expected = pd.DataFrame(records)
    pd.testing.assert_frame_equal(found, expected, check_like=True, check_dtype=False, rtol=1e-12)


@pytest.mark.parametrize("allows", ["", "r", "rw"])
@pytest.mark.parametrize("epochs", [[1], [2], [1, 2]])
def test_rows_are_written_once_the_file_is_free(allows, epochs, capsys):
    records = Records()
    with Holder("metrics.csv", allows=allows, epochs=epochs) as holder:
        train(holder, records)
    assert holder.refusals
    assert_hold(records, PATH)
    assert os.listdir("run") == ["metrics.csv"]
    assert capsys.readouterr().err.count("metrics.pending.csv") == 1


def test_every_row_is_on_disk_meanwhile_and_a_resume_joins_them(capsys):
    records = Records()

    @hookimpl
    def on_save_point():
        assert_hold(records, *sorted(Path("run").glob("*.csv")))

    with Holder("metrics.csv", epochs=[2, 3]) as holder:
        stopped = train(holder, records, on_save_point, StopAt(7))
    assert "The rows it lacks are in metrics.pending.csv" in capsys.readouterr().err
    train(records, resume=stopped)
    assert_hold(records, PATH)
    assert os.listdir("run") == ["metrics.csv"]


def test_the_file_of_an_earlier_run_is_set_aside_once_it_is_free():
    train(epochs=1)
    earlier, records = PATH.read_bytes(), Records()
    with Holder("metrics.csv", epochs=[1]) as holder:
        holder.is_holding = True
        train(holder, records)
    assert_hold(records, PATH)
    assert Path("run/metrics.1.csv").read_bytes() == earlier
    assert len(os.listdir("run")) == 2


def test_a_fresh_run_keeps_the_pending_rows_of_an_earlier_one():
    with Holder("metrics.csv", epochs=[3]) as holder:
        train(holder)
    earlier, records = PENDING.read_bytes(), Records()
    train(records)
    assert_hold(records, PATH)
    assert Path("run/metrics.pending.1.csv").read_bytes() == earlier
    assert not PENDING.exists()


@pytest.mark.parametrize("first_held", [[], [2, 3]])
def test_a_resume_from_an_earlier_step_while_the_file_is_held(first_held):
    saved, first, second = [], Records(), Records()

    @hookimpl
    def on_save_point(state):
        saved.append((state.step, snapshot(state), len(first)))

    with Holder("metrics.csv", epochs=first_held) as holder:
        train(holder, first, on_save_point)
    resume, count = next(each[1:] for each in saved if each[0] == 5)
    with Holder("metrics.csv", epochs=[2]) as holder:
        holder.is_holding = True
        train(holder, second, resume=resume)
    assert_hold([*first[:count], *second], PATH)
    (aside,) = set(Path("run").iterdir()) - {PATH}
    assert pd.read_csv(aside)["step"].tolist() == [each["step"] for each in first[count:]]


@pytest.mark.parametrize("epochs", [[2], [2, 3]])
def test_the_pending_file_is_opened_too(epochs):
    records = Records()
    with Holder("metrics.csv", "metrics.pending.csv", epochs=epochs) as holder:
        train(holder, records)
    assert_hold(records, PATH, *Path("run").glob("metrics.1.csv"))


@pytest.mark.parametrize("allows", ["r", "rw"])
def test_a_held_file_is_not_read_again_for_each_record(allows, monkeypatch):
    reads, read = [], table.read
    monkeypatch.setattr(table, "read", lambda path: reads.append(path.name) or read(path))
    with Holder("metrics.csv", allows=allows, epochs=range(1, 9)) as holder:
        train(holder, epochs=8)
    assert reads.count("metrics.csv") == 1


def test_a_folder_that_takes_no_file_is_named_before_the_first_step():
    with Holder("*metrics*", new_too=True), pytest.raises(UsageError, match="cannot write"):
        train()
