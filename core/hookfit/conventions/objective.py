"""The forward pass: how a batch goes through the model and the loss."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hookfit.conventions.counting import BatchCounter
from hookfit.conventions.labels import Labels
from hookfit.conventions.loss_watch import LossWatch
from hookfit.conventions.losses import LossTraits
from hookfit.conventions.zero_weight import zeroed_backward
from hookfit.engine.contracts import Size
from hookfit.inspection.journal import Journal
from hookfit.inspection.kernels import checked_indices
from hookfit.tensors.rng import Generators, devices_in_use
from hookfit.tensors.trees import leaves
from hookfit.tensors.weights import uncompiled
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.types import Batch, LossFunction, Number, Tree, WeightFunction

# Class codes often have these types, and torch's cross-entropy refuses them.
_SMALL_INTEGERS = frozenset((torch.int8, torch.int16, torch.int32))


class Objective:
    """The `loss`, `forward` and `weight` arguments, as one forward pass and one way to count.

    `engine/contracts.py` describes what the loop uses of it.

    Attributes:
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
        arguments: dict[str, object] = {"loss=": loss, "forward=": forward}
        self.given = {
            name: argument for name, argument in arguments.items() if argument is not None
        }
        self.named_modules = {k: v for k, v in self.given.items() if isinstance(v, nn.Module)}
        self.modules = list(self.named_modules.values())
        self.loss = None if forward is not None else F.cross_entropy if loss is None else loss
        self.has_own_weights = weight is not None
        self.traits = traits = LossTraits(loss)
        self.labels = Labels(model, traits.ignore_index)
        self._counter = BatchCounter(traits, self.labels, weight, self.has_own_forward, predicting)
        self.size_of: Callable[[Batch], Size] = self._counter.size_of
        self.must_probe = loss is not None and not self.labels.encoder_decoder
        self.lacks_labels = False  # Whether the model has given a loss for a batch without labels.
        self._reduction: Literal["mean", "sum"] = "sum" if traits.reduction == "sum" else "mean"
        self._class_dim = 1 if traits.cross_entropy else None
        # Whether a batch in which every target is ignored gives gradients of 0, and not NaN.
        self._ignores_safely = (
            traits.cross_entropy
            and not (self.has_own_forward or self.has_own_weights)
            and traits.option("weight", None) is None
            and not traits.option("label_smoothing", 0)
        )
        is_compiled = any(hasattr(given, "_torchdynamo_orig_callable") for given in (loss, forward))
        self._may_watch = not (predicting or self.has_own_weights or is_compiled)
        self._has_own_loss = self.has_own_forward or not traits.is_torchs
        self._watch = LossWatch(self._counter.count_labels)
        self.must_count = False
        self._gives_scalar = traits.cross_entropy and traits.reduction != "none"

    @property
    def forward(self) -> Callable[[nn.Module, Batch], Output]:
        if self._may_watch and self._has_own_loss:
            return self._watched
        return self._call_forward if self.has_own_forward else self._read_batch

    def _watched(self, model: nn.Module, batch: Batch) -> Output:
        read = self._call_forward if self.has_own_forward else self._read_batch
        return self._watch.run(read, model, batch, self._wants_count())

    def _wants_count(self) -> bool:
        return self._may_watch and (self.must_count or not torch.is_grad_enabled())

    def with_scalar_loss(self, result: Tree, batch: Batch) -> Output:
        if type(result) is Output and isinstance(result.loss, Tensor) and not result.loss.ndim:
            return result
        output = reduced(result)
        if output.loss is None:
            raise unreadable(batch)
        return output

    def zeroed_backward(
        self, loss: Tensor, weight: Number, is_wrapped: bool
    ) -> AbstractContextManager[None]:
        return zeroed_backward(loss, weight, is_safe=self._ignores_safely and not is_wrapped)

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
            if "labels" in batch or self._has_own_loss or not self._may_watch:
                return self._read_mapping(model, batch)
            return self._watch.run(self._read_mapping, model, batch, self._wants_count())
        elif isinstance(batch, Tensor) or (self._predicting and batch is not None):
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
        if self._class_dim and getattr(target, "dtype", None) in _SMALL_INTEGERS:
            target = target.long()
        loss = self.loss(prediction, target)  # type: ignore[misc]
        output = Output(loss, prediction, target, None, self._reduction, self._class_dim)
        if self._gives_scalar:
            return output
        if self.traits.is_mean_of_elements and self._wants_count():
            output = output.replace(weight=target.numel())
        return reduced(output)

    def _read_mapping(self, model: nn.Module, batch: Mapping[str, Tree]) -> Output:
        target: Tree = batch.get("labels")
        self._ignores_safely = False  # The loss may be the model's own.
        inputs = batch
        if self._own_loss is not None and not self.labels.encoder_decoder:
            inputs = {key: value for key, value in batch.items() if key != "labels"}
        try:
            result = model(**inputs)
        except TypeError as error:
            if _accepts(model, inputs):
                raise
            raise unreadable(batch) from error
        loss, prediction = _loss_and_logits(result)
        if self._predicting:
            # Of a Hugging Face output that has no logits, leave out the loss and the cache.
            if prediction is result and hasattr(result, "to_tuple"):
                prediction = {key: value for key, value in result.items() if _is_batched(value)}
            return Output(None, prediction, target)
        self.lacks_labels = loss is not None and target is None
        if isinstance(batch.get("shift_labels"), Tensor):  # Each position's target, ready made.
            target = batch["shift_labels"]
        else:
            if self.labels.can_observe(target):
                self.labels.observe(loss, prediction, target, functools.partial(_try, model, batch))
            prediction, target = self.labels.paired(prediction, target)
        # Logits of four dimensions are images, whose classes come first.
        class_dim = -1 if prediction is not result and getattr(prediction, "ndim", 4) < 4 else None
        if self._own_loss is None or target is None:
            return reduced(Output(loss, prediction, target, class_dim=class_dim))
        if prediction is None or (self.traits.cross_entropy and not isinstance(prediction, Tensor)):
            raise UsageError("loss= needs logits, but the model returned none. Leave loss= out.")
        if self.traits.cross_entropy and prediction.shape[:-1] == target.shape:
            loss = self._own_loss(prediction.flatten(0, -2), target.flatten())
        else:
            loss = self._own_loss(prediction, target)
        return reduced(Output(loss, prediction, target, None, self._reduction, class_dim))

    def probe(self, model: nn.Module, batch: Batch) -> None:
        """With `loss=`, the model gets no labels. Give it them once, to see if it shifts them."""
        labels: Tree = batch.get("labels") if isinstance(batch, Mapping) else None
        if labels is not None and "shift_labels" in batch:
            labels = None
        # Set only afterwards: a batch that runs out of memory may come again in pieces.
        self.must_probe = self.labels.can_observe(labels) and self._probe(model, batch, labels)

    def _probe(self, model: nn.Module, batch: Batch, labels: Tensor) -> bool:
        """Return whether to try again with the next batch, because no label of this one counts."""
        others = (value for key, value in batch.items() if key != "labels")
        per_position = any(
            getattr(other, "shape", ())[: labels.ndim] == labels.shape for other in others
        )
        if not per_position or not _accepts(uncompiled(model), batch):
            return False
        rerun = functools.partial(_try, model, batch)
        loss, logits = rerun(labels)
        if loss is None:
            return False
        self.labels.observe(loss, logits, labels, rerun)
        return not self.labels.observed


def _try(model: nn.Module, batch: Mapping[str, Tree], labels: Tensor) -> tuple[Tree, Tree]:
    """The model's own loss and logits with these labels, from a pass that leaves no trace."""
    devices = devices_in_use(labels.device, [model])
    with torch.no_grad(), Generators(devices=devices).kept(), Journal({"model": model}):
        try:
            with checked_indices(labels.device):
                return _loss_and_logits(uncompiled(model)(**{**batch, "labels": labels}))
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError, IndexError):
            return None, None  # These labels suit only the caller's loss.


def _loss_and_logits(result: Tree) -> tuple[Tree, Tree]:
    read = result.get if isinstance(result, Mapping) else functools.partial(getattr, result)
    return read("loss", None), read("logits", result)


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


def unreadable(batch: Batch) -> UsageError:
    """The error for a batch that gives no loss."""
    if batch is None:
        return UsageError(
            "A batch is None, as from a collate function that found it unusable. To leave it out, "
            "wrap the loader in one that skips None; or, in training, raise hookfit.SkipStep from "
            "a transform_batch hook."
        )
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
