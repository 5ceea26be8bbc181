"""What a user's own `mypy --strict` makes of the public functions."""

import re
import subprocess
import sys

import pytest

from reference import ROOT

PROGRAM = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import State, accuracy, finish, fit, init, snapshot, train_epoch

model, x, y = nn.Linear(2, 2), torch.ones(4, 2), torch.ones(4)
data = DataLoader(TensorDataset(x, y))

fit(model, 3)  # error
fit(model, data, optimizer=3)  # error
fit(model, data, run_dir=3)  # error
fit(model, data, epoch=3)  # error
init(model, loss="mse")  # error
snapshot(fit(model, data))["weights"]  # error

reveal_type(fit(nn.Linear(2, 2), data).model.in_features)  # int
reveal_type(finish(train_epoch(init(model, data))).model.in_features)  # int
reveal_type(snapshot(fit(model, data))["progress"]["step"])  # int

state: State = fit(model, (x, y), batch_size=2, val=0.1, loss=F.mse_loss, plugins=["csv"])
fit(model, TensorDataset(x, y), batch_size=2, val={"a": data}, metrics={"acc": accuracy})
fit(model, [(x, y)], optimizer=lambda m: torch.optim.SGD(m.parameters()), resume=snapshot(state))
fit(model, data, loss=nn.MSELoss(), optimizer=[torch.optim.SGD(model.parameters())], resume=state)
"""


@pytest.mark.slow
def test_wrong_arguments_are_type_errors_and_the_model_keeps_its_class(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    def lines_with(pattern):
        return {int(line) for line in re.findall(rf"program\.py:(\d+): {pattern}", report)}

    def marked(comment):
        return {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith(comment)}

    assert lines_with("error") == marked("# error"), report
    assert lines_with(r'note: Revealed type is "(?:builtins\.)?int"') == marked("# int"), report
