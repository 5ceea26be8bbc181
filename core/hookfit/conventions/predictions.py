"""Joining the predictions of many batches."""

from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from hookfit.tensors.trees import leaves, map_children
from hookfit.values.errors import UsageError
from hookfit.values.types import Tree


def concatenate(
    parts: list[Tree], samples: list[int], pad_value: float, *, top: bool = True
) -> Tree:
    """Join tensors along dimension 0 and lists of samples end to end, within any other containers.

    Args:
        samples: How many samples each part stands for.
    """
    first = parts[0]
    if first is None and not top:
        return None
    if isinstance(first, Tensor) and first.ndim:
        return _join_tensors(parts, samples, pad_value)
    if isinstance(first, PackedSequence):
        sequences = [sequence for part in parts for sequence in unpack_sequence(part)]
        return pack_sequence(sequences, enforce_sorted=False)
    if isinstance(first, list) and not _are_heads(parts, samples):
        return [item for part in parts for item in part]
    if isinstance(first, (list, tuple, Mapping)) or hasattr(first, "__dataclass_fields__"):
        columns = [_children(part) for part in parts]
        place = count()

        def join(_: Tree) -> Tree:
            index = next(place)
            return concatenate([column[index] for column in columns], samples, pad_value, top=False)

        return map_children(first, join)
    found = "one number" if isinstance(first, Tensor) else f"a {type(first).__name__}"
    raise UsageError(
        f"predict() got {found} for a whole batch. Have forward= return a tensor or list with an "
        "entry for each sample, or Output(prediction=...)."
    )


def _are_heads(parts: list[list[Tree]], samples: list[int]) -> bool:
    """Whether each list has a fixed number of outputs, each with a row for each sample."""
    shapes = [[getattr(leaf, "shape", ()) for leaf in leaves(part)] for part in parts]
    has_rows = all(
        found and all(shape[:1] == (count,) for shape in found)
        for found, count in zip(shapes, samples, strict=True)
    )
    if not has_rows or len(set(map(len, parts))) > 1:
        return False
    # If there are as many outputs as samples, heads differ in shape, and alike in every batch.
    further = {tuple(shape[1:] for shape in found) for found in shapes}
    is_square = list(map(len, parts)) == samples
    return not is_square or (len(further) == 1 and len(set(further.pop())) > 1)


def _join_tensors(parts: list[Tensor], samples: list[int], pad_value: float) -> Tensor:
    """Concatenate, padding each further dimension at its end to the longest."""
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) == 1:
        return torch.cat(parts)
    # Padding would hide the mistake in a tensor whose rows are not the samples.
    if len(set(map(len, shapes))) > 1 or list(map(len, parts)) != samples:
        raise UsageError(
            f"predict() cannot join samples of the shapes {sorted(shapes)[:3]}. Pad them to one "
            "shape, put the samples in the first dimension, or have forward= return a list with "
            "an item for each sample."
        )
    first = parts[0]
    fill = pad_value if first.dtype.is_signed or pad_value >= 0 else 0
    joined = first.new_full((sum(samples), *map(max, zip(*shapes, strict=True))), fill)
    for rows, part in zip(joined.split(samples), parts, strict=True):
        rows[tuple(map(slice, part.shape))] = part
    return joined


def _children(value: Tree) -> list[Tree]:
    found: list[Tree] = []
    map_children(value, lambda child: found.append(child) or child)  # type: ignore[func-returns-value]
    return found
