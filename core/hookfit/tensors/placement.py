"""Bringing a snapshot's tensors, which are kept on the CPU, back to the devices they were on."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from hookfit.tensors.trees import map_tensors
from hookfit.tensors.weights import is_sharded
from hookfit.values.types import Tree

T = TypeVar("T")


def devices_of(tree: Tree) -> list[str]:
    """The type of each tensor's device, in order, or an empty list if all are on the CPU."""
    found: list[str] = []

    def note(tensor: Tensor) -> None:
        # A sharded tensor is gathered into a snapshot, and only its owner can shard it again.
        found.append("cpu" if is_sharded(tensor) else tensor.device.type)

    map_tensors(tree, note)
    return found if set(found) - {"cpu"} else []


def back_to_devices(tree: T, devices: list[str], device: torch.device) -> T:
    """Move the tensors that were not on the CPU to `device`. Tied tensors stay tied."""
    places = iter(devices)
    moved: dict[Tensor, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if next(places, "cpu") == "cpu" or not tensor.is_cpu:
            return tensor
        if tensor not in moved:
            moved[tensor] = tensor.to(device)
        return moved[tensor]

    return cast(T, map_tensors(tree, move)) if devices else tree
