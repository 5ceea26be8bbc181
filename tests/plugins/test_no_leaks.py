"""A run with every plugin that writes, given made-up credentials in every way at once."""

import argparse
import json
import sys
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import fit, hookimpl
from hookfit.toolkit import plain
from hookfit.values import credentials
from hookfit_checkpoint import Checkpoint
from hookfit_mirror import Mirror
from hookfit_mlflow import MLflow
from hookfit_wandb import WandB
from reference import make_loader, make_model
from trackers import fresh_mlflow, fresh_wandb

MARK = "madeUP"
KEY, FLAG, HEADER, LOGIN, ARGUMENT = (f"Qx7{MARK}{n}Lr4Vt9Zc2Hb" for n in range(5))


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(credentials, "_remembered", set())


class Remote(TensorDataset):
    def __init__(self, url):
        super().__init__(*make_loader().dataset.tensors)
        self.url = url


class Judge(nn.CrossEntropyLoss):
    def __init__(self, api_key):
        super().__init__()
        self.api_key = api_key

    def extra_repr(self):
        return f"api_key={self.api_key}"


class Notify:
    def __init__(self, token):
        self.token = token

    @hookimpl
    def on_step_end(self, state):
        if state.step == 5 and not state.resumed:
            raise PermissionError(f"Neither {self.token} nor {KEY} nor {FLAG} is known.")


def files_with_a_credential():
    files = (path for path in Path().rglob("*") if path.is_file())
    return [path for path in files if MARK.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_run_that_fails_and_is_resumed(tmp_path, monkeypatch, capfd):
    for name in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, name, ["train.py", "--hf-token", FLAG])
    monkeypatch.delenv("WANDB__DISABLE_MACHINE_INFO")
    url = f"https://me:{LOGIN}@host/data"
    config = argparse.Namespace(
        api_key_openai=KEY, header=f"Authorization: Basic {HEADER}", mixture={url: 1}, max_tokens=9
    )

    def train():
        plugins = [Checkpoint(monitor="val/loss"), "run-info", "csv", "tensorboard", "log"]
        plugins += [MLflow(), WandB(), Mirror(Path("mirror")), Notify(ARGUMENT)]
        options = {"val": make_loader(8), "epochs": 2, "config": config, "run_dir": "run"}
        data = DataLoader(Remote(url), batch_size=8)
        return fit(make_model(), data, loss=Judge(ARGUMENT), plugins=plugins, **options)

    with fresh_mlflow(tmp_path, monkeypatch) as mlflow, fresh_wandb(tmp_path, monkeypatch):
        with pytest.raises(PermissionError):
            train()
        assert not files_with_a_credential()
        assert train().resumed
        assert MARK not in repr([run.raw.to_dictionary() for run in mlflow.runs()])
    assert not files_with_a_credential() and MARK not in "".join(capfd.readouterr())
    stored = json.loads(Path("run/run.json").read_text())
    assert (
        stored["config"]["max_tokens"] == 9 and "Neither <hidden>" in stored["starts"][0]["reason"]
    )


def test_a_run_that_was_saved_with_other_values_hidden_resumes_with_no_warning(monkeypatch):
    def train(epochs):
        config = {"api_key_openai": KEY, "tile_token": "TILE"}
        options = {"plugins": ["checkpoint", "run-info"], "run_dir": "run", "progress": False}
        return fit(make_model(), make_loader(), epochs=epochs, config=config, **options)

    def as_in_an_earlier_release(value, name):
        is_config = isinstance(value, dict) and "tile_token" in value
        return value | {"tile_token": "<hidden>"} if is_config else value

    with monkeypatch.context() as patch:
        patch.setattr(plain, "_without_secrets", as_in_an_earlier_release)
        train(1)
    assert MARK in Path("run/run.json").read_text()
    assert train(2).resumed
    assert MARK not in Path("run/run.json").read_text()
