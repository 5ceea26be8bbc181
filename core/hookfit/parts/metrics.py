"""Metrics: functions of one batch, and objects that see a whole validation set."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hookfit.parts.accuracy import accuracy, count_right
from hookfit.parts.batches import Objective
from hookfit.parts.pooling import Pool
from hookfit.parts.sizes import Number, to_number
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.world import World

# A name, a value, how many items it stands for, and whether it is their sum and not their mean.
Term = tuple[str, Number, Number, bool]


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

    def __init__(self, metrics: Any, device: torch.device, objective: Objective) -> None:
        if _is_whole_set(metrics) and hasattr(metrics, "keys"):
            metrics = {"": metrics}
        elif not isinstance(metrics, Mapping | None):
            raise UsageError(
                f"metrics= is a {type(metrics).__name__}. Name each: metrics={{'acc': accuracy}}."
            )
        self.functions: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self._traits, self._own_forward = objective.traits, objective.own_forward is not None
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

    def of_batch(self, output: Output, count: Number) -> list[Term]:
        if output.target is None and not self._own_forward:  # Unlabelled: a plugin gave the loss.
            return []
        prediction, target = _compared(output)
        terms = []
        with torch.no_grad():
            for name, metric in self.functions.items():
                if metric is accuracy:  # It knows how many targets it counted.
                    if target is None:
                        raise UsageError("accuracy needs a target. Return Output(..., target=y).")
                    options = output.class_dim, self._traits.ignore_index, self._traits.threshold
                    right, counted = map(to_number, count_right(prediction, target, *options))
                    terms.append((name, right, counted, True))
                else:
                    value = scalar(metric(prediction, target), f"The result of metrics[{name!r}]")
                    terms.append((name, value, count, False))
        return terms

    def reset(self, world: World, device: torch.device) -> None:
        self._pool = Pool(self.objects.values(), world, device)

    def update(self, output: Output) -> None:
        if self.objects:
            prediction, target = _compared(output)
            if output.class_dim == -1 and prediction.ndim > 2 and self._want_classes_first():
                prediction = prediction.movedim(-1, 1)
            self._pool.update(prediction, target)

    def _want_classes_first(self) -> bool:
        """torchmetrics' classifiers do, and its Perplexity does not."""
        parts = [
            part for each in self.objects.values() for part in getattr(each, "modules", list)()
        ]
        return any(type(part).__module__.startswith("torchmetrics.classif") for part in parts)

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
