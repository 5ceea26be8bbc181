"""As in `python train.py 2>&1 | tee log`, once tee has ended."""

from pathlib import Path

import pytest

from reference import run_python

CODE = """
    import os, pathlib, sys
    from hookfit import World, fit, hookimpl
    from hookfit_console import Log
    from reference import make_batches, make_model

    @hookimpl
    def get_world():
        return World(rank=int(sys.argv[1]))

    @hookimpl
    def on_epoch_start(state):
        if state.epoch == 2:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 1)
            os.dup2(writer, 2)

    plugins = ["table", Log(rank=True), "loss-summary", get_world, on_epoch_start]
    state = fit(make_model(), make_batches(4, 4), epochs=3, plugins=plugins)
    pathlib.Path("steps").write_text(str(state.step))
"""


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_the_run_goes_on_and_the_process_ends_well(rank):
    run_python(CODE, rank, env={"PYTHONUNBUFFERED": ""})
    assert Path("steps").read_text() == "6"
