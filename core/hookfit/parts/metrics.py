"""Metrics: functions of one batch, and objects that see a whole validation set."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hookfit.parts.batches import IGNORED, Number, to_number
from hookfit.parts.pooling import Pool
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.world import World


def accuracy(
    prediction: Tensor, target: Tensor, *, class_dim: int | None = None, ignore_index: int = IGNORED
) -> Tensor:
    """The share of targets that the prediction gets right.

    Args:
        prediction: Class scores, shaped (N, C), (N, T, C) or (N, C, ...); one logit for each
            binary target; or class indices.
        target: Class indices, or class probabilities shaped like the prediction.
        class_dim: The dimension that holds the classes, where the shapes do not tell.
        ignore_index: Targets with this value do not count.

    Example:
        fit(model, data, metrics={"acc": accuracy})
    """
    scores, labels = prediction.shape, target.shape
    if scores.numel() == labels.numel() == scores[:1].numel():
        prediction = prediction.reshape(labels)
        prediction = prediction > 0 if prediction.is_floating_point() else prediction
    elif scores == labels and prediction.is_floating_point():
        dim = 1 if class_dim is None else class_dim
        if scores[dim] == 1 or not target.is_floating_point():
            prediction = prediction > 0
        else:
            prediction, target = prediction.argmax(dim), target.argmax(dim)
    elif scores != labels:
        dims = {1, len(scores) - 1} if class_dim is None else {class_dim % len(scores)}
        fitting = [dim for dim in dims if scores[:dim] + scores[dim + 1 :] == labels]
        if len(fitting) != 1:
            raise UsageError(
                f"accuracy cannot tell the classes in a prediction of shape {tuple(scores)} from "
                f"a target of shape {tuple(labels)}. The target needs one dimension fewer; if two "
                "fit, name it with Output(class_dim=) or functools.partial(accuracy, class_dim=)."
            )
        prediction = prediction.argmax(fitting[0])
    if target.is_floating_point():
        target = target.round()
    counted = target.long() != ignore_index
    return ((prediction == target) & counted).sum() / counted.sum().clamp(min=1)


def scalar(value: Any, what: str) -> Number:
    """`value` as one number, or an error that names `what`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return to_number(value.reshape(()) if value.ndim else value)
    if not isinstance(value, (Tensor, str)):
        try:
            return float(value)
        except (TypeError, ValueError):
            pass
    shape = getattr(value, "shape", None)
    found = f"has shape {tuple(shape)}" if shape else f"is a {type(value).__name__}"
    raise UsageError(f"{what} {found}, but must be one number. Reduce it, as with .mean().")


class Metrics:
    """The `metrics` argument, split into batch functions and whole-set objects."""

    def __init__(self, metrics: Any, device: torch.device, ignore_index: int) -> None:
        if _is_whole_set(metrics) and hasattr(metrics, "keys"):
            metrics = {"": metrics}
        elif not isinstance(metrics, Mapping | None):
            raise UsageError(
                f"metrics= is a {type(metrics).__name__}. Name each: metrics={{'acc': accuracy}}."
            )
        self.functions: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self._ignore_index = ignore_index
        for name, metric in (metrics or {}).items():
            if name == "loss" or not isinstance(name, str):
                raise UsageError(f"metrics= has the name {name!r}. Use a string other than 'loss'.")
            if isinstance(metric, type) or not (callable(metric) or _is_whole_set(metric)):
                raise UsageError(
                    f"metrics[{name!r}] is {metric!r}. Give a function (prediction, target), "
                    "or an instance of a torchmetrics metric."
                )
            if isinstance(metric, torch.nn.Module):
                metric.to(device)
            (self.objects if _is_whole_set(metric) else self.functions)[name] = metric

    def check_unused(self, name: str, source: str) -> None:
        if name == "loss" or name in self.functions or name in self.objects:
            raise UsageError(f"{source} uses {name!r}, as the loss or a metric does. Rename it.")

    def of_batch(self, output: Output) -> dict[str, Number]:
        prediction, target = _compared(output)
        values = {}
        with torch.no_grad():
            for name, metric in self.functions.items():
                if metric is accuracy:
                    dim, ignored = output.class_dim, self._ignore_index
                    value = accuracy(prediction, target, class_dim=dim, ignore_index=ignored)
                else:
                    value = metric(prediction, target)
                values[name] = scalar(value, f"The result of metrics[{name!r}]")
        return values

    def reset(self, world: World, device: torch.device) -> None:
        self._pool = Pool(self.objects.values(), world, device)

    def update(self, output: Output) -> None:
        if self.objects:
            self._pool.update(*_compared(output))

    def compute(self) -> dict[str, float]:
        self._pool.join()
        del self._pool
        values = {}
        for name, metric in self.objects.items():
            result = metric.compute()
            for part, value in (result if isinstance(result, Mapping) else {"": result}).items():
                key = "/".join(filter(None, (name, part)))
                values[key] = float(scalar(value, f"The result of metrics[{key!r}]"))
        return values


def _is_whole_set(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _compared(output: Output) -> tuple[Any, Any]:
    prediction = output.prediction
    if prediction is None:
        raise UsageError(
            "metrics= needs a prediction, but forward= gave only a loss. "
            "Return hookfit.Output(loss, prediction=..., target=...)."
        )
    return prediction.detach() if isinstance(prediction, Tensor) else prediction, output.target
