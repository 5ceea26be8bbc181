import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from hookfit import HookfitWarning, UsageError, accuracy, fit
from hookfit_plot import plot_history
from reference import Records, make_batches, make_model

DATA = make_batches(4, 4, 4, 4)


def train(*plugins, **options):
    options = {"epochs": 3, "val": DATA, "progress": False, **options}
    return fit(make_model(), DATA, metrics={"acc": accuracy}, plugins=plugins, **options)


def history(**columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [
        {"kind": "epoch", "epoch": n, "step": 10 * n, **row} for n, row in enumerate(rows, start=1)
    ]


def panels(figure):
    return {
        axes.get_title("left"): {
            line.get_label(): line.get_xydata().tolist()
            for line in axes.lines
            if not line.get_label().startswith("_")
        }
        for axes in figure.axes
    }


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_splits_share_a_panel():
    state = train()
    found = panels(plot_history(state))
    assert list(found) == ["loss", "acc", "learning rate"]
    for key in ("train/loss", "val/loss", "train/acc", "val/acc"):
        assert found[key.split("/")[1]][key] == [[r["epoch"], r[key]] for r in state.history]
    assert found["learning rate"] == {"lr": [[1, 1e-3], [2, 1e-3], [3, 1e-3]]}


def test_named_validation_sets():
    figure = plot_history(train(val={"easy": DATA[:1], "hard": DATA[1:]}))
    assert list(panels(figure)["acc"]) == ["train/acc", "val/easy/acc", "val/hard/acc"]
    assert legend(figure)[:3] == ["train", "val/easy", "val/hard"]
    assert legend(figure)[3].startswith("best val/easy/loss")


def test_the_best_epoch_is_marked():
    run = history(**{"val/loss": [3, math.nan, 1, 1, 2], "val/acc": [0.1, 0.9, 0.5, 0.5, math.inf]})
    figure = plot_history(run)
    assert panels(figure)["loss"]["best"] == [[3, 1]]
    assert legend(figure) == ["val", "best val/loss 1 at epoch 3"]
    assert panels(plot_history(run, monitor="val/acc", mode="max"))["acc"]["best"] == [[2, 0.9]]


def test_step_records_fall_between_the_epochs():
    records = Records()
    train(records, log_every_steps=2, val_every_steps=3)
    loss = panels(plot_history(records))["loss"]
    assert [x for x, _ in loss["train/loss by step"]] == [0.5, 1, 1.5, 2, 2.5, 3]
    assert [x for x, _ in loss["val/loss"]] == [0.75, 1, 1.5, 2, 2.25, 3]
    assert panels(plot_history(pd.DataFrame(records))) == panels(plot_history(records))


def test_a_run_of_steps_counts_steps():
    axes = plot_history(train(steps=9, epochs=None)).axes[0]
    assert axes.get_xlabel() == "step"
    assert axes.lines[1].get_xdata().tolist() == [4, 8, 9]


def test_several_runs():
    first, second = train(run_dir="a"), train(run_dir="b", epochs=2)
    figure = plot_history({"_first": first, "$second": second.history}, "both.svg", keys="*/loss")
    assert [label.split(",")[0] for label in legend(figure)] == [
        "_first",
        "$second",
        "train",
        "val",
    ]
    lines = [line for line in figure.axes[0].lines if line.get_label() == "val/loss"]
    assert [len(line.get_xdata()) for line in lines] == [3, 2]
    assert lines[0].get_color() != lines[1].get_color()
    assert "<svg" in Path("both.svg").read_text()
    assert legend(plot_history([first, second]))[1].startswith("b,")
    assert legend(plot_history([first.history, second]))[1].startswith("run 2,")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[1.0], [0.0, 0.0], [math.nan] * 2, [-3.0, 2.0], [1e30, 1.0, 1e-9], [1.0, math.inf, 0.5]],
)
def test_odd_values_stay_in_view(values):
    figure = plot_history(history(**{"train/loss": values, "lr": [0.0] * len(values)}), "odd.png")
    low, high = figure.axes[0].get_ylim()
    assert all(low < value < high for value in values if np.isfinite(value))


def test_bad_input():
    run = history(**{"val/loss": [1.0]})
    for runs, options, message in [
        ([], {}, "nothing to draw"),
        ({"a": run, "b": []}, {}, "'b' has nothing to draw"),
        ("metrics.csv", {}, "metrics.csv does not exist"),
        (run[0], {}, "does not hold records"),
        (run, {"keys": "val/acc"}, "matched nothing.*val/loss"),
        (run, {"monitor": "train/loss"}, "is in no val or epoch record"),
        (run, {"path": "picture"}, "End it in .png"),
    ]:
        with pytest.raises(UsageError, match=message):
            plot_history(runs, **options)


def test_run_folders():
    records = Records()
    train("csv", records, run_dir="runs/n2", log_every_steps=1)
    expected = panels(plot_history(records))
    for run in ("runs/n2", Path("runs/n2/metrics.csv"), "runs", {"a": "runs/n2"}):
        assert panels(plot_history(run)) == expected

    state = train("csv", run_dir="runs/n10")
    for runs in ("runs", ["runs/n2", state], pd.Series(["runs/n2", "runs/n10"])):
        assert [label.split(",")[0] for label in legend(plot_history(runs))[:2]] == ["n2", "n10"]
    train("csv", run_dir="more/n2")
    labels = legend(plot_history(path for path in sorted(Path().glob("*/n2"))))
    assert [label.split(",")[0] for label in labels[:2]] == ["more/n2", "runs/n2"]


def test_an_unusable_folder_is_named_and_hides_no_other():
    state = train("csv", run_dir="runs/good")
    train("run-info", run_dir="runs/no-log")
    with pytest.warns(HookfitWarning, match="no-log has no metrics.csv.*'csv' plugin"):
        figure = plot_history("runs")
    assert panels(figure) == panels(plot_history(state))


@pytest.mark.parametrize("count", [9, 90])
def test_many_runs_can_be_told_apart(count):
    runs = {
        str(n): history(**{"val/loss": [n + 1 / step for step in range(1, 50)]})
        for n in range(count)
    }
    figure = plot_history(runs)

    def look(line):
        return line.get_color(), str(line.get_marker())

    lines = [look(line) for line in figure.axes[0].lines if line.get_label() == "val/loss"]
    assert len(set(lines)) == count
    assert list(map(look, figure.legends[0].legend_handles[:count])) == lines


@pytest.mark.filterwarnings("error")
def test_labels_are_shown_as_they_are():
    run = history(**{"val/$\\x$\x00": [1.0, 2.0]})
    plot_history({"$a_$": run, "b\x1b": run}, "odd.svg")
    ElementTree.parse("odd.svg")
    assert legend(plot_history({"$a_$": run, "b\x1b": run}))[:2] == ["$a_$", "b\\x1b"]
