"""The bar, the table and log lines on one screen, as a terminal emulator shows it."""

import os
import struct
import subprocess
import sys

import pyte
import pytest

from reference import ROOT

pty, fcntl, termios = map(pytest.importorskip, ("pty", "fcntl", "termios"))

SCRIPT = """
import logging
from hookfit import accuracy, fit, hookimpl
from reference import make_batches, make_model

@hookimpl
def transform_record(record):
    return {**record, "val/困惑度": 2.5, "val/perplexity": 1.5} if record["epoch"] > 1 else None

data = make_batches(4, 4, 4)
fit(make_model(), data, val=data, epochs=3, metrics={"acc": accuracy},
    plugins=["table", transform_record])
print()
logging.basicConfig(level=logging.INFO, format="%(message).20s")
fit(make_model(), data, val=data, val_every_steps=2, log_every_steps=1, plugins=["log", "table"])
"""


@pytest.mark.slow
def test_nothing_is_garbled_or_wrapped():
    screen = pyte.Screen(80, 30)
    stream = pyte.ByteStream(screen)
    main, child = pty.openpty()
    fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", 30, 80, 0, 0))
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "PYTHONUTF8": "1", "COLUMNS": "80"}
    raw = b""
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=child, stderr=child, env=env):
        os.close(child)
        try:
            while chunk := os.read(main, 4096):
                raw += chunk
        except OSError:  # How Linux ends a terminal.
            pass
    os.close(main)
    stream.feed(raw)
    assert b"%|" in raw
    wide, narrow, logged = (
        block.splitlines()
        for block in "\n".join(line.rstrip() for line in screen.display).strip().split("\n\n")
    )
    assert [line.split()[0] for line in wide] == ["epoch", "-----", "1/3"]
    assert [line.split()[0] for line in narrow] == ["train/", "epoch", "-----", "2/3", "3/3"]
    assert narrow[1].split()[1:] == [*["loss", "acc"] * 2, "困惑度", "perplexity", "lr", "time"]
    assert len(narrow[1]) + len("困惑度") == len(narrow[2]) == len(narrow[3])
    assert [logged[0], logged[4]] == ["epoch 1/1  step 2/3", "epoch 1/1  step 3/3"]
    assert len(logged) == 6
