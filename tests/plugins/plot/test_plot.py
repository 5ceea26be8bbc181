import base64
import os
from pathlib import Path

import nbclient
import nbformat
import pytest
from PIL import Image

from hookfit import (
    HookfitWarning,
    UsageError,
    World,
    evaluate,
    finish,
    fit,
    hookimpl,
    init,
    snapshot,
    train_epoch,
)
from hookfit_plot import Plot, live, plot_history
from hookfit_plot.steps import MOST_POINTS, StepCurves
from open_elsewhere import Holder
from reference import (
    ROOT,
    Records,
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_model,
    run_python,
    sgd,
)

PATH = Path("run/curves.png")
DATA = make_batches(4, 4, 4)


def train(*plugins, model=None, **options):
    options = {"epochs": 2, "val": DATA, "log_every_steps": 1, "run_dir": "run", **options}
    return fit(model or make_model(), DATA, plugins=plugins, progress=False, **options)


def losses(state):
    (line,) = (e for e in plot_history(state).axes[0].lines if e.get_label() == "train/loss")
    return line.get_xydata().tolist()


def test_the_file_is_the_runs_picture_and_training_is_untouched():
    state = train(Plot(every_s=0), model=make_model(dropout=0.5), optimizer=sgd, log_every_steps=5)
    assert_same_weights(state.model, hand_loop(make_model(dropout=0.5), DATA, epochs=2))
    plot_history(state, "again.png")
    assert PATH.read_bytes() == Path("again.png").read_bytes()
    assert Image.open(PATH).format == "PNG"
    assert os.listdir("run") == ["curves.png"]


def test_it_is_current_in_a_loop_of_ones_own():
    plugins = [Plot(keys="*/loss", every_s=0)]
    state = train_epoch(init(make_model(), DATA, plugins=plugins, run_dir="run"))
    first = PATH.read_bytes()
    state = train_epoch(state)
    assert PATH.read_bytes() != first
    finish(state)


def test_drawing_waits_twenty_times_as_long_as_it_takes(monkeypatch):
    """On a clock by which a step takes one second and a drawing two."""
    now, drawn, draw = [0], [], live.draw

    @hookimpl
    def on_step_end():
        now[0] += 1

    def slow_draw(runs, *options):
        now[0] += 2
        drawn.append(now[0] - 2 * (len(drawn) + 1))
        return draw(runs, *options)

    monkeypatch.setattr(live, "perf_counter", lambda: now[0])
    monkeypatch.setattr(live, "draw", slow_draw)
    train(Plot(keys="lr"), on_step_end, epochs=20, log_every_steps=None)
    assert drawn == [3, 43, 60]  # Step 43 has no record: it draws that of step 42.


def test_a_run_of_steps_has_a_training_curve_also_after_a_resume():
    options = {"steps": 8, "epochs": None, "val": None}
    plot, records = Plot(keys="train/loss"), Records()
    unbroken = fit(make_model(), DATA * 9, log_every_steps=1, plugins=[plot, records], **options)
    options |= {"log_every_steps": 1, "run_dir": "run"}
    stopped = fit(make_model(), DATA * 9, plugins=[plot, StopAt(5)], **options)
    resumed = fit(make_model(), DATA * 9, plugins=[plot], resume=snapshot(stopped), **options)
    assert not unbroken.history
    assert losses(resumed) == losses(unbroken) == [[r["step"], r["train/loss"]] for r in records]
    assert len(losses(stopped)) == 5
    assert PATH.read_bytes() == (unbroken.run_dir / "curves.png").read_bytes()
    assert os.listdir("run") == ["curves.png"]


def test_it_may_join_or_leave_at_a_resume():
    stopped = train(Plot(keys="lr"), StopAt(4), resume=train(StopAt(2)))
    train(resume=stopped)


def test_step_curves_are_bounded_means_that_survive_a_resume():
    curves, resumed = StepCurves(), StepCurves()
    for step in range(1, 50_001):
        curves.add("x", step, 3.0 * step)
        resumed.add("x", step, 3.0 * step)
        if step % 7_001 == 0:
            saved, resumed = resumed.state_dict(), StepCurves()
            resumed.load_state_dict(saved)
    points = curves.points()["x"]
    assert points == resumed.points()["x"]
    assert MOST_POINTS / 2 < len(points) <= MOST_POINTS
    assert points[:2] == [(64.5, 193.5), (192.5, 577.5)]
    assert points[-1] == pytest.approx((49_960.5, 3 * 49_960.5))


