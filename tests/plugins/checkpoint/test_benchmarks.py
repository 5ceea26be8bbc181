import pytest

from reference import ROOT, run_python


@pytest.mark.parametrize(("name", "said"), [("kill", "bit-identical"), ("cost", "x the bytes")])
def test_a_quick_run(name, said):
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    assert said in run_python(code, ROOT / f"benchmarks/checkpoint_{name}.py", "--quick").stdout
