"""The single numbers that go into running means."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from hookfit.values.errors import UsageError
from hookfit.values.types import Number

# One contribution to a running mean: the name, the value, how many items the value covers, and
# whether the value is the sum over those items (True) or their mean (False).
Term = tuple[str, Number, Number, bool]
TOKENS = "#tokens"  # The name of the term that counts the tokens which the loss has scored.


def to_number(value: Tensor) -> Number:
    """A float for a scalar on the CPU. On a device, a detached copy, so the host does not wait."""
    if value.is_cpu:
        return value.item()
    return value.detach().to(torch.float32 if value.is_mps else torch.float64, copy=True)


def scalar(value: Any, what: str) -> Number:
    """`value` as one number, or an error that names `what`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return to_number(value.reshape(()) if value.ndim else value)
    if not isinstance(value, (Tensor, str)):
        try:
            return float(value)
        except (TypeError, ValueError):
            pass
    shape = getattr(value, "shape", None)
    found = f"has shape {tuple(shape)}" if shape else f"is a {type(value).__name__}"
    raise UsageError(f"{what} {found}, but must be one number. Reduce it, as with .mean().")


def check_unused(name: str, metric_names: Collection[str], source: str) -> None:
    if name == "loss" or name in metric_names:
        raise UsageError(f"{source} uses {name!r}, as the loss or a metric does. Rename it.")
