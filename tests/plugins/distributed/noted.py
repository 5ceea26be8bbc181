"""A layer that notes when its passes run, even inside a compiled graph."""

import torch
from torch import nn

EVENTS = []


@torch.library.custom_op("hookfit_tests::noted", mutates_args=())
def noted(x: torch.Tensor, event: str) -> torch.Tensor:
    EVENTS.append(event)
    return x.clone()


noted.register_fake(lambda x, event: torch.empty_like(x))
noted.register_autograd(lambda context, gradient: (noted(gradient, "backward"), None))


class Noted(nn.Module):
    def forward(self, x):
        return noted(x, "forward")
