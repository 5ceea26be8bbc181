"""Where a run computes and where it writes: the arguments `device` and `run_dir`."""

import os
import re
import time
from pathlib import Path

import torch
from torch import nn

from hookfit.values.errors import UsageError, warn
from hookfit.values.types import DeviceLike
from hookfit.values.world import World


def resolve_device(given: DeviceLike | None, model: nn.Module, world: World) -> torch.device:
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
        if given is not None and device.index not in (None, world.device.index):
            warn(
                f"device={given!r} is overruled: each process needs a device of its own, and this "
                f"one's is {world.device}. Pass device={device.type!r}."
            )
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


def resolve_run_dir(given: object, world: World) -> Path:
    """The folder for plugins. It is checked, but not created."""
    if given is None:
        # The suffix keeps apart runs that start in the same second.
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        return Path("runs", world.gather(name)[0])
    if not isinstance(given, (str, os.PathLike)):
        raise UsageError(f"run_dir={given!r} is not a path. Pass a string or a pathlib.Path.")
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(given)):  # Path() drops a second slash.
        raise UsageError(
            f"run_dir={str(given)!r} is a URL, and would become a local folder. "
            "Pass a local folder, and keep a copy at that URL with plugin('mirror', url=...), "
            "from hookfit-mirror. Or pass the path at which that storage is mounted."
        )
    path = Path(given).expanduser()
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if world.rank == 0 and not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        cause = "may not be written to" if nearest.is_dir() else "is not a folder"
        raise UsageError(
            f"run_dir={str(given)!r} cannot be used: {str(nearest)!r} {cause}. "
            "Pass a folder that you can write to."
        )
    return path
