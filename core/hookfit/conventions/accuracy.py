"""The one metric that the core brings."""

import operator

import torch
from torch import Tensor

from hookfit.conventions.counting import are_probabilities
from hookfit.conventions.losses import IGNORED
from hookfit.values.errors import UsageError

_FEW_LABELS = 256  # Up to this many, Python compares labels faster than tensor operations do.


def accuracy(
    prediction: Tensor,
    target: Tensor,
    *,
    class_dim: int | None = None,
    ignore_index: int = IGNORED,
    threshold: float | None = None,
) -> Tensor:
    """The share of targets that the prediction gets right.

    As a metric of `fit` or `evaluate`, it takes its options from the loss, and decides once for
    the run what the scores are.

    Args:
        prediction: Class scores, shaped (N, C), (N, T, C) or (N, C, ...); one score for each
            binary target; or class indices.
        target: Class indices, binary targets, or class probabilities shaped like the prediction.
        class_dim: The dimension that holds the classes, where the shapes do not tell.
        ignore_index: Targets with this value do not count.
        threshold: Says that the targets are binary, and that a score above it means yes. Without
            it, such scores are taken as logits.

    Example:
        fit(model, data, metrics={"acc": accuracy})
    """
    right, counted = count_right(prediction, target, class_dim, ignore_index, threshold)
    return right / counted.clamp(min=1)


def count_right(
    prediction: Tensor, target: Tensor, class_dim: int | None, ignored: int, threshold: float | None
) -> tuple[Tensor, Tensor]:
    """How many targets are predicted rightly, and how many count."""
    scores, labels = prediction.shape, target.shape
    if scores.numel() == labels.numel():
        prediction = prediction.reshape(labels)
        if not prediction.is_floating_point():
            return _tally(prediction, target, ignored)
        binary = _tally(prediction > (threshold or 0), target, ignored)
        dim = 1 if class_dim is None else class_dim
        if threshold is not None or not target.is_floating_point():
            return binary
        if (soft := are_probabilities(target, dim)) is False:
            return binary
        classes = count_right_classes(prediction, target, dim)
        # Choose on the device, so that the host does not wait for it.
        return torch.where(soft, classes[0], binary[0]), torch.where(soft, classes[1], binary[1])  # type: ignore[arg-type]
    dims = {1, len(scores) - 1} if class_dim is None else {class_dim % len(scores)}
    fitting = [dim for dim in dims if scores[:dim] + scores[dim + 1 :] == labels]
    if len(fitting) != 1:
        raise UsageError(
            f"accuracy cannot tell the classes in a prediction of shape {tuple(scores)} from "
            f"a target of shape {tuple(labels)}. The target needs one dimension fewer; if two "
            "fit, name it with Output(class_dim=) or functools.partial(accuracy, class_dim=)."
        )
    if type(prediction) is not Tensor and prediction.is_cpu:
        # Such logits may not be computed yet, and then only the rows that are asked for will be.
        counted = target != ignored
        if counted.any():
            return _tally(
                prediction.movedim(fitting[0], -1)[counted].argmax(-1), target[counted], ignored
            )
    return _tally(prediction.argmax(fitting[0]), target, ignored)


def count_few_right(prediction: Tensor, target: Tensor, ignored: int) -> tuple[int, int] | None:
    """`count_right` for the usual classifier's small batch on the CPU. None for any other."""
    if type(target) is not Tensor or target.dtype is not torch.int64 or not target.is_cpu:
        return None
    shape = prediction.shape
    if len(shape) != 2 or shape[:1] != target.shape or shape[0] > _FEW_LABELS or shape[1] < 2:
        return None
    labels = target.tolist()
    if ignored in labels or not prediction.is_cpu:
        return None
    return sum(map(operator.eq, prediction.argmax(1).tolist(), labels)), len(labels)


def has_score_for_each_target(prediction: Tensor, target: Tensor) -> bool:
    return prediction.numel() == target.numel() > 0 and prediction.is_floating_point()


def count_right_classes(prediction: Tensor, target: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`count_right` for targets that are class probabilities."""
    return _tally(prediction.argmax(dim), target.argmax(dim), IGNORED)


def _tally(answers: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    target = (target.round() if target.is_floating_point() else target).long()
    counted = target != ignored
    return ((answers == target) & counted).sum(), counted.sum()
