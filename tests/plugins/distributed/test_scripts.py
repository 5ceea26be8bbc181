"""The example and the benchmarks."""

import contextlib
import re
import runpy
import sys
from pathlib import Path

import pytest
from plugins.distributed.ranks import launch, rank

from reference import ROOT


def run_script(path, arguments):
    sys.argv = [path, *arguments]
    sys.path.insert(0, str((ROOT / path).parent))
    with open(f"{rank()}.txt", "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(ROOT / path), run_name="__main__")


def printed(size, path, *arguments):
    launch(size, run_script, path=path, arguments=arguments)
    assert size == 1 or not Path("1.txt").read_text()
    return Path("0.txt").read_text()


@pytest.mark.slow
def test_the_example_scores_alike_however_it_is_started():
    def scores(size, plugin):
        text = printed(size, "docs/examples/distributed.py", "--epochs=2", f"--plugin={plugin}")
        return [float(each) for each in re.findall(r"\d\.\d+", text)]

    alone = scores(1, "ddp")
    assert len(alone) == 2
    assert scores(2, "ddp") == pytest.approx(alone, abs=2e-4)
    assert scores(2, "fsdp") == pytest.approx(alone, abs=2e-4)


@pytest.mark.slow
def test_the_embeddings_are_the_same_in_pieces_and_with_each_others_negatives():
    def scores(size, piece):
        text = printed(size, "docs/examples/embeddings.py", "--epochs=2", f"--piece={piece}")
        return [float(each) for each in re.findall(r"\d\.\d+", text.splitlines()[-1])]

    whole = scores(1, 999)
    assert whole[1] > 0.9
    assert scores(1, 32) == pytest.approx(whole, abs=2e-4)
    assert scores(2, 32) == pytest.approx(whole, abs=2e-4)


def test_the_step_benchmark_runs():
    assert printed(2, "benchmarks/distributed_step.py", "--quick").count(" times ") == 4


@pytest.mark.slow
def test_the_step_benchmark_starts_its_own_processes_for_other_scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    seconds, ratio = runpy.run_module("distributed_step")["small_mlp_ratio"](quick=True)
    assert seconds > 0 and 0 < ratio.low <= ratio.median <= ratio.high


def test_the_memory_benchmark_shows_half():
    shares = re.findall(r"(\S+) of it", printed(2, "benchmarks/distributed_memory.py", "--quick"))
    assert list(map(float, shares)) == pytest.approx([0.5] * 3, abs=0.01)
