import re
import sys

import pytest

from reference import ROOT, run_python

pytestmark = pytest.mark.slow


def test_quick_runs():
    code = """
        import runpy, sys
        scripts, sys.argv[1:] = sys.argv[1:], ["--quick"]
        for script in scripts:
            runpy.run_path(script, run_name="__main__")
    """
    scripts = (ROOT / f"benchmarks/checkpoint_{name}.py" for name in ("kill", "cost"))
    said = run_python(code, *scripts).stdout
    assert "bit-identical" in said and "x the bytes" in said


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_sharded_saves_are_small_and_survive_kills():
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    said = run_python(code, ROOT / "benchmarks/checkpoint_sharded.py", "--quick").stdout
    shares = re.findall(r"MiB \((\d\.\d+)\)", said)
    assert len(shares) == 2 and max(map(float, shares)) <= 0.25
    assert "bit-identical" in said and "on 1: resumed" in said
