"""Pinned memory, from which a copy to an accelerator can overlap with its work."""

import copy

import torch
from torch import Tensor

from hookfit import Batch
from hookfit.toolkit import leaves, map_children


def can_pin(device: torch.device | None) -> bool:
    """Whether `device` is an accelerator with pinned memory. DataLoader excludes MPS too."""
    return device is not None and device.type not in ("cpu", "meta", "mps")


def pinned(batch: Batch) -> Batch:
    """The batch with its CPU tensors pinned. As in a DataLoader, an object may pin itself."""
    if isinstance(batch, Tensor):
        return _dense(batch).pin_memory() if batch.is_cpu else batch
    if hasattr(batch, "pin_memory") and not _is_on_a_device(batch):
        return copy.copy(batch).pin_memory()  # Many such methods work in place.
    return map_children(batch, pinned)


def _dense(tensor: Tensor) -> Tensor:
    """`pin_memory` keeps the strides. It would pin the gaps in a slice, and fail on `expand`."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor
    is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return tensor if is_dense else tensor.clone()


def _is_on_a_device(batch: Batch) -> bool:
    parts = leaves([batch, getattr(batch, "__dict__", {})])
    return any(isinstance(part, Tensor) and not part.is_cpu for part in parts)
