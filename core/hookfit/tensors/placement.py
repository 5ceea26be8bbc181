"""Bringing to a device what was left on the CPU: a loss's tensors, and those of a snapshot."""

from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from hookfit.tensors.trees import map_tensors, to_device
from hookfit.tensors.weights import is_sharded
from hookfit.values.types import Tree

T = TypeVar("T")


def is_spread(module: nn.Module) -> bool:
    """Whether its parameters are on several devices."""
    return len({parameter.device for parameter in module.parameters()}) > 1


def bring_from_cpu(function: object, device: torch.device) -> None:
    """Move in place the modules and tensors that a module or a `partial` has on the CPU.

    What the caller has put on an accelerator stays there, such as a teacher on a second GPU.
    """
    if isinstance(function, partial):
        for name, value in function.keywords.items():
            # An optimizer may hold a tensor that learns, and would not follow a copy.
            if isinstance(value, Tensor) and value.is_cpu and not value.requires_grad:
                function.keywords[name] = to_device(value, device)
        for part in (function.func, *function.args, *function.keywords.values()):
            bring_from_cpu(part, device)
    elif isinstance(function, nn.Module) and device.type != "cpu":
        if all(tensor.is_cpu for tensor in (*function.parameters(), *function.buffers())):
            function.to(device)
        else:
            for child in function.children():
                bring_from_cpu(child, device)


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
