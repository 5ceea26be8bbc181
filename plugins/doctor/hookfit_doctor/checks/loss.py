"""Checks of what the loss is given, and of its value."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit import Batch, to_device
from hookfit_doctor.batches import copied, tensors
from hookfit_doctor.exam import Exam
from hookfit_doctor.findings import CannotRun, check
from hookfit_doctor.tracing import LossCall, Pass

# Autograd nodes that only rearrange or convert values.
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "TBack"),
    *("Slice", "Select", "Index", "Clone", "ToCopy", "Alias"),
)
_MOST_VALUES = 2**22
_FEWEST_STEPS, _FEWEST_ITEMS = 100, 100


def loss_calls(seen: Pass) -> list[LossCall]:
    if not seen.losses:
        raise CannotRun("The loss calls none of torch's loss functions.")
    return seen.losses


@check(
    "probabilities-as-logits",
    fix="Remove the model's last softmax or sigmoid, and apply it only where you need "
    "probabilities. For nll_loss, use log_softmax.",
    at="start",
)
def probabilities_as_logits(exam: Exam) -> str | None:
    seen = exam.training_pass
    takers = ("logits", "log_probabilities", "binary_logits")
    for call in seen.losses:
        if call.kind in takers and call.prediction.requires_grad:
            made_by = _squashing_function(call.prediction)
            if made_by or (call.kind != "binary_logits" and _sums_to_one(call.prediction)):
                source = f"the output of a {made_by}" if made_by else "rows that sum to 1"
                wanted = "log-probabilities" if call.kind == "log_probabilities" else "logits"
                return f"{call.name} takes {wanted}, but it is given {source}."
    if any(_squashing_function(each) == "softmax" for each in seen.log_softmax_inputs):
        return "log_softmax takes logits, but it is given the output of a softmax."
    return None


def _squashing_function(values: Tensor) -> str | None:
    node: Any = values.grad_fn
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    name = "" if node is None else node.name().partition("Backward")[0].lower()
    return name if name in ("softmax", "sigmoid") else None


def _sums_to_one(values: Tensor) -> bool:
    if values.ndim < 2 or values.shape[1] < 2 or values.min() < 0:
        return False
    return bool(((values.detach().float().sum(1) - 1).abs() < 1e-3).all())


@check(
    "loss-broadcast",
    fix="Give the prediction and the target the same shape, as with prediction.squeeze(-1).",
    at="start",
)
def loss_broadcast(exam: Exam) -> str | None:
    seen = exam.training_pass
    pairs = [(each.prediction, each.target) for each in seen.losses if each.kind == "distance"]
    # In a loss that is written by hand, only an operand that comes from the batch is a target.
    given = [each.flatten() for each in tensors(seen.batch).values()]
    for learned, fixed in seen.outer_products:
        flat = fixed.flatten()
        if any(len(each) == len(flat) and torch.equal(each.to(flat), flat) for each in given):
            pairs.append((learned, fixed))
    for prediction, target in pairs:
        shape = torch.broadcast_shapes(prediction.shape, target.shape)
        if shape.numel() > max(prediction.numel(), target.numel()):
            return (
                f"A prediction of shape {tuple(prediction.shape)} and a target of shape "
                f"{tuple(target.shape)} broadcast to {tuple(shape)}, so each prediction is "
                "compared with other samples' targets."
            )
    return None


@check(
    "first-loss",
    fix="Initialize the last layer with smaller weights, and scale the inputs. For a regression, "
    "standardize the targets.",
    at="start",
)
def first_loss(exam: Exam) -> str | None:
    if exam.state.resumed:
        raise CannotRun("The run was resumed.")
    for call in loss_calls(exam.training_pass):
        scores, targets = _as_rows(call)
        if not call.prediction.requires_grad or len(scores) < 4:
            continue
        loss = _mean_loss(call.kind, scores, targets)
        if call.kind == "distance":
            chance = _mean_loss(call.kind, targets.mean(0).expand_as(targets), targets)
            is_far = chance > 0 and loss > 100 * max(chance, 1)
        else:
            chance = math.log(scores.shape[1] if _has_classes(call.kind) else 2)
            is_far = loss > 2 * chance + 2 and not _is_metric_learning(call, scores, targets)
        if is_far:
            what = "mean squared error" if call.kind == "distance" else call.name
            return f"The first {what} is {loss:.3g}, where a blind guess would get {chance:.3g}."
    return None


def _is_metric_learning(call: LossCall, scores: Tensor, targets: Tensor) -> bool:
    """Contrastive and margin losses start high on purpose."""
    shape = call.prediction.shape
    if len(shape) == 2 and shape[0] - shape[1] in (0, 1) and shape[0] > 2:
        is_pairing = call.target.ndim == 2 or len(call.target.unique()) == len(call.target)
        if is_pairing:
            return True
    if not _has_classes(call.kind):
        return False
    if call.target.ndim == 1 and not call.target.any():  # The positive pair comes first.
        return True
    # A margin is subtracted from the score of every sample's own class.
    own = ((scores - scores.mean(1, keepdim=True)) * targets).sum(1)
    return bool(
        own.mean() < -5 * own.std() / math.sqrt(len(own)) and (own < 0).float().mean() > 0.9
    )


@check(
    "no-learning",
    fix="Check that each input still has its own target, and try a learning rate ten times "
    "smaller or larger. A working model can fit a single batch.",
)
def no_learning(exam: Exam) -> str | None:
    state = exam.state
    if exam.moment == "start":
        batch = to_device(copied(exam.batch), torch.device("cpu"))
        exam.notes["no-learning"] = batch, _loss_on(exam, batch)
    is_early = not exam.has_ended and state.step < (state.total_steps or 0) / 10
    if state.step < _FEWEST_STEPS or exam.steps < _FEWEST_STEPS or is_early:
        raise CannotRun(f"It needs {_FEWEST_STEPS} steps, and a tenth of the run.")
    if len(state.optimizers) > 1:
        raise CannotRun("With several optimizers, the loss need not fall.")
    sets = [each.held for each in exam.val.values() if each.held]
    scores, targets, kind = [], [], "distance"
    for batch in sets[0] if sets else reversed(exam.train.held):
        first, *others = loss_calls(exam.run(batch, evaluating=True))
        if others:
            raise CannotRun("The loss has several terms.")
        rows, kind = _as_rows(first), first.kind
        scores.append(rows[0])
        targets.append(rows[1])
        if len(rows[0]) >= 16 and _association(*rows) > 4:
            return None
        if sum(each.numel() for each in scores) >= _MOST_VALUES:
            break
    if sum(map(len, scores)) < _FEWEST_ITEMS:
        raise CannotRun(f"It needs {_FEWEST_ITEMS} targets to compare with.")
    score, target = torch.cat(scores), torch.cat(targets)
    if not target.std(0).any():
        raise CannotRun("All the targets that were kept are the same.")
    mean = target.mean(0).expand_as(target)
    constant = mean if kind == "distance" else mean.clamp(1e-9, 1 - 1e-7)
    if kind != "distance":
        constant = constant.log() if _has_classes(kind) else constant.logit()
    loss, best = _mean_loss(kind, score, target), _mean_loss(kind, constant, target)
    # Training targets are memorized a little, even if they are random.
    if not loss >= 0.98 * best or _association(score, target) > (2 if sets else 4):
        return None
    first_batch, at_first = exam.notes["no-learning"]
    if 1.1 * best < _loss_on(exam, first_batch) < 0.999 * at_first:
        return None  # A slow run is still on its way to the best constant.
    return (
        f"On {len(target)} {'validation' if sets else 'training'} targets the loss is {loss:.3g}, "
        f"and the best constant gets {best:.3g}. The predictions are unrelated to the targets."
    )


def _loss_on(exam: Exam, batch: Batch) -> float:
    call = loss_calls(exam.run(batch, evaluating=True))[0]
    return _mean_loss(call.kind, *_as_rows(call))


def _association(scores: Tensor, targets: Tensor) -> float:
    """By how many standard errors the scores rise with their own targets."""
    products = ((scores - scores.mean(0)) * (targets - targets.mean(0))).sum(1)
    return float((products.mean() / products.std() * math.sqrt(len(products))).nan_to_num(0))


def _has_classes(kind: str) -> bool:
    return kind in ("logits", "log_probabilities")


def _as_rows(call: LossCall) -> tuple[Tensor, Tensor]:
    """Scores and targets of one shape, with a row for each item that counts."""
    scores, targets = call.prediction.detach(), call.target.detach()
    if not _has_classes(call.kind):
        if scores.numel() != targets.numel():
            raise CannotRun("The prediction and the target differ in size.")
        rows = len(scores) if scores.ndim else 1
        scores, targets = scores.reshape(rows, -1).float(), targets.reshape(rows, -1).float()
        return scores.logit(1e-7) if call.kind == "binary" else scores, targets
    class_dim = min(1, scores.ndim - 1)
    classes = scores.shape[class_dim]
    scores, most = scores.movedim(class_dim, -1).reshape(-1, classes), _MOST_VALUES // classes // 4
    if targets.is_floating_point():
        targets = targets.movedim(class_dim, -1).reshape(-1, classes)[:most]
        return scores[:most].float().log_softmax(1), targets.float()
    counted = (targets.flatten() != call.ignore_index).nonzero().flatten()
    counted = counted[:: len(counted) // most + 1]
    one_hot = F.one_hot(targets.flatten()[counted].long(), classes).float()
    return scores[counted].float().log_softmax(1).clamp(min=-1e30), one_hot


def _mean_loss(kind: str, scores: Tensor, targets: Tensor) -> float:
    if _has_classes(kind):
        return -(scores * targets).sum(1).mean().item()
    loss = F.mse_loss if kind == "distance" else F.binary_cross_entropy_with_logits
    return loss(scores, targets).item()
