import re

import pytest

from hookfit import (
    HookfitWarning,
    UsageError,
    World,
    accuracy,
    evaluate,
    finish,
    fit,
    hookimpl,
    init,
    train_step,
)
from hookfit_console import Table
from reference import Records, StopAt, make_batches, make_model

DATA = make_batches(4, 4, 2)


def train(*plugins, **options):
    return fit(make_model(), DATA, plugins=plugins, **{"epochs": 3, "val": DATA, **options})


def tables(text):
    """Each table as a list of rows by title, read at the places that its rule shows."""
    found = []
    for block in text.strip("\n").split("\n\n"):
        header, rule, *lines = block.splitlines()
        spans = [slice(*each.span()) for each in re.finditer("-+", rule)]
        assert {len(line) for line in (header, *lines)} == {len(rule)}
        found.append([{header[s].strip(): line[s].strip() for s in spans} for line in lines])
    return found


def test_a_row_an_epoch_replaces_the_engines_line(capsys):
    state = train("table", metrics={"acc": accuracy})
    out, err = capsys.readouterr()
    (rows,) = tables(out)
    assert err == ""
    values = ["train/loss", "train/acc", "val/loss", "val/acc"]
    assert list(rows[0]) == ["epoch", *values, "lr", "samples/s", "time"]
    assert [row["epoch"] for row in rows] == ["1/3", "2/3", "3/3"]
    for row, record in zip(rows, state.history, strict=True):
        for key in (*values, "lr"):
            assert float(row[key]) == pytest.approx(record[key], abs=5e-5)


def test_time_is_a_rows_own_also_after_a_resume(capsys):
    @hookimpl
    def transform_record(record):
        return {**record, "elapsed_s": 50.0 * record["epoch"] ** 2}

    table = Table(["time", "elapsed_s"])
    stopped = train(table, transform_record, epochs=2)
    capsys.readouterr()
    train(table, transform_record, resume=stopped)
    assert tables(capsys.readouterr().out) == [
        [{"epoch": "3/3", "time": "4m10s", "elapsed": "7m30s"}]
    ]


@hookimpl
def transform_record(record):
    return {**record, "val/late": 1.5} if record["epoch"] == 2 else None


def test_a_late_column_gets_a_new_header_and_stays(capsys):
    train(Table(["val/*", "train/loss"]), transform_record)
    first, second = tables(capsys.readouterr().out)
    assert list(first[0]) == ["epoch", "val/loss", "train/loss"]
    assert list(second[0]) == ["epoch", "val/loss", "val/late", "train/loss"]
    assert [row["val/late"] for row in second] == ["1.5000", "-"]


def test_a_named_column_waits_for_its_value(capsys):
    train(Table("val/late"), transform_record)
    (rows,) = tables(capsys.readouterr().out)
    assert [row["val/late"] for row in rows] == ["-", "1.5000", "-"]


def test_any_value_stays_aligned(capsys):
    values = [0.5, -1234567.89, float("nan"), 3e-9, 1e30, "two\nlines", True, 0.0, 999.99999]

    @hookimpl
    def transform_record(record):
        return {**record, "x": values[record["epoch"] - 1]}

    train(Table("x"), transform_record, epochs=len(values))
    assert [row["x"] for rows in tables(capsys.readouterr().out) for row in rows] == [
        *("0.5000", "-1234567.9", "nan", "3.00e-09", "1.00e+30"),
        *("two lines", "True", "0.0000", "1000.0000"),
    ]


def test_a_validation_row_has_the_training_loss_since_the_row_before(capsys):
    records = Records()
    options = {"steps": 4, "val_every_steps": 2, "log_every_steps": 1, "val": DATA}
    fit(make_model(), make_batches(4, 1, 2, 6, 4), plugins=["table", records], **options)
    (rows,) = tables(capsys.readouterr().out)
    a, b, c, d = (each["train/loss"] for each in records if each["kind"] == "step")
    assert [row["step"] for row in rows] == ["2/4", "4/4"]
    shown = [float(row["train/loss"]) for row in rows]
    assert shown == pytest.approx([(4 * a + b) / 5, (2 * c + 6 * d) / 8], abs=5e-5)


def test_a_run_without_epochs_has_a_row_for_each_step_record(capsys):
    fit(make_model(), iter(DATA * 9), steps=6, log_every_steps=2, plugins=["table"])
    assert [row["step"] for row in tables(capsys.readouterr().out)[0]] == ["2/6", "4/6", "6/6"]
    state = init(make_model(), log_every_steps=1, plugins=["table"])
    finish(train_step(train_step(state, DATA[0]), DATA[1]))
    assert [row["step"] for row in tables(capsys.readouterr().out)[0]] == ["1", "2"]


def test_other_ranks_and_evaluate_print_nothing(capsys):
    @hookimpl
    def get_world():
        return World(rank=1)

    train("table", get_world)
    evaluate(make_model(), DATA, plugins=["table"], progress=False)
    assert capsys.readouterr().out == ""


def test_bad_columns():
    with pytest.warns(HookfitWarning, match="'val/los', which matched nothing.*val/loss"):
        train(Table(["val/los", "time"]))
    train(Table("val/loss"), StopAt(1))
    for columns in (3, [], [None]):
        with pytest.raises(UsageError, match="not a list of record keys"):
            Table(columns)