def test_an_error_still_leaves_the_picture_and_a_fresh_run_keeps_it():
    @hookimpl
    def on_epoch_end():
        raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        train(Plot(keys="lr"), on_epoch_end)
    first = PATH.read_bytes()
    train(Plot(keys="lr"))
    assert Path("run/curves.1.png").read_bytes() == first != PATH.read_bytes()


def test_a_failed_write_does_not_end_the_run():
    @hookimpl
    def on_epoch_start(state):
        PATH.mkdir() if state.epoch == 1 else PATH.rmdir()

    with pytest.warns(HookfitWarning, match="could not write"):
        train(Plot(keys="lr", every_s=0), on_epoch_start, log_every_steps=None)
    assert PATH.is_file()


def test_other_ranks_evaluate_and_empty_runs_draw_nothing():
    @hookimpl
    def get_world():
        return World(rank=1)

    train("plot", get_world)
    evaluate(make_model(), DATA, plugins=["plot"])
    assert not os.listdir()
    train("plot", epochs=0)
    assert not os.listdir("run")


def test_bad_input():
    for options, message in [
        ({"filename": "a/b.png"}, "not a plain file name"),
        ({"filename": "curves"}, "End it in .png"),
        ({"keys": []}, "not a list of record keys"),
        ({"monitor": "val/acc"}, "mode='max'"),
        ({"mode": "max"}, "without monitor="),
        ({"every_s": -1}, "number of seconds"),
    ]:
        with pytest.raises(UsageError, match=message):
            Plot(**options)
    with pytest.raises(UsageError, match="needs validation data"):
        train(Plot(monitor="val/loss"), val=None)
    with pytest.raises(UsageError, match="Did you mean 'val/loss'"):
        train(Plot(keys="lr", monitor="val/los", mode="min"))
    with pytest.warns(HookfitWarning, match="'los', which matched nothing"):
        train(Plot(keys="los"))
    Path("taken/curves.png").mkdir(parents=True)
    with pytest.raises(UsageError, match="cannot write"):
        train("plot", run_dir="taken")


@pytest.mark.slow
def test_matplotlibs_state_is_untouched_and_no_display_is_needed():
    code = """
        import sys
        import matplotlib
        from hookfit import fit
        from reference import make_batches, make_model

        matplotlib.rcParams.update({"text.usetex": True, "figure.facecolor": "black"})
        before = dict.copy(matplotlib.rcParams)
        fit(make_model(), make_batches(4), plugins=["plot"], run_dir="run")
        assert dict.copy(matplotlib.rcParams) == before
        assert "matplotlib.pyplot" not in sys.modules
    """
    run_python(code, env={"MPLBACKEND": "tkagg", "DISPLAY": ""})
    assert Image.open(PATH).getpixel((0, 0)) == (255, 255, 255, 255)


@pytest.mark.slow
def test_a_notebook_has_one_picture_that_is_redrawn(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    cells = [
        """
        from hookfit import fit
        from hookfit_plot import Plot, plot_history
        from reference import make_batches, make_model
        state = fit(make_model(), make_batches(4), epochs=2, run_dir="run",
                    plugins=["table", Plot(every_s=0)])
        """,
        "plot_history(state)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells])
    nbclient.NotebookClient(notebook, timeout=240).execute()
    for cell in notebook.cells:
        (picture,) = (each for each in cell.outputs if "image/png" in each.get("data", {}))
        assert base64.b64decode(picture.data["image/png"]) == PATH.read_bytes()
    live_picture, *rest = notebook.cells[0].outputs
    assert "image/png" in live_picture.data
    assert (
        len("".join(each.text for each in rest if each.get("name") == "stdout").splitlines()) == 4
    )


@pytest.mark.parametrize("held_to_the_end", [False, True])
def test_a_viewer_that_holds_an_earlier_runs_picture_costs_neither(held_to_the_end, capsys):
    train(Plot(keys="lr"), epochs=1)
    earlier = PATH.read_bytes()
    holder = Holder("curves.png", epochs=[1, 2] if held_to_the_end else [1])
    holder.is_holding = True
    with holder, pytest.warns(HookfitWarning, match="could not write"):
        state = train(Plot(keys="*/loss", every_s=0), holder, log_every_steps=None)
    plot_history(state, "expected.png", keys="*/loss")
    own, other = (PATH, Path("run/curves.1.png"))[:: -1 if held_to_the_end else 1]
    assert own.read_bytes() == Path("expected.png").read_bytes()
    assert other.read_bytes() == earlier
    assert len(os.listdir("run")) == 2
    assert "curves.1.png" in capsys.readouterr().err
