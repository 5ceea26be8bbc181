"""The positions of a prediction: which dimension holds the classes, and what each position weighs.

The engine weighs a micro-batch by the denominator of the task's loss. So a term that is added to
that loss must be a mean over the same items, or the update would depend on how the batch is split.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit import UsageError
from hookfit_distill.task import Task


class PositionWeights:
    """The share that each position has in the task's loss. Padding has a share of 0.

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
            total = target.numel() if task.counts_ignored else _one_if_zero(weights.sum())
        else:
            weights, total = _masked(rows.new_ones(positions, dtype=dtype), mask), positions[0]
            weights = weights if summed else _normalized_per_sample(weights)
        self._shares: Tensor = weights if summed else weights / total

    def zero_if_all_padding(self, loss: Tensor) -> Tensor:
        """The task's loss, or 0 if every target is padding, where torch gives NaN."""
        return loss.where(self._shares.any(), 0) if self.labelled else loss

    def shares(self, positions: torch.Size, mask: Tensor | None, aligned: bool = True) -> Tensor:
        """A factor for each position of a tensor whose leading dimensions are `positions`.

        If these are not the targets' positions (an encoder's, say), each sample's share is divided
        evenly among its unmasked positions. `aligned=False` forces that, even if the shapes agree.
        """
        own = self._shares
        if aligned and positions == own.shape:
            return own
        if aligned and self._shifted and positions == (len(own), own.shape[-1] + 1):
            return F.pad(own, (0, 1))
        if positions[0] != len(own):
            return (own.sum() / positions.numel()).expand(positions)
        of_samples = _sample_totals(own)
        inside = _normalized_per_sample(_masked(own.new_ones(positions), mask))
        return inside * _unsqueeze_to(of_samples, len(positions))


def holds_indices(target: object) -> bool:
    if not isinstance(target, Tensor):
        return False
    return not (target.is_floating_point() or target.dtype == torch.bool)


def _masked(weights: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or weights.shape[:2] != mask.shape:
        return weights
    return weights * _unsqueeze_to(mask, weights.ndim)


def _normalized_per_sample(weights: Tensor) -> Tensor:
    totals = _one_if_zero(_sample_totals(weights))
    return weights / _unsqueeze_to(totals, weights.ndim)


def _sample_totals(weights: Tensor) -> Tensor:
    return weights if weights.ndim == 1 else weights.flatten(1).sum(1)


def _unsqueeze_to(tensor: Tensor, ndim: int) -> Tensor:
    return tensor.reshape(*tensor.shape, *[1] * (ndim - tensor.ndim))


def _one_if_zero(total: Tensor) -> Tensor:
    return total.where(total > 0, 1)


def find_class_dim(
    shape: torch.Size, target: Any, mask: Tensor | None, given: int | None, elementwise: bool
) -> int | None:
    """The dimension that holds the classes, or None if there is one value for each position."""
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


def first_classes(logits: Tensor, classes: int | None, dim: int | None, owner: str) -> Tensor:
    """`logits` without the classes that only pad a vocabulary."""
    if classes is None:
        return logits
    if dim is None or dim >= logits.ndim or logits.shape[dim] < classes:
        raise UsageError(
            f"{owner} predicts a tensor shaped {tuple(logits.shape)}, which has fewer than "
            f"classes={classes}. Pass the number that both models have, such as len(tokenizer)."
        )
    return logits if logits.shape[dim] == classes else logits.narrow(dim, 0, classes)
