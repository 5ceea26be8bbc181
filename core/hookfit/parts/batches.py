"""Reading a batch: how it goes through the model, and what comes back."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hookfit.parts.losses import LossTraits
from hookfit.parts.sizes import Number, Scales, Size
from hookfit.parts.trees import leaves, map_tensors
from hookfit.values.errors import UsageError
from hookfit.values.output import Output


class Objective:
    """The `loss`, `forward` and `weight` arguments, as one forward pass and one way to weigh."""

    def __init__(
        self, model: nn.Module, loss: Any, forward: Any, weight: Any, *, predicting: bool = False
    ) -> None:
        self.own_loss, self.own_forward, self.predicting = loss, forward, predicting
        self.modules = [part for part in (loss, forward) if isinstance(part, nn.Module)]
        self.loss = None if forward is not None else F.cross_entropy if loss is None else loss
        self.traits = traits = LossTraits(loss, model)
        self._reduction: Any = "sum" if traits.reduction == "sum" else "mean"
        self._class_dim = 1 if traits.cross_entropy else None
        self._gives_scalar = traits.cross_entropy and traits.reduction != "none"
        self.forward: Callable[[nn.Module, Any], Output]
        self.forward = self._read_batch if forward is None else self._call_forward
        self.weigh: Callable[[Any], Size] = Scales(traits, weight, forward is not None).weigh
        if predicting:
            self.weigh = lambda batch: (1, 1, 1)

    def _call_forward(self, model: nn.Module, batch: Any) -> Output:
        result = self.own_forward(model, batch)
        if not isinstance(result, Output):
            return Output(prediction=result) if self.predicting else reduced(result)
        if result.weight is not None:
            raise UsageError(
                "Output(weight=) would be ignored: a step's batches are weighed before any of "
                "them is run. Pass fit(weight=lambda batch: <its number of items>)."
            )
        return reduced(result)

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

        if type(inputs) is Tensor or isinstance(inputs, nn.utils.rnn.PackedSequence):
            prediction = model(inputs)
        elif isinstance(inputs, Mapping):
            prediction = model(**inputs)
        else:
            prediction = model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)
        if type(prediction) is not Tensor and self.traits.cross_entropy:
            prediction = getattr(prediction, "logits", prediction)
        if target is None or self.predicting:
            return Output(None, prediction, target)
        loss = self.loss(prediction, target)  # type: ignore[misc]
        output = Output(loss, prediction, target, None, self._reduction, self._class_dim)
        return output if self._gives_scalar else reduced(output)

    def _read_mapping(self, model: nn.Module, batch: Mapping[str, Any]) -> Output:
        target, inputs = batch.get("labels"), batch
        if self.own_loss is not None and not self.traits.encoder_decoder:
            inputs = {key: value for key, value in batch.items() if key != "labels"}
        try:
            result = model(**inputs)
        except TypeError as error:
            if _takes(model, inputs):
                raise
            raise unreadable(batch) from error
        read = result.get if isinstance(result, Mapping) else functools.partial(getattr, result)
        loss, prediction = read("loss", None), read("logits", result)
        if self.predicting:
            if prediction is result and hasattr(result, "to_tuple"):  # Without its loss and cache.
                prediction = {key: value for key, value in result.items() if _has_rows(value)}
            return Output(None, prediction, target)
        if self.traits.shifts(target):
            prediction, target = prediction[..., :-1, :], target[..., 1:]  # type: ignore[index]
        # Logits of four dimensions are images, whose classes come first.
        class_dim = -1 if prediction is not result and getattr(prediction, "ndim", 4) < 4 else None
        if self.own_loss is None or target is None:
            return reduced(Output(loss, prediction, target, class_dim=class_dim))
        if self.traits.cross_entropy and prediction.shape[:-1] == target.shape:
            loss = self.own_loss(prediction.flatten(0, -2), target.flatten())
        else:
            loss = self.own_loss(prediction, target)
        return reduced(Output(loss, prediction, target, None, self._reduction, class_dim))


def _takes(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _has_rows(value: Any) -> bool:
    return all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(value))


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
