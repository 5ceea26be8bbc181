"""How much a batch counts."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hookfit.conventions.labels import Labels
from hookfit.conventions.losses import IGNORED, LossTraits
from hookfit.engine.contracts import Size
from hookfit.report.terms import to_number
from hookfit.tensors.trees import leaves, to_device
from hookfit.values.errors import HookfitWarning, UsageError
from hookfit.values.types import Batch, Number, WeightFunction

_FEW_LABELS = 512  # Up to this many, a Python list counts labels faster than a tensor operation.
_INSPECTED_BATCHES = 8


class BatchCounter:
    """Counts samples and loss items before the batch moves to the device.

    Args:
        weight: The caller's `weight=`.
        own_forward: Whether the caller gave `forward=`, so that the loss is unknown.
        predicting: Whether there is no loss, so that only samples are counted.
    """

    def __init__(
        self,
        traits: LossTraits,
        labels: Labels,
        weight: WeightFunction | None,
        own_forward: bool,
        predicting: bool,
    ) -> None:
        self._traits, self._weight, self._own_forward = traits, weight, own_forward
        self._labels, self._predicting = labels, predicting
        self._to_inspect = _INSPECTED_BATCHES
        self._counts_labels = (
            traits.cross_entropy
            and not (predicting or own_forward or weight or traits.reduction == "none")
            and traits.option("weight", None) is None
        )

    def size_of(self, batch: Batch) -> Size:
        # A fast path for the usual classifier's batch, with as few calls into torch as possible.
        if self._counts_labels and type(batch) in (list, tuple) and len(batch) == 2:
            target = batch[1]
            if type(target) is Tensor and target.is_cpu and target.numel() <= _FEW_LABELS:
                labels = target.tolist()
                if type(labels) is list and labels and type(labels[0]) is int:
                    count = len(labels) - labels.count(self._traits.ignore_index)
                    return Size(len(labels), count, count)
        if self._predicting:
            return Size(count_samples(batch, warn=False), 1, 1)
        return self._size_of_any(batch)

    def _size_of_any(self, batch: Batch) -> Size:
        traits, mapping = self._traits, isinstance(batch, Mapping)
        is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
        target = batch.get("labels") if mapping else batch[1] if is_pair else None
        target = target if isinstance(target, Tensor) and target.ndim else None
        if target is None or self._own_forward:
            samples = count_samples(batch, warn=self._weight is None)
        else:
            samples = target.shape[0]
        if self._weight is not None:
            weight = self._own_weight(batch)
            return Size(samples, weight, weight)
        guess = Size(samples, samples, samples, is_guess=True)
        if target is None:
            return guess

        known = not self._own_forward and (mapping or traits.cross_entropy)
        if known and traits.is_default and not mapping and self._may_inspect(target):
            _check_default_targets(target)
        if not known or (mapping and target.is_floating_point()):
            return guess
        if target.is_floating_point():  # Class probabilities: a mean over all but dimension 1.
            items = samples * target.shape[2:].numel()
            return Size(samples, items, items)
        counted = self._labels.counted(target) if mapping else target
        if mapping and isinstance(batch.get("shift_labels"), Tensor):
            counted = batch["shift_labels"]  # A model that is given these leaves `labels` aside.
        if counted is None:
            return Size(samples, samples, samples)
        return Size(samples, *self._count(counted.long()))

    def count_labels(self, batch: Batch) -> Number | None:
        """How many integer labels of a mapping a model's own loss is a mean over, if any."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        counted = batch.get("shift_labels", self._labels.counted(labels))
        return None if counted is None else count_targets(counted, IGNORED)

    def _may_inspect(self, tensor: Tensor) -> bool:
        """Look at the first few batches; on a device, where looking means waiting, at only one."""
        if not self._to_inspect or tensor.is_meta:
            return False
        self._to_inspect = self._to_inspect - 1 if tensor.is_cpu else 0
        return True

    def _own_weight(self, batch: Batch) -> Number:
        assert self._weight is not None
        weight = self._weight(batch)
        if not isinstance(weight, Tensor) or weight.is_cpu or weight.numel() != 1:
            return _checked_weight(weight)
        if self._may_inspect(weight):
            _checked_weight(weight)
        return to_number(weight.reshape(()))

    def _count(self, target: Tensor) -> tuple[Number, Number]:
        traits = self._traits
        count = count_targets(target, traits.ignore_index)
        if traits.reduction == "none":
            return target.numel(), count
        class_weights = traits.option("weight", None) if traits.cross_entropy else None
        if class_weights is None:
            return count, count
        return count_targets(target, traits.ignore_index, class_weights), count


