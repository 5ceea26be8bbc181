"""The run that earlier code stopped in mid-epoch, and that is stored beside this file.

`0.1.0/` and `0.2.0/` are those releases'. `snapshot-2/` is from commit 14201fc, between the two.
Never make those folders again with newer code. For a later release, add a folder beside them:

    python tests/stored/stopped_run.py tests/stored/<version>

The run gives the same bits on any CPU. Every number in it is a whole multiple of 2**-40, in
float64, and the loss is L1, so no sum or product is ever rounded. Its random numbers are integers.
"""

import sys

import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from hookfit import fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EMA, EarlyStop
from hookfit_schedulers import Plateau, Schedule

STOP_STEP = 10  # An epoch has four steps.


class NoisyLinear(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        nn.init.constant_(self.weight, 0.5)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        return super().forward(x + torch.randint(-1, 2, x.shape) if self.training else x)


def make_loader(samples, **options):
    x = (torch.arange(3 * samples).view(samples, 3) ** 2 % 7 - 2).double()
    return DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2] / 2 + 0.25), 4, **options)


def make_optimizers(model):
    return [torch.optim.SGD([each], lr=0.25, momentum=0.5) for each in model.parameters()]


def train(run_dir, *plugins, seed=4):
    """Returns the last State and the EMA."""
    model = NoisyLinear()
    torch.manual_seed(seed)
    plugins = [
        Schedule(StepLR, "step", step_size=6, gamma=0.5, optimizer=0),
        Plateau(factor=0.5, patience=1, optimizer=1),
        ema := EMA(0.5),
        EarlyStop(patience=4, restore_best=True),
        Checkpoint(monitor="val/loss"),
        "csv",
        "tensorboard",
        *plugins,
    ]
    state = fit(
        model,
        make_loader(16, shuffle=True),
        loss=nn.L1Loss(),
        optimizer=make_optimizers,
        val=make_loader(8),
        epochs=8,
        val_every_steps=3,
        log_every_steps=4,
        plugins=plugins,
        run_dir=run_dir,
        progress=False,
    )
    return state, ema


@hookimpl
def get_stop_reason(state):
    return "to be stored" if state.step == STOP_STEP else None


if __name__ == "__main__":
    train(sys.argv[1], get_stop_reason)
