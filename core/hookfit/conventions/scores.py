"""Deciding, once for a run, whether scores are logits or probabilities, and for one label or many.

A metric that decided this batch by batch would give another value at another batch size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit.conventions.accuracy import (
    count_few_right,
    count_right,
    count_right_classes,
    has_score_for_each_target,
)
from hookfit.conventions.counting import are_probabilities
from hookfit.conventions.losses import LossTraits
from hookfit.inspection.nodes import operation
from hookfit.report.terms import to_number
from hookfit.values.errors import UsageError, warn
from hookfit.values.output import Output
from hookfit.values.types import Number, Tree
from hookfit.values.world import World

_ADVICE = "Pass functools.partial(accuracy, threshold=0) for logits, or 0.5 for probabilities."
_RESHAPES = {"View", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "Clamp", "ToCopy"}
_MOST_HELD_BACK = 4096  # So many scores between 0 and 1 are taken to be probabilities.


class AccuracyRule:
    """How `accuracy` reads a prediction that has one score for each target value."""

    def __init__(self, traits: LossTraits) -> None:
        self._traits = traits
        self._threshold = traits.threshold
        self._of_classes: bool | None = False if traits.threshold is not None else None
        self._is_guess = False
        self._as_guessed: Tensor | bool = True  # Whether all batches have looked as the first did.
        self._mattered: Tensor | bool = False  # Whether a score has been between the thresholds.

    def count_right(self, output: Output) -> tuple[Number, Number]:
        """How many targets are predicted rightly, and how many count."""
        scores, target, ignored = output.prediction, output.target, self._traits.ignore_index
        if not isinstance(scores, Tensor):
            raise UsageError(
                f"accuracy needs a prediction that is a tensor, but got a {type(scores).__name__}. "
                "Have the model return its logits, or forward= an Output(loss, prediction, target)."
            )
        if output.class_dim in (None, 1, -1) and (few := count_few_right(scores, target, ignored)):
            return few
        with torch.no_grad():
            right, counted = self._count_right(output)
        return to_number(right), to_number(counted)

    def _count_right(self, output: Output) -> tuple[Tensor, Tensor]:
        scores, target, ignored = output.prediction, output.target, self._traits.ignore_index
        if not has_score_for_each_target(scores, target) or scores.is_meta:
            return count_right(scores, target, output.class_dim, ignored, self._threshold)
        dim = 1 if output.class_dim is None else output.class_dim
        if self._of_classes is None:
            self._decide(output, dim)
        scores = scores.reshape(target.shape)
        if self._is_guess and self._of_classes:
            self._as_guessed = self._as_guessed & are_probabilities(target, dim)
        elif self._is_guess:
            self._as_guessed = self._as_guessed & _within_0_and_1(scores)
            self._mattered = self._mattered | ((scores > 0) & (scores <= 0.5)).any()
        if self._of_classes:
            return count_right_classes(scores, target, dim)
        return count_right(scores, target, dim, ignored, self._threshold or 0.0)

    def _decide(self, output: Output, dim: int) -> None:
        target = output.target
        scores = output.prediction.detach().reshape(target.shape)
        soft = target.is_floating_point() and target.ndim > 1
        if soft and (self._traits.is_given_cross_entropy or are_probabilities(target, dim)):
            self._of_classes, self._is_guess = True, not self._traits.is_given_cross_entropy
            return
        self._of_classes = False
        if _within_0_and_1(scores):
            self._threshold = _threshold_from_graph(output.prediction)
            if self._threshold is None:
                self._threshold = _threshold_from_loss(output, scores)
            self._is_guess = self._threshold is None

    def review(self) -> None:
        """Warn once if the batches since the first one cast doubt on the decision."""
        if not self._is_guess:
            return
        if self._of_classes and not self._as_guessed:
            self._is_guess = False
            warn(
                "accuracy took the targets for class probabilities, as those of the first batch "
                f"add up to 1, but later ones do not. If each is a label of its own: {_ADVICE}"
            )
        elif not self._of_classes and (self._mattered or not self._as_guessed):
            self._is_guess = False
            if self._as_guessed:
                warn(f"accuracy took the scores for logits, but all lie between 0 and 1. {_ADVICE}")


def _within_0_and_1(scores: Tensor) -> Tensor:
    return ((scores >= 0) & (scores <= 1)).all()


def _threshold_from_graph(scores: Tensor) -> float | None:
    node = scores.grad_fn
    while node is not None and operation(node) in _RESHAPES:
        node = node.next_functions[0][0]
    if operation(node) in ("Sigmoid", "Softmax"):
        return 0.5
    return 0.0 if operation(node) in ("Addmm", "Mm", "Mv", "Convolution") else None


def _threshold_from_loss(output: Output, scores: Tensor) -> float | None:
    """The threshold of the binary cross-entropy, if any, that gives this batch's loss."""
    assert output.loss is not None
    target = output.target.float()
    if not _within_0_and_1(target):
        return None
    losses = {0.5: F.binary_cross_entropy, 0.0: F.binary_cross_entropy_with_logits}
    with torch.autocast(scores.device.type, enabled=False):
        for threshold, loss in losses.items():
            value = loss(scores.float(), target, reduction=output.reduction)
            if abs(value.item() - output.loss.item()) <= 1e-5 * value.item():
                return threshold
    return None


class Unambiguous:
    """Hands batches on to torchmetrics' classification metrics so that none is misread.

    They take a batch for logits only if it has a score outside 0 to 1. So batches with no such
    score are held back. If a later batch shows that the scores are logits, they are converted.
    """

    def __init__(self) -> None:
        self._are_logits: bool | None = None
        self._held: list[tuple[Tensor, Tree]] = []

    def add(self, scores: Tree, target: Tree) -> list[tuple[Tree, Tree]]:
        """The batches that can now be given to the metrics."""
        is_scores = isinstance(scores, Tensor) and scores.is_floating_point()
        if not is_scores or not isinstance(target, Tensor) or self._are_logits is False:
            return [(scores, target)]
        if not _within_0_and_1(scores):
            self._are_logits = True
            return [*self._release(), (scores, target)]
        self._held.append((scores.clone(), target.clone()))
        if self._are_logits is None:
            if sum(held.numel() for held, _ in self._held) < _MOST_HELD_BACK:
                return []
            self._are_logits = False
        return self._release()

    def finish(self, world: World) -> list[tuple[Tree, Tree]]:
        """The batches that are still held back. Every process must call this together."""
        self._are_logits = any(world.gather(self._are_logits))
        return self._release()

    def _release(self) -> list[tuple[Tree, Tree]]:
        held, self._held = self._held, []
        if not self._are_logits:
            return list(held)
        return [(x.sigmoid() if x.numel() == y.numel() else x.softmax(1), y) for x, y in held]
