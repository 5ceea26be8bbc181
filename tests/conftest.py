import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# The models are tiny, and threads would only fight the other test processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    folders = (Path(__file__).parents[1] / "plugins").glob("*/hookfit_*")
    missing = sorted(
        each.parent.name for each in folders if not importlib.util.find_spec(each.name)
    )
    if missing:
        raise pytest.UsageError(
            f"These plugins are not installed: {', '.join(missing)}. From the repository's root:\n"
            """  pip install -e ".[test]" $(printf -- '-e %s ' plugins/*)"""
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
