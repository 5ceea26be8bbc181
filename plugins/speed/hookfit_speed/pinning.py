"""Pinned memory, from which a copy to an accelerator can overlap with its work."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hookfit import Batch


def can_pin(device: torch.device | None) -> bool:
    """Whether `device` is an accelerator with pinned memory. DataLoader excludes MPS too."""
    return device is not None and device.type not in ("cpu", "meta", "mps")


def pinned(batch: Batch) -> Batch:
    def pin(tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor

    return tree_map_only(Tensor, pin, batch)
