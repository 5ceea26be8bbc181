"""Checks of plain arguments, made before anything is touched."""

import operator
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookfit.values.errors import UsageError
from hookfit.values.world import World


def whole_number(name: str, value: Any, *, least: int = 1, optional: bool = True) -> int | None:
    if value is None and optional:
        return None
    if hasattr(value, "__index__") and not isinstance(value, bool) and value >= least:
        return operator.index(value)
    or_none = ", or None" if optional else ""
    raise UsageError(f"{name}={value!r} is not allowed. Pass a whole number from {least}{or_none}.")


def check_callables(model: Any, loss: Any, forward: Any, weight: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is {model!r:.60}. Pass an instance of torch.nn.Module.")
    forms = {"loss": "(prediction, target)", "forward": "(model, batch)", "weight": "(batch)"}
    for name, value in (("loss", loss), ("forward", forward), ("weight", weight)):
        if isinstance(value, type):
            raise UsageError(f"{name}= is a class. Pass an instance: {name}={value.__name__}().")
        if value is not None and not callable(value):
            raise UsageError(f"{name}={value!r} cannot be called. Pass a function {forms[name]}.")
        check_state_methods(f"{name}=", value, UsageError)
    if loss is not None and forward is not None:
        raise UsageError(
            "loss= would be ignored, because forward= computes the loss. "
            "Call the loss inside forward, and leave loss= out."
        )


def check_state_methods(what: str, value: Any, error: type[UsageError]) -> None:
    methods = ("state_dict", "load_state_dict")
    for has, lacks in (methods, methods[::-1]):
        if hasattr(value, has) and not hasattr(value, lacks):
            raise error(f"{what} has {has} but no {lacks}, so it would not be resumed. Add that.")


def resolve_device(given: Any, model: nn.Module, world: World) -> torch.device:
    accelerator = None if given is None else torch.accelerator.current_accelerator(True)
    if given is None:
        first = next(model.parameters(), next(model.buffers(), None))
        device = torch.device("cpu") if first is None else first.device
    elif isinstance(given, str) and given == "auto":
        device = accelerator or torch.device("cpu")
    else:
        try:
            device = torch.device(given)
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"device={given!r} is no torch device. Pass 'cpu', 'cuda', 'cuda:1' or 'auto'."
            ) from error
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if world.device is not None and world.device.type == device.type:
        return world.device
    if given is None:
        return device
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    if (device.index or 0) >= count:
        raise UsageError(
            f"device={given!r} is not available: torch {torch.__version__} finds {count} "
            f"{device.type} devices. Pass device='auto' to use an accelerator where there is one."
        )
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


def resolve_run_dir(given: Any, world: World) -> Path:
    """The folder for plugins. It is checked, but not made."""
    if given is None:
        # The suffix keeps apart runs that start in the same second.
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        return Path("runs", world.gather(name)[0])
    if not isinstance(given, (str, os.PathLike)):
        raise UsageError(f"run_dir={given!r} is not a path. Pass a string or a pathlib.Path.")
    path = Path(given).expanduser()
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if world.rank == 0 and not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        cause = "may not be written to" if nearest.is_dir() else "is not a folder"
        raise UsageError(
            f"run_dir={str(given)!r} cannot be used: {str(nearest)!r} {cause}. "
            "Pass a folder that you can write to."
        )
    return path
