"""The benchmarks run. Their times are not judged."""

import subprocess
import sys

from reference import ROOT


def run(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, "--quick", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_compare(tmp_path):
    lines = run("compare.py", "--no-peers", "--chart", "chart.png").splitlines()
    exact = [line for line in lines if line.startswith("  hookfit") and "fused" not in line]
    assert len(exact) == 6 and all("same weights" in line for line in exact)
    assert (tmp_path / "chart.png").is_file()


def test_scaling():
    assert "import hookfit adds" in run("scaling.py")
