"""The forward pass: how a batch goes through the model and the loss."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from hookfit.compute.counting import BatchCounter
from hookfit.compute.losses import LossTraits
from hookfit.tensors.trees import leaves, map_tensors
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.types import Batch, LossFunction, Number, Tree, WeightFunction


class Objective:
    """The `loss`, `forward` and `weight` arguments, as one forward pass and one `BatchCounter`.

    Attributes:
        given: The caller's own loss or forward function, under "loss=" or "forward=".
        loss: The loss function in use, or None with `forward=`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        forward: Callable[..., object] | None,
        weight: WeightFunction | None,
        *,
        predicting: bool = False,
    ) -> None:
        self._own_loss, self._own_forward, self._predicting = loss, forward, predicting
        self.has_own_forward = forward is not None
        arguments = {"loss=": loss, "forward=": forward}
        self.given = {name: each for name, each in arguments.items() if each is not None}
        self.named_modules = {k: v for k, v in self.given.items() if isinstance(v, nn.Module)}
        self.modules = list(self.named_modules.values())
        self.loss = None if forward is not None else F.cross_entropy if loss is None else loss
        self.traits = traits = LossTraits(loss, model)
        self.counter = BatchCounter(traits, weight, self.has_own_forward, predicting)
        self._reduction: Literal["mean", "sum"] = "sum" if traits.reduction == "sum" else "mean"
        self._class_dim = 1 if traits.cross_entropy else None
        self._gives_scalar = traits.cross_entropy and traits.reduction != "none"

    @property
    def forward(self) -> Callable[[nn.Module, Batch], Output]:
        return self._call_forward if self.has_own_forward else self._read_batch

    def _call_forward(self, model: nn.Module, batch: Batch) -> Output:
        assert self._own_forward is not None
        result = self._own_forward(model, batch)
        if not isinstance(result, Output):
            return Output(prediction=result) if self._predicting else reduced(result)
        if result.weight is not None:
            raise UsageError(
                "Output(weight=) would be ignored: a step's batches are weighed before any of "
                "them is run. Pass fit(weight=lambda batch: <its number of items>)."
            )
        return reduced(result)

    def _read_batch(self, model: nn.Module, batch: Batch) -> Output:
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
        if target is None or self._predicting:
            return Output(None, prediction, target)
        loss = self.loss(prediction, target)  # type: ignore[misc]
        output = Output(loss, prediction, target, None, self._reduction, self._class_dim)
        return output if self._gives_scalar else reduced(output)

    def _read_mapping(self, model: nn.Module, batch: Mapping[str, Tree]) -> Output:
        target, inputs = batch.get("labels"), batch
        if self._own_loss is not None and not self.traits.encoder_decoder:
            inputs = {key: value for key, value in batch.items() if key != "labels"}
        try:
            result = model(**inputs)
        except TypeError as error:
            if _accepts(model, inputs):
                raise
            raise unreadable(batch) from error
        read = result.get if isinstance(result, Mapping) else functools.partial(getattr, result)
        loss, prediction = read("loss", None), read("logits", result)
        if self._predicting:
            if prediction is result and hasattr(
                result, "to_tuple"
            ):  # Leave out its loss and cache.
                prediction = {key: value for key, value in result.items() if _is_batched(value)}
            return Output(None, prediction, target)
        if self.traits.shifts(target):
            prediction, target = prediction[..., :-1, :], target[..., 1:]  # type: ignore[index]
        # Logits of four dimensions are images, whose classes come first.
        class_dim = -1 if prediction is not result and getattr(prediction, "ndim", 4) < 4 else None
        if self._own_loss is None or target is None:
            return reduced(Output(loss, prediction, target, class_dim=class_dim))
        if self.traits.cross_entropy and prediction.shape[:-1] == target.shape:
            loss = self._own_loss(prediction.flatten(0, -2), target.flatten())
        else:
            loss = self._own_loss(prediction, target)
        return reduced(Output(loss, prediction, target, None, self._reduction, class_dim))


def _accepts(model: nn.Module, inputs: Mapping[str, Tree]) -> bool:
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _is_batched(value: Tree) -> bool:
    return all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(value))


def reduced(result: Tree) -> Output:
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


def checked_output(result: Tree, batch: Batch) -> Output:
    """What `run_forward` gave, as an Output with a scalar loss."""
    if type(result) is Output and isinstance(result.loss, Tensor) and not result.loss.ndim:
        return result
    output = reduced(result)
    if output.loss is None:
        raise unreadable(batch)
    return output


def detached(output: Output, weight: Number) -> Output:
    """The output without its autograd graph, and with its batch's weight."""

    def detach(value: Tree) -> Tree:
        return map_tensors(value, lambda each: each.detach() if each.requires_grad else each)

    loss, prediction, target = map(detach, (output.loss, output.prediction, output.target))
    logs = output.logs and detach(dict(output.logs))
    return Output(loss, prediction, target, logs, output.reduction, output.class_dim, weight)


def unreadable(batch: Batch) -> UsageError:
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
