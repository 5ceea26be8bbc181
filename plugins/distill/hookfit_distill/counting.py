"""What each position of a batch counts for.

The engine weighs a micro-batch by the denominator of the task's loss. A part that is added to that
loss is the same however the batch is split only if it is a mean over the same items.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit import UsageError
from hookfit_distill.task import Task


class Counting:
    """The items that the task's loss is a mean over.

    Args:
        rows: The prediction, with its classes last.
        mask: The attention mask that belongs to the prediction, if there is one.
        summed: Whether the task's loss is a sum.
        shifted: Whether the prediction lacks the last position of the input.
    """

    def __init__(
        self,
        rows: Tensor,
        target: Any,
        task: Task,
        mask: Tensor | None = None,
        summed: bool = False,
        shifted: bool = False,
    ) -> None:
        positions, self._shifted = rows.shape[:-1], shifted
        dtype = torch.promote_types(rows.dtype, torch.float32)
        self.labelled = holds_indices(target) and target.shape[:1] == positions[:1]
        self.labelled &= task.kind not in ("binary", "values")
        if self.labelled:
            weights = (target.long() != task.ignore_index).to(dtype)
            if task.class_weights is not None:
                indices = target.long().clamp(0, len(task.class_weights) - 1)
                weights = weights * task.class_weights.to(weights)[indices]
            total = target.numel() if task.counts_ignored else _nonzero(weights.sum())
        else:
            weights, total = _masked(rows.new_ones(positions, dtype=dtype), mask), positions[0]
            weights = weights if summed else _within_samples(weights)
        self._shares: Tensor = weights if summed else weights / total

    def or_zero(self, loss: Tensor) -> Tensor:
        """The task's loss, with 0 for the NaN that it is when every target is padding."""
        return loss.where(self._shares.any(), 0) if self.labelled else loss

    def shares(self, positions: torch.Size, mask: Tensor | None, aligned: bool = True) -> Tensor:
        """What to multiply a value at each of `positions` by, before summing them.

        Positions that are not those of the targets divide their sample's share among them.
        """
        own = self._shares
        if aligned and positions == own.shape:
            return own
        if aligned and self._shifted and positions == (len(own), own.shape[-1] + 1):
            return F.pad(own, (0, 1))
        if positions[0] != len(own):
            return (own.sum() / positions.numel()).expand(positions)
        of_samples = _sample_totals(own)
        inside = _within_samples(_masked(own.new_ones(positions), mask))
        return inside * _trailing(of_samples, len(positions))


def holds_indices(target: Any) -> bool:
    if not isinstance(target, Tensor):
        return False
    return not (target.is_floating_point() or target.dtype == torch.bool)


def _masked(weights: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or weights.shape[:2] != mask.shape:
        return weights
    return weights * _trailing(mask, weights.ndim)


def _within_samples(weights: Tensor) -> Tensor:
    totals = _nonzero(_sample_totals(weights))
    return weights / _trailing(totals, weights.ndim)


def _sample_totals(weights: Tensor) -> Tensor:
    return weights if weights.ndim == 1 else weights.flatten(1).sum(1)


def _trailing(tensor: Tensor, ndim: int) -> Tensor:
    return tensor.reshape(*tensor.shape, *[1] * (ndim - tensor.ndim))


def _nonzero(total: Tensor) -> Tensor:
    return total.where(total > 0, 1)


def find_class_dim(
    shape: torch.Size, target: Any, mask: Tensor | None, given: int | None, elementwise: bool
) -> int | None:
    """Which dimension of a prediction holds the classes. None where it has one value a position."""
    ndim = len(shape)
    if ndim < 2 or (elementwise and mask is not None and mask.shape == shape):
        return None
    if given is not None:
        if not -ndim <= given < ndim:
            raise UsageError(
                f"class_dim={given} is not a dimension of a prediction shaped {tuple(shape)}. "
                "Use 1 for (N, C, ...) and -1 for (N, ..., C)."
            )
        return given % ndim
    positions = target.shape if holds_indices(target) else None if mask is None else mask.shape
    fitting = [dim for dim in (1, ndim - 1) if shape[:dim] + shape[dim + 1 :] == positions]
    if len(fitting) == 1:
        return fitting[0]
    if ndim != 3:
        return 1
    if elementwise and not fitting:
        return 2
    raise UsageError(
        f"The classes of a prediction shaped {tuple(shape)} could be in dimension 1 or 2. "
        "Pass class_dim=-1 for (N, T, C), or class_dim=1 for (N, C, L)."
    )


def classes_last(prediction: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return prediction.reshape(-1, 1) if prediction.ndim < 2 else prediction.unsqueeze(-1)
    return prediction if dim == prediction.ndim - 1 else prediction.movedim(dim, -1)
