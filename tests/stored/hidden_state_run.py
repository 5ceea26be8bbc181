"""The run that is stored in `0.2.0-hidden-state/`, where hookfit 0.2.0 stopped it in mid-epoch.

It keeps state in each of the places that no `state_dict` holds. As in `stopped_run.py`, no sum or
product is ever rounded. Never make that folder again with newer code.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import fit, hookimpl

STOP_STEP = 6  # An epoch has four steps.


class Recurrent(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        nn.init.constant_(self.weight, 0.5)
        nn.init.zeros_(self.bias)
        self.noise, self.carried = torch.Generator().manual_seed(0), 0.0

    def forward(self, x):
        x = x + self.carried + torch.randint(-1, 2, x.shape, generator=self.noise)
        self.carried = x[0].detach() / 2
        return super().forward(x)


class Stages:
    def __init__(self):
        self.shift = 0

    @hookimpl
    def on_epoch_start(self, state):
        self.shift = state.epoch
        state.model.bias.requires_grad_(state.epoch != 2)

    @hookimpl
    def transform_batch(self, batch):
        return batch[0], batch[1] + self.shift


def train(run_dir, *plugins, config=None):
    x = (torch.arange(48).view(16, 3) ** 2 % 7 - 2).double()
    order = torch.Generator().manual_seed(1)
    data = DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2] / 2), 4, shuffle=True, generator=order)
    return fit(
        Recurrent(),
        data,
        loss=nn.L1Loss(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.25),
        epochs=3,
        config=config or {"width": 3},
        plugins=[Stages(), "checkpoint", *plugins],
        run_dir=run_dir,
        progress=False,
    )


@hookimpl
def get_stop_reason(state):
    return "to be stored" if state.step == STOP_STEP else None


if __name__ == "__main__":
    train(sys.argv[1], get_stop_reason)
