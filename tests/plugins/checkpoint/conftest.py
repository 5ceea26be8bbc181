import pytest

from hookfit import fit
from hookfit_checkpoint import Checkpoint
from reference import make_loader, make_model, sgd


@pytest.fixture
def train():
    """Three epochs of three steps in the folder "run". The seed is that of a fresh process."""

    def train(*plugins, seed=0, model=None, data=None, **options):
        if not any(isinstance(plugin, Checkpoint) for plugin in plugins):
            plugins = (Checkpoint(), *plugins)
        model = model or make_model(seed, dropout=0.3)
        usual = {"optimizer": sgd, "epochs": 3, "val": make_loader(6), "run_dir": "run"}
        data = make_loader(12, shuffle=True) if data is None else data
        return fit(model, data, plugins=plugins, progress=False, **usual | options)

    return train


@pytest.fixture
def saved_steps(tmp_path):
    def saved_steps(run_dir="run"):
        folders = (tmp_path / run_dir / "checkpoints").glob("step-*")
        return sorted(int(folder.name[5:]) for folder in folders)

    return saved_steps
