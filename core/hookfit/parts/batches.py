"""Reading a batch: how it goes through the model, and how much it weighs."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hookfit.parts.trees import leaves, map_tensors
from hookfit.values.errors import HookfitWarning, UsageError
from hookfit.values.output import Output

IGNORED = -100

# A tensor where reading the number would make the host wait for the device.
Number = float | Tensor
# Samples; the items that the loss is a mean over; the items that a metric is a mean over.
Size = tuple[int, Number, Number]


class Objective:
    """The `loss`, `forward` and `weight` arguments, as one forward pass and one way to weigh."""

    def __init__(
        self, model: nn.Module, loss: Any, forward: Any, weight: Any, *, predicting: bool = False
    ) -> None:
        self.own_loss, self.own_forward, self.own_weight = loss, forward, weight
        self.loss = None if forward is not None else F.cross_entropy if loss is None else loss
        self.predicting = predicting
        self.forward: Callable[[nn.Module, Any], Output]
        self.forward = self._read_batch if forward is None else self._call_forward

        partial = isinstance(loss, functools.partial)
        function = loss.func if partial else self.loss
        self._option = loss.keywords.get if partial else functools.partial(getattr, loss)
        self.cross_entropy = function in (F.cross_entropy, F.nll_loss) or isinstance(
            function, (nn.CrossEntropyLoss, nn.NLLLoss)
        )
        self.ignore_index: int = self._option("ignore_index", IGNORED)
        self._reduction = self._option("reduction", "mean")
        self._encoder_decoder = any(
            getattr(getattr(part, "config", None), "is_encoder_decoder", False)
            for part in model.modules()
        )
        self._shifted = not self._encoder_decoder and any(map(_generates_text, model.modules()))

    def _call_forward(self, model: nn.Module, batch: Any) -> Output:
        result = self.own_forward(model, batch)
        if isinstance(result, Output):
            return reduced(result)
        return Output(prediction=result) if self.predicting else reduced(result)

    def _read_batch(self, model: nn.Module, batch: Any) -> Output:
        if isinstance(batch, (tuple, list)):
            if len(batch) not in (1, 2):
                raise unreadable(batch)
            inputs, target = batch if len(batch) == 2 else (batch[0], None)
        elif isinstance(batch, Mapping):
            return self._read_mapping(model, batch)
        elif isinstance(batch, Tensor):
            inputs, target = batch, None
        else:
            raise unreadable(batch)

        if isinstance(inputs, (Tensor, nn.utils.rnn.PackedSequence)):
            prediction = model(inputs)
        elif isinstance(inputs, Mapping):
            prediction = model(**inputs)
        else:
            prediction = model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)
        if self.cross_entropy and not isinstance(prediction, Tensor):
            prediction = getattr(prediction, "logits", prediction)
        if target is None or self.predicting:
            return Output(None, prediction, target)
        loss = self.loss(prediction, target)  # type: ignore[misc]
        return self._output(loss, prediction, target, 1 if self.cross_entropy else None)

    def _read_mapping(self, model: nn.Module, batch: Mapping[str, Any]) -> Output:
        target = batch.get("labels")
        if self.own_loss is not None and not self._encoder_decoder:
            batch = {key: value for key, value in batch.items() if key != "labels"}
        result = model(**batch)
        read = result.get if isinstance(result, Mapping) else functools.partial(getattr, result)
        loss, prediction = read("loss", None), read("logits", result)
        if self.predicting:
            return Output(None, prediction, target)
        if self._shifted and target is not None:
            prediction, target = prediction[..., :-1, :], target[..., 1:]
        # Logits of four dimensions are images, whose classes come first.
        class_dim = -1 if prediction is not result and getattr(prediction, "ndim", 4) < 4 else None
        if self.own_loss is None or target is None:
            return reduced(Output(loss, prediction, target, class_dim=class_dim))
        if self.cross_entropy and prediction.shape[:-1] == target.shape:
            loss = self.own_loss(prediction.flatten(0, -2), target.flatten())
        else:
            loss = self.own_loss(prediction, target)
        return self._output(loss, prediction, target, class_dim)

    def _output(self, loss: Any, prediction: Any, target: Any, class_dim: int | None) -> Output:
        summed = self._reduction == "sum"
        output = Output(loss, prediction, target, None, "sum" if summed else "mean", class_dim)
        return output if type(loss) is Tensor and not loss.ndim else reduced(output)

    def weigh(self, batch: Any) -> Size:
        """The size of a batch, read where the loader left it."""
        if self.predicting:
            return 1, 1, 1
        target = None
        if self.own_forward is None:
            if isinstance(batch, (tuple, list)):
                target = batch[1] if len(batch) == 2 else None
            elif isinstance(batch, Mapping):
                target = batch.get("labels")
        if isinstance(target, Tensor) and target.ndim:
            samples = target.shape[0]
        else:
            samples, target = count_samples(batch, warn=self.own_weight is None), None
        if self.own_weight is not None:
            weight = _checked_weight(self.own_weight(batch))
            return samples, weight, weight
        if target is None or not self.cross_entropy:
            return samples, samples, samples

        mapping = not isinstance(batch, (tuple, list))
        if target.is_floating_point():  # Class probabilities: a mean over all but dimension 1.
            items = samples if mapping else samples * target.shape[2:].numel()
            return samples, items, items
        if mapping and self._shifted:
            target = target[..., 1:]
        return samples, *self._count_targets(target)

    def _count_targets(self, target: Tensor) -> tuple[Number, Number]:
        count: Number
        if target.is_cpu and target.ndim == 1 and target.shape[0] <= 512:
            labels = target.tolist()  # Several times faster than a tensor operation at this size.
            count = len(labels) - labels.count(self.ignore_index)
        else:
            count = to_number((target != self.ignore_index).sum())
        if self._reduction == "none":
            return target.numel(), count
        class_weights = None if self.own_loss is None else self._option("weight", None)
        if class_weights is None:
            return count, count
        target = target.to(class_weights.device, non_blocking=target.is_cpu).long()
        # An index out of range is left for the loss to report.
        picked = class_weights[target.clamp(0, len(class_weights) - 1)]
        return to_number((picked * (target != self.ignore_index)).sum()), count


def _generates_text(module: nn.Module) -> bool:
    if type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return True
    return bool(getattr(type(module), "can_generate", lambda: False)())


def _checked_weight(weight: Any) -> float:
    try:
        if 0 <= (number := float(weight)) < float("inf"):
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(
        f"weight= returned {weight!r}. Return one number, 0 or more: "
        "how many items this batch's loss is a mean over."
    )


def to_number(value: Tensor) -> Number:
    """A float from a scalar on the CPU. Elsewhere a detached copy, so that nothing waits."""
    if value.is_cpu:
        return value.item()
    return value.detach().to(torch.float32 if value.is_mps else torch.float64, copy=True)


def count_samples(batch: Any, *, warn: bool) -> int:
    """The first dimension of the first tensor or array, else the length of the first list."""
    for leaf in leaves(batch):
        for value in (leaf, *leaves(getattr(leaf, "__dict__", ()))):
            if shape := getattr(value, "shape", None):
                return int(shape[0])
    while isinstance(batch, (Mapping, tuple, list)) and batch:
        first = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
        if not isinstance(batch, Mapping) and not isinstance(first, (tuple, list)):
            return len(batch)
        batch = first
    if warn:
        warnings.warn(
            "A batch holds no tensor or list to count its samples by, so each batch weighs the "
            "same. If they differ in size, pass weight=lambda batch: <its number of items>.",
            HookfitWarning,
            stacklevel=2,
        )
    return 1


def reduced(result: Any) -> Output:
    """Whatever a forward pass returned, as an Output whose loss is a scalar or None."""
    output = result if isinstance(result, Output) else Output(result)
    loss = output.loss
    if output.reduction not in ("mean", "sum"):
        raise UsageError(f"Output(reduction={output.reduction!r}): use 'mean' or 'sum'.")
    if loss is None and result is not None:
        return output
    if not isinstance(loss, Tensor):
        raise UsageError(
            f"The loss is a {type(loss).__name__}, not a tensor. Have loss= return a tensor, and "
            "forward= a tensor or Output(loss, prediction=..., target=..., logs={...})."
        )
    if not loss.ndim:
        return output
    return output.replace(loss=loss.sum() if output.reduction == "sum" else loss.mean())


def checked_output(result: Any, batch: Any) -> Output:
    """What `run_forward` gave, as an Output with a scalar loss."""
    if type(result) is Output and isinstance(result.loss, Tensor) and not result.loss.ndim:
        return result
    output = reduced(result)
    if output.loss is None:
        raise unreadable(batch)
    return output


def detached(output: Output, weight: Number) -> Output:
    """The same values, holding no graph, with their batch's weight."""

    def detach(value: Any) -> Any:
        return map_tensors(value, lambda each: each.detach() if each.requires_grad else each)

    loss, prediction, target = map(detach, (output.loss, output.prediction, output.target))
    logs = output.logs and detach(dict(output.logs))
    return Output(loss, prediction, target, logs, output.reduction, output.class_dim, weight)


def unreadable(batch: Any) -> UsageError:
    """The error for a batch that gives no loss."""
    found, unpack = f"a {type(batch).__name__}", "x, y = ...  # from batch"
    if isinstance(batch, (tuple, list)):
        found += f" of length {len(batch)}"
        unpack = "x, y, *rest = batch" if len(batch) > 2 else unpack
    elif isinstance(batch, Mapping):
        found += f" with the keys {list(batch)}"
    return UsageError(
        f"No loss can be read from this batch, {found}. Batches are (x, y), or a mapping for a "
        "model that returns .loss. For anything else, pass forward=:\n\n"
        "    def forward(model, batch):\n"
        f"        {unpack}\n"
        "        prediction = model(x)\n"
        "        return hookfit.Output(loss(prediction, y), prediction=prediction, target=y)"
    )
