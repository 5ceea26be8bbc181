"""The doctor is silent on the programs in docs/examples.

Those that download a model are left out. test_healthy.py has models of their kinds.
"""

import runpy
import sys
from pathlib import Path

import pytest

import hookfit
from hookfit_doctor import Doctor
from reference import ROOT

FASHION = Path("/usr/share/datasets/fashion-mnist")
ARGUMENTS = {
    "custom_hook": [],
    "distill": [FASHION, "--teacher-epochs", 1, "--student-epochs", 2, "--seeds", 1],
    "distributed": [],
    "fashion_mnist": [FASHION, "--epochs", 1],
    "gan": ["--epochs", 2],
    "kfold": ["--folds", 2, "--epochs", 8],
    "optuna_pruning": ["--trials", 2, "--epochs", 3],
    "quickstart": [],
    "recurrent_lm": ["--epochs", 1],
    "sam": ["--epochs", 6],
    "vae": ["--epochs", 5],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_doctor_is_silent(name, monkeypatch):
    if FASHION in ARGUMENTS[name] and not FASHION.exists():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    fit, doctors = hookfit.fit, []

    def fit_with_a_doctor(*arguments, plugins=(), **options):
        doctors.append(Doctor())
        if name in ("distill", "fashion_mnist", "recurrent_lm"):  # Their epochs are long.
            options["steps"] = 20
        return fit(*arguments, plugins=[*plugins, doctors[-1]], **options)

    monkeypatch.setattr(hookfit, "fit", fit_with_a_doctor)
    monkeypatch.setattr(sys, "argv", [name, *map(str, ARGUMENTS[name])])
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    try:
        runpy.run_path(str(ROOT / f"docs/examples/{name}.py"), run_name="__main__")
    finally:
        sys.modules.pop("fashion_mnist", None)  # It has imported the other fit.
    assert doctors
    assert [finding for each in doctors for finding in each.findings] == []