def count_targets(target: Tensor, ignored: int, class_weights: Tensor | None = None) -> Number:
    """What torch's cross-entropy divides by, for these class indices."""
    if class_weights is None:
        if target.is_cpu and target.ndim == 1 and len(target) <= _FEW_LABELS:
            return len(target) - target.tolist().count(ignored)
        return to_number((target != ignored).sum())
    target = to_device(target.long(), class_weights.device)
    # An index out of range is left for the loss to report.
    picked = class_weights[target.clamp(0, len(class_weights) - 1)]
    return to_number((picked * (target != ignored)).sum())


def _check_default_targets(target: Tensor) -> None:
    if target.is_floating_point() and not are_probabilities(target, 1):
        raise UsageError(
            f"The default loss is cross-entropy, but these {target.dtype} targets of shape "
            f"{tuple(target.shape)} are neither class indices nor class probabilities. Pass "
            "loss=, such as F.mse_loss for regression, or convert labels with .long()."
        )


def are_probabilities(target: Tensor, dim: int) -> Tensor | bool:
    """Whether there are several classes along `dim`, whose shares add up to one."""
    if target.ndim < 2 or target.shape[dim] < 2:
        return False
    return ((target.sum(dim) - 1).abs() < 0.02).all() & (target >= 0).all()


def _checked_weight(weight: Number) -> float:
    try:
        if 0 <= (number := float(weight)) < float("inf"):
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(
        f"weight= returned {weight!r}. Return one number, 0 or more: "
        "how many items this batch's loss is a mean over."
    )


def _own_count(batch: Batch) -> int | None:
    """The count of a batch whose first part has the rows of all its samples one after another."""
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, (Mapping, tuple, list)) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if (count := _own_count(first)) is not None:
            return count
    graphs = (
        None
        if isinstance(batch, (Tensor, dict, tuple, list))
        else getattr(batch, "num_graphs", None)
    )
    return graphs if isinstance(graphs, int) else None


def _are_batches(parts: Iterable[Sequence[Batch]]) -> bool:
    """Whether each part is a batch such as `(x, y)`, and not a list with an entry for each sample.

    The tensors of a batch have equally many rows, and differ in their other dimensions or dtype.
    """
    for part in parts:
        tensors = [leaf for leaf in leaves(part) if isinstance(leaf, Tensor) and leaf.ndim]
        if len({len(tensor) for tensor in tensors}) != 1:
            return False
    kinds = (
        {(t.shape[1:], t.dtype) for t in leaves(part) if isinstance(t, Tensor)} for part in parts
    )
    return all(len(found) > 1 for found in kinds)


def count_samples(batch: Batch, *, warn: bool = False) -> int:
    """The first dimension of the first tensor or array, else the length of the first list.

    Packed sequences count as sequences, and a batch with `num_graphs` as graphs.
    """
    head = batch[0] if type(batch) in (tuple, list) and batch else batch
    if type(head) is Tensor and head.ndim:
        return head.shape[0]
    if (count := _own_count(batch)) is not None:
        return count
    values = (
        inner for leaf in leaves(batch) for inner in (leaf, *leaves(getattr(leaf, "__dict__", ())))
    )
    rows = (int(shape[0]) for value in values if (shape := getattr(value, "shape", None)))
    first = next(rows, None)
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, (Mapping, tuple, list)) and all(
        isinstance(p, (tuple, list)) for p in parts
    ):
        # Detection models take lists with one entry for each sample. Count those entries, unless
        # all tensors have the same first dimension.
        lengths = set(map(len, parts))
        if len(lengths) == 1 and any(other != first for other in rows) and not _are_batches(parts):
            return lengths.pop()
    if first is not None:
        return first
    while isinstance(batch, (Mapping, tuple, list)) and batch:
        inner = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
        if not isinstance(batch, Mapping) and not isinstance(inner, (tuple, list)):
            return len(batch)
        batch = inner
    if warn and batch is not None:
        warnings.warn(
            "A batch holds no tensor or list to count its samples by, so each batch weighs the "
            "same. If they differ in size, pass weight=lambda batch: <its number of items>.",
            HookfitWarning,
            stacklevel=2,
        )
    return 1
