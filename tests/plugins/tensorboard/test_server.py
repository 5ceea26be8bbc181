"""A TensorBoard server that runs the whole time, as it does beside real work."""

import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from hookfit import fit, hookimpl, snapshot
from reference import StopAt, make_batches, make_model

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(question, answer):
    deadline = time.monotonic() + 90
    while question() != answer and time.monotonic() < deadline:
        time.sleep(0.2)
    assert question() == answer


@pytest.fixture(params=["auto", "false"], ids=["default loader", "Python loader"])
def address(request):
    Path("run").mkdir()
    log = Path("server.log")
    options = ["--logdir=run", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    command = [sys.executable, "-m", "tensorboard.main", *options, f"--load_fast={request.param}"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            eventually(lambda: "Press CTRL+C" in log.read_text(), True)
            yield re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        finally:
            server.terminate()


@pytest.mark.slow
def test_curves_never_double_back(address):
    def shown(run="tensorboard"):
        urls = [
            f"{address}/data/plugin/scalars/scalars?run={run}&tag={tag}"
            for tag in ("step/train/loss", "epoch/train/loss")
        ]
        try:
            return [[step for _, step, _ in json.load(DIRECT.open(url))] for url in urls]
        except urllib.error.HTTPError:
            return None

    def train(*plugins, **options):
        options |= {"log_every_steps": 1, "run_dir": "run", "progress": False}
        fit(make_model(), make_batches(4, 4, 4), plugins=["tensorboard", *plugins], **options)

    saved = {}

    @hookimpl
    def on_save_point(state):
        saved[state.step] = snapshot(state)

    train(on_save_point, epochs=4)
    eventually(shown, [list(range(1, 13)), [1, 2, 3, 4]])
    train(StopAt(7), epochs=4, resume=saved[5])
    eventually(shown, resumed := [list(range(1, 8)), [1, 2]])
    train(epochs=1)
    eventually(shown, [[1, 2, 3], [1]])
    eventually(lambda: shown("tensorboard.1"), resumed)
