import pytest

from reference import ROOT, run_python


@pytest.mark.slow
def test_a_quick_run():
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    said = run_python(code, ROOT / "benchmarks/mirror_cost.py", "--quick").stdout
    assert "disk  epochs" in said and "own work" in said
