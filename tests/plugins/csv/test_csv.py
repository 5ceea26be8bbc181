import os
from pathlib import Path

import pandas as pd
import pytest

from hookfit import UsageError, fit, hookimpl, snapshot
from hookfit_csv import CSV
from reference import Records, StopAt, make_batches, make_model

PATH = Path("run/metrics.csv")
CLOCKED = ["elapsed_s", "samples_per_s"]


def train(*plugins, **options):
    options = {"epochs": 3, "log_every_steps": 1, "run_dir": "run", "progress": False, **options}
    data = make_batches(4, 4, 4)
    return fit(make_model(), data, val=data[:1], plugins=["csv", *plugins], **options)


def assert_holds(path, records):
    found, expected = pd.read_csv(path), pd.DataFrame(records)
    pd.testing.assert_frame_equal(found, expected, check_like=True, rtol=1e-12)


def assert_as_unbroken():
    unbroken = train(run_dir="unbroken").run_dir / "metrics.csv"
    found, expected = (pd.read_csv(path).drop(columns=CLOCKED) for path in (PATH, unbroken))
    pd.testing.assert_frame_equal(found, expected)


def saved_at(step, until):
    """The snapshot of `step`, from a run that went on logging."""
    saved = []

    @hookimpl
    def on_save_point(state):
        if state.step == step:
            saved.append(snapshot(state))

    train(on_save_point, StopAt(until))
    return saved[0]


def test_every_record_is_readable_as_soon_as_it_is_made():
    records = Records()

    @hookimpl(trylast=True)
    def on_record():
        assert_holds(PATH, records)

    train(records, on_record, val_every_steps=2)
    assert len(records) == 9 + 3 + 3


def test_a_late_key_becomes_a_column():
    @hookimpl
    def transform_record(record):
        return {**record, "late": 1.5} if record["epoch"] == 3 else None

    train(transform_record)
    frame = pd.read_csv(PATH)
    assert frame["late"].fillna(0).tolist() == [0] * 8 + [1.5] * 4


def test_an_ordinary_row_is_only_appended():
    files = []

    @hookimpl
    def on_epoch_end():
        files.append(PATH.open("rb"))  # Held open, so that its inode cannot be reused.

    train(on_epoch_end)
    assert len({os.fstat(file.fileno()).st_ino for file in files}) == 1
    for file in files:
        file.close()


def test_what_was_logged_survives_an_error():
    @hookimpl
    def on_gradients(state):
        return 1 / (5 - state.step)

    records = Records()
    with pytest.raises(ZeroDivisionError):
        train(records, on_gradients)
    assert_holds(PATH, records)


@pytest.mark.parametrize("step", [5, 6])  # Step 6 ends an epoch, whose record comes after the save.
def test_each_step_stands_once_after_a_resume(step, capsys):
    train(resume=saved_at(step, until=7))
    assert_as_unbroken()
    aside = pd.read_csv("run/metrics.1.csv")
    assert aside["step"].tolist() == [6, 6, 7][step - 5 :]
    assert "metrics.1.csv" in capsys.readouterr().err


def test_a_row_cut_short_by_a_crash_is_set_aside():
    saved = saved_at(5, until=5)
    PATH.write_bytes(PATH.read_bytes() + b"step,2,1")
    train(resume=saved)
    assert_as_unbroken()


def test_a_fresh_run_keeps_every_earlier_file(capsys):
    earlier = []
    for _ in range(2):
        train()
        earlier.append(PATH.read_bytes())
    train(epochs=1)
    assert [Path(f"run/metrics.{n}.csv").read_bytes() for n in (1, 2)] == earlier
    assert len(pd.read_csv(PATH)) == 4
    assert "is from an earlier run, and is kept as metrics.2.csv" in capsys.readouterr().err


@pytest.mark.parametrize("step", [2, 5])
def test_another_runs_file_is_not_continued(step):
    saved = snapshot(train(StopAt(step)))
    train()
    other = PATH.read_bytes()
    train(resume=saved)
    assert Path("run/metrics.2.csv").read_bytes() == other


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: (text + ",,,\n\n").encode(),
        lambda text: (text + "  \n").encode(),
        lambda text: text.replace("step,1,2,", "Step,1.0,2.0,").encode(),
        lambda text: text.replace(header := text.split()[0], header.upper()).encode(),
    ],
)
def test_a_resaved_file_is_continued(resave):
    saved = saved_at(5, until=5)
    PATH.write_bytes(resave(PATH.read_text()))
    train(resume=saved)
    assert_as_unbroken()


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: b"",
    ],
)
def test_a_file_that_is_not_understood_is_set_aside_whole(resave):
    saved = saved_at(5, until=5)
    PATH.write_bytes(resaved := resave(PATH.read_text()))
    train(resume=saved)
    assert Path("run/metrics.1.csv").read_bytes() == resaved
    assert pd.read_csv(PATH)["step"].tolist() == [3, 6, 6, 7, 8, 9, 9]


def test_a_title_and_notes_are_set_aside_and_the_rest_is_continued():
    saved = saved_at(5, until=5)
    PATH.write_text(f"My run\n{PATH.read_text()}mean,,,0.25\n")
    train(resume=saved)
    assert_as_unbroken()
    aside = pd.read_csv("run/metrics.1.csv")
    assert aside["kind"].tolist() == ["My run", "mean"] and aside["samples"][1] == 0.25


def test_a_file_resaved_during_the_run():
    @hookimpl
    def on_epoch_end(state):
        PATH.write_bytes(PATH.read_bytes().rstrip().replace(b"\n", b"\r\n"))

    train(on_epoch_end)
    assert_as_unbroken()


def test_text_stays_text():
    texts = ["=1+1", "+1", "-1", "@sum", 'a,"b"\nc\rd', "größe"]

    @hookimpl
    def transform_record(record):
        return {**record, "=key": -1.5, **{f"text{i}": text for i, text in enumerate(texts)}}

    train(transform_record, resume=train(transform_record, StopAt(2)))
    frame = pd.read_csv(PATH)
    assert frame["'=key"].tolist() == [-1.5] * 12
    for index, text in enumerate(texts):
        assert set(frame[f"text{index}"]) == {"'" * (index < 4) + text}


def test_the_default_folder_is_made_on_demand():
    plugin = CSV("log.csv")
    state = fit(make_model(), make_batches(4), plugins=[plugin], progress=False)
    assert plugin.path == state.run_dir.absolute() / "log.csv"
    assert_holds(plugin.path, state.history)


def test_bad_places_are_named():
    with pytest.raises(UsageError, match="run_dir"):
        CSV("logs/metrics.csv")
    PATH.mkdir(parents=True)
    with pytest.raises(UsageError, match="it is a folder"):
        train()


@pytest.mark.parametrize(
    ("resave", "cause"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace(",", ";").encode(), "separated by commas"),
        (
            lambda text: text.replace(",lr,", ",samples,").encode(),
            "two columns are named 'samples'",
        ),
        (lambda text: text.replace("step,1,2,", "step,1,2.5,").encode(), "without a record's kind"),
        (lambda text: text.replace("step,1,2,", "step,1,2,,").encode(), "line 3 has more cells"),
        (lambda text: text.replace("step,2,5,20,", "step,2,5,20,9").encode(), "another run"),
        (lambda text: text.replace("step,1,2,", "mine,1,2,").encode(), "without a record's kind"),
    ],
)
def test_the_line_about_what_is_set_aside_names_the_cause(resave, cause, capsys):
    saved = saved_at(5, until=5)
    PATH.write_bytes(resave(PATH.read_text()))
    train(resume=saved)
    assert cause in capsys.readouterr().err
