import csv
import io
import math
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

from hookfit import UsageError, fit, hookimpl
from hookfit.toolkit import find_folders, read_records
from reference import ROOT, Records, make_batches, make_model

RELEASED = ROOT / "tests/stored/0.1.0/metrics.csv"


def read(content, **options):
    Path("log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(Path("log.csv"), **options)


def test_records_come_back_as_they_were_made():
    texts = ["007", "NA", "1e3", "true", "=1+1", " 猫,\n"]
    others = {"-odd": math.inf, "flag": False}

    @hookimpl
    def transform_record(record):
        return {**record, **others, **{f"text {n}": each for n, each in enumerate(texts)}}

    data, records = make_batches(4, 4, 4), Records()
    options = {"epochs": 2, "val_every_steps": 2, "log_every_steps": 1, "progress": False}
    plugins = ["csv", transform_record, records]
    state = fit(make_model(), data, val=data, plugins=plugins, **options)
    assert read_records(state.run_dir / "metrics.csv") == records


def with_semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def frame(text):
    """All numbers are floats, as epochs and steps are once their column has a blank cell."""
    cells = pd.read_csv(io.StringIO(text), dtype=str)
    return cells.astype(dict.fromkeys(cells.columns.drop("kind"), float))


def quoted(text):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows(csv.reader(text.splitlines()))
    return file.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", ").replace("\n", ",,\n\n"),
        lambda text: f"My run,,\n\n{text}Looks good,,\n",
        lambda text: "\n".join([text.split()[0], *sorted(text.split()[1:])]),
        lambda text: text + "epoch,3,12,48,0.2",  # A crash cut the last row short.
        lambda text: text.replace(header := text.split()[0], header.upper()),
        lambda text: text.replace(header := text.split()[0], header.title()),
        lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
        lambda text: frame(text).to_csv(),
        lambda text: frame(frame(text).to_csv()).to_csv(),
        lambda text: frame(text).to_csv(index=False),
        lambda text: frame(text + ",,,\n").to_csv(sep=";", decimal=",", na_rep="n/a"),
        lambda text: frame(text).to_csv(na_rep="#N/A"),
        with_semicolons,
        quoted,
    ],
)
def test_a_file_that_was_saved_again_gives_the_same(save):
    assert read(save(RELEASED.read_text())) == read_records(RELEASED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no line names the columns"),
        ("kind,epoch,step\n".encode("utf-16"), "not UTF-8"),
        ("kind,epoch,step,lr,lr\n", "two columns are named 'lr'"),
        ('kind,epoch,step\nepoch,1,"1,000"\n', "line 2 .*'1,000'"),
        ("kind,epoch,step\nepoch,1,1,5\n", "line 2 has more cells"),
        ("kind,epoch,step,val/acc\nepoch,1,1,0.5\nepoch,2,2,#REF!\n", "line 3 has '#REF!'"),
        ("kind;epoch;step\nepoch;1;1.000\n", "line 2 .*'1.000'"),
        ("kind,epoch,step\nepoch,1.5,1\n", "line 2 .*'1.5'"),
        ("kind,epoch,step,a,b\nval,1,1,2,\nval,1,2,,2,\n", "line 3 has more cells"),
        ("kind;epoch;step;lr;samples\nepoch;1;1;0,5;1.000\n", "line 2 has '1.000'"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(UsageError, match=f"log.csv.*{message}"):
        read(content)


def test_older_step_records_can_be_left_out():
    text = "kind,epoch,step,a,b\nstep,1,1,1,\nstep,1,2,2,7\nval,1,2,,\nstep,1,3,3,\nstep,1,4,4,\n"
    kept = [(record["kind"], record["step"]) for record in read(text, all_steps=False)]
    assert kept == [("step", 2), ("val", 2), ("step", 4)]


def test_a_missing_number_is_an_empty_cell_and_text_stays_text():
    text = "kind,epoch,step,a,val/b,note,ok\nstep,1,1,7,n/a,x,TRUE\nstep,1,2,N/A,n/a,n/a,n/a\n"
    expected = [
        {"kind": "step", "epoch": 1, "step": 1, "a": 7, "note": "x", "ok": True},
        {"kind": "step", "epoch": 1, "step": 2, "note": "n/a"},
    ]
    assert read(text) == read(text, all_steps=False) == expected


def test_a_key_keeps_its_own_capitals():
    assert list(read("Kind,Epoch,Step,val/mAP\nval,1,1,2\n")[0])[-1] == "val/mAP"
    assert list(read("kind,epoch,step,BLEU\nval,1,1,2\n")[0])[-1] == "BLEU"


@pytest.mark.parametrize("delimiter", ",;")
def test_a_wide_header_is_not_paid_for_in_every_row(delimiter):
    columns, rows = 20_000, 1000  # A list with a cell for each would take 160 MB.
    header = ",".join(["kind,epoch,step", *(f"val/acc/{n}" for n in range(columns))])
    steps = [f"step,1,{step}" for step in range(rows)]
    text = "\n".join([header, *steps, f"epoch,1,{rows}{',5' * columns}\n"])
    tracemalloc.start()
    try:
        records = read(text.replace(",", delimiter))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [len(record) for record in records] == [3] * rows + [3 + columns]
    assert peak < 40e6


def test_folders_are_found_once_and_in_natural_order():
    for name in (
        "top/n10",
        "top/n2",
        "top/n2/inner",
        "top/.hidden",
        "top/lr0.01",
        "top/lr0.1",
        "far",
    ):
        Path(name).mkdir(parents=True)
        Path(name, "mark").touch()
    for name, target in (("top/a-latest", "n10"), ("top/n2/up", ".."), ("top/z", "../far")):
        Path(name).symlink_to(target, target_is_directory=True)
    found = find_folders(Path("top"), lambda folder, names: "mark" in names)
    expected = ["lr0.01", "lr0.1", "n2", "n2/inner", "n10", "z"]
    assert found == [Path("top", name) for name in expected]
