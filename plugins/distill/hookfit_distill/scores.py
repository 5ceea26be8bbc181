"""Telling from the first batch whether predictions are logits, where the loss does not say."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit import Output

_RESHAPES = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "Clamp", "ToCopy")


def observe_scores(prediction: Tensor, output: Output) -> Literal["probabilities", "binary"] | None:
    """Whether the scores are "probabilities" or "binary" logits. None if nothing shows either.

    The evidence is what `accuracy` uses: the operation that made the scores, and the binary
    cross-entropy that equals the batch's loss. This reads from the device.
    """
    node = prediction.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(("SigmoidBackward", "SoftmaxBackward")):
        return "probabilities"

    target, loss = output.target, output.loss
    if loss is None or not isinstance(target, Tensor) or target.numel() != prediction.numel():
        return None
    scores, target = prediction.detach().float(), target.reshape(prediction.shape).float()
    if not _within_0_and_1(target):
        return None
    with torch.autocast(scores.device.type, enabled=False):
        as_logits = F.binary_cross_entropy_with_logits(scores, target, reduction=output.reduction)
        if _matches(as_logits, loss):
            return "binary"
        if _within_0_and_1(scores):
            as_probabilities = F.binary_cross_entropy(scores, target, reduction=output.reduction)
            if _matches(as_probabilities, loss):
                return "probabilities"
    return None


def _within_0_and_1(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _matches(computed: Tensor, loss: Tensor) -> bool:
    tolerance = max(1e-5, torch.finfo(loss.dtype).eps)
    return abs(computed.item() - loss.item()) <= tolerance * computed.item()
