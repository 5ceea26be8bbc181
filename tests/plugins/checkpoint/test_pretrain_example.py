"""docs/examples/pretrain.py, killed and started again."""

import contextlib
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
from plugins.distributed.ranks import launch, rank

from reference import ROOT

pytestmark = pytest.mark.slow

SCRIPT = str(ROOT / "docs/examples/pretrain.py")


def run_script(arguments):
    sys.argv = [SCRIPT, "--steps=8", "--save-every=2", "--width=8", *arguments]
    with open(f"{rank()}.txt", "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(SCRIPT, run_name="__main__")


def test_a_killed_run_ends_as_the_unbroken_one():
    def last_line(*arguments):
        launch(2, run_script, arguments=arguments)
        return Path("0.txt").read_text().splitlines()[-1]

    unbroken = last_line("--run-dir=unbroken")
    assert re.fullmatch(r"val loss \d\.\d+, weights [0-9a-f]{8}", unbroken)
    killed = "--run-dir=killed", "--kill-at=7"
    codes, _ = launch(2, run_script, check=False, arguments=killed)
    assert codes[1] == -signal.SIGKILL
    assert "step-00000004" in os.listdir("killed/checkpoints")
    assert last_line(*killed) == unbroken
