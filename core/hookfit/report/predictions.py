"""Joining the predictions of many batches."""

from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor

from hookfit.tensors.trees import map_children
from hookfit.values.errors import UsageError
from hookfit.values.types import Tree


def concatenate(parts: list[Tree], *, top: bool = True) -> Tree:
    """Join tensors along dimension 0 and lists end to end, within any other containers."""
    first = parts[0]
    if first is None and not top:
        return None
    if isinstance(first, Tensor) and first.ndim:
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise UsageError(
                f"predict() cannot join samples of the shapes {sorted(shapes)[:3]}. Pad them to "
                "one shape, or have forward= return a list with an item for each sample."
            )
        return torch.cat(parts)
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if isinstance(first, (tuple, Mapping)) or hasattr(first, "__dataclass_fields__"):
        columns = [_children(part) for part in parts]
        place = count()

        def join(_: Tree) -> Tree:
            index = next(place)
            return concatenate([column[index] for column in columns], top=False)

        return map_children(first, join)
    found = "one number" if isinstance(first, Tensor) else f"a {type(first).__name__}"
    raise UsageError(
        f"predict() got {found} for a whole batch. Have forward= return a tensor or list with an "
        "entry for each sample, or Output(prediction=...)."
    )


def _children(value: Tree) -> list[Tree]:
    found: list[Tree] = []
    map_children(value, lambda child: found.append(child) or child)  # type: ignore[func-returns-value]
    return found
