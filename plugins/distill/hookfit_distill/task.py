"""What the run's loss function and its batches tell about the task."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hookfit import Batch

IGNORED = -100

_KINDS: dict[str, tuple[tuple[type, ...], tuple[Any, ...]]] = {
    "classes": ((nn.CrossEntropyLoss, nn.NLLLoss), (F.cross_entropy, F.nll_loss)),
    "binary": ((nn.BCEWithLogitsLoss,), (F.binary_cross_entropy_with_logits,)),
    "values": (
        (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss),
        (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy),
    ),
}


@dataclass(frozen=True)
class Task:
    """The options of the task's loss that decide what it is a mean over.

    Attributes:
        kind: What the loss takes a prediction for: logits of "classes", "binary" logits, or
            "values" that are no logits. None where it is not one of torch's own.
        counts_ignored: Whether ignored targets are in the denominator, as with reduction="none".
    """

    kind: str | None = None
    ignore_index: int = IGNORED
    class_weights: Tensor | None = None
    counts_ignored: bool = False


def read_task(loss: Any) -> Task:
    partial = isinstance(loss, functools.partial)
    function = loss.func if partial else loss
    option = loss.keywords.get if partial else functools.partial(getattr, loss)
    kinds = (
        kind
        for kind, (classes, functions) in _KINDS.items()
        if isinstance(function, classes) or function in functions
    )
    kind, ignore_index = next(kinds, None), option("ignore_index", IGNORED)
    if kind != "classes":
        return Task(kind, ignore_index)
    return Task(kind, ignore_index, option("weight", None), option("reduction", "") == "none")


def is_encoder_decoder(model: nn.Module) -> bool:
    configs = (getattr(part, "config", None) for part in model.modules())
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def predicts_next_token(model: nn.Module) -> bool:
    """Whether it is a decoder-only language model of Transformers."""
    return bool(getattr(model, "can_generate", bool)()) and not is_encoder_decoder(model)


def is_labelled_with_its_input(batch: Batch, target: object) -> bool:
    """Whether each target that counts is the input token at its own position."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not (isinstance(tokens, Tensor) and isinstance(target, Tensor)):
        return False
    if tokens.shape != target.shape:
        return False
    counted = target != IGNORED
    return bool(counted.any() & ((tokens == target) | ~counted).all())


def attention_mask(batch: Batch, name: str = "attention_mask") -> Tensor | None:
    """The (N, T) mask of a mapping, or of a mapping that is the `x` of `(x, y)`."""
    inputs = batch[0] if isinstance(batch, (tuple, list)) and batch else batch
    mask = inputs.get(name) if isinstance(inputs, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def is_shifted(batch: Batch, target: object) -> bool:
    """Whether the engine cut the last position off the prediction, as it does for a decoder."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or not isinstance(target, Tensor) or target.ndim != 2:
        return False
    return labels.shape == (target.shape[0], target.shape[1] + 1)
