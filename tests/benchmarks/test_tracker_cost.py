import pytest
from benchmarks.test_compare import run


@pytest.mark.slow
def test_tracker_cost():
    report = run("tracker_cost.py")
    assert "| mlflow |" in report and "| wandb |" in report
