import gzip
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from reference import ROOT


def run(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "docs/examples" / script), run_name="__main__")


def test_quickstart(monkeypatch):
    run_dir = run("quickstart.py", monkeypatch)["state"].run_dir
    assert pd.read_csv(run_dir / "metrics.csv")["val/acc"].iloc[-1] >= 0.97
    assert (run_dir / "curves.png").is_file() and (run_dir / "best.safetensors").is_file()


def test_fashion_mnist_reads_the_files_and_learns(monkeypatch, capsys):
    labels = torch.arange(640, dtype=torch.uint8) % 10
    images = (torch.arange(784) % 10 == labels[:, None]).to(torch.uint8) * 255
    for split in ("train", "t10k"):
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = bytes(header) + values.numpy().tobytes()
            Path(f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    run("fashion_mnist.py", monkeypatch, ".")
    assert float(re.search(r"Test accuracy (.*)", capsys.readouterr().out)[1]) > 0.99


def test_fashion_mnist_names_a_missing_file(monkeypatch):
    with pytest.raises(SystemExit, match=r"train-images-idx3-ubyte\.gz is missing"):
        run("fashion_mnist.py", monkeypatch, ".")
