"""Records what each hookfit run was, and compares runs."""

from hookfit_runs.frame import load_runs
from hookfit_runs.run_info import RunInfo

__all__ = ["RunInfo", "load_runs"]
