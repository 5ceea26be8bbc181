import os
import re
import subprocess
import sys
import textwrap

import nbformat
import pyte
import pytest
from nbclient import NotebookClient

from hookfit import fit, hookimpl
from reference import ROOT, StopAt, make_batches, make_model, run_python

SCRIPT = textwrap.dedent(f"""
    import sys, time
    sys.path.insert(0, {str(ROOT / "tests")!r})
    from hookfit import accuracy, fit, hookimpl
    from reference import make_batches, make_model

    class Slow:
        @hookimpl
        def on_batch_end(self, state):
            time.sleep(0.11)  # Longer than the bar waits between redraws.
            if state.training and state.step == 2:
                state.print("a note")

    data, metrics = make_batches(4, 4, 4), {{"acc": accuracy}}
    state = fit(make_model(), data, val=data[:2], epochs=2, metrics=metrics, plugins=[Slow()])
""")
NUMBER = r"\d\.\d{4}"
LINE = rf"Epoch (\d)/2  train/loss {NUMBER}  train/acc {NUMBER}  val/loss {NUMBER}  val/acc .*s"


def epochs_of(lines):
    return [re.fullmatch(LINE, line)[1] for line in lines]


@pytest.mark.slow
def test_piped_output_is_a_plain_line_an_epoch():
    done = run_python(SCRIPT)
    assert done.stdout == "a note\n"
    assert epochs_of(done.stderr.split("\n")[:-1]) == ["1", "2"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_bar_and_keeps_only_the_lines():
    import fcntl
    import struct
    import termios

    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # How Linux reports that the other end has closed.
            pass
    os.close(ours)

    text = shown.decode()
    assert re.search(r"Epoch 2/2 +67%.*2/3 \[00:0\d left, .*step.*, loss \d", text)
    assert re.search(r"Validating +50%.*1/2", text)
    screen = pyte.Screen(100, 24)
    pyte.Stream(screen).feed(text)
    note, *lines = "\n".join(line.rstrip() for line in screen.display).rstrip().split("\n")
    assert (note, epochs_of(lines)) == ("a note", ["1", "2"])


@pytest.mark.slow
def test_a_notebook_gets_one_widget_and_the_lines():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)])
    outputs = NotebookClient(notebook, timeout=200).execute().cells[0].outputs
    widgets = [each for each in outputs if each.output_type == "display_data"]
    assert len(widgets) == 1 and "application/vnd.jupyter.widget-view+json" in widgets[0].data
    assert {each.name for each in outputs if each.output_type == "stream"} == {"stdout"}
    note, *lines = "".join(each.get("text", "") for each in outputs).splitlines()
    assert (note, epochs_of(lines)) == ("a note", ["1", "2"])


def test_a_stop_inside_an_epoch_leaves_a_line(capsys):
    fit(make_model(), make_batches(4, 4, 4), plugins=[StopAt(2)])
    expected = rf"Epoch 1/1  stopped at step 2  train/loss {NUMBER}  .*s\nStopped: asked to\n"
    assert re.fullmatch(expected, capsys.readouterr().err)


def test_a_plugin_can_replace_the_line(capsys):
    @hookimpl
    def on_record(state):
        if state.epoch == 1:
            state.print("mine", summary=True)

    fit(make_model(), make_batches(4), epochs=2, plugins=[on_record])
    out, err = capsys.readouterr()
    assert out == "mine\n" and err.startswith("Epoch 2/2")


def test_progress_off_is_silent(capsys):
    fit(make_model(), make_batches(4, 4), val=make_batches(4), plugins=[StopAt(1)], progress=False)
    assert capsys.readouterr() == ("", "")
