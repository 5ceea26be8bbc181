from reference import ROOT, run_python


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
