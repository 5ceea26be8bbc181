"""Metrics: functions of one batch, and objects that see a whole validation set."""

from collections.abc import Collection, Mapping
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor

from hookfit.compute.counting import to_number
from hookfit.compute.objective import Objective
from hookfit.report.accuracy import accuracy, count_right
from hookfit.report.pooling import Pool
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.types import BatchMetric, MetricsLike, Number, SetMetric, Tree
from hookfit.values.world import World

# One contribution to a running mean: the name, the value, how many items the value covers, and
# whether the value is the sum over those items (True) or their mean (False).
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


def check_unused(name: str, metric_names: Collection[str], source: str) -> None:
    if name == "loss" or name in metric_names:
        raise UsageError(f"{source} uses {name!r}, as the loss or a metric does. Rename it.")


class Metrics:
    """The `metrics` argument, split into batch functions and whole-set objects."""

    def __init__(
        self, metrics: MetricsLike | None, device: torch.device, objective: Objective
    ) -> None:
        if _is_whole_set(metrics) and hasattr(metrics, "keys"):
            metrics = {"": metrics}
        elif not isinstance(metrics, Mapping | None):
            raise UsageError(
                f"metrics= is a {type(metrics).__name__}. Name each: metrics={{'acc': accuracy}}."
            )
        self.of_batches: dict[str, BatchMetric] = {}
        self.of_sets: dict[str, SetMetric] = {}
        self._traits, self._own_forward = objective.traits, objective.has_own_forward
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
            if _is_whole_set(metric):
                self.of_sets[name] = metric
            else:
                self.of_batches[name] = cast(BatchMetric, metric)
        self.names = {*self.of_batches, *self.of_sets}

    def measure(self, output: Output, count: Number) -> list[Term]:
        """The batch functions' values, each a mean over `count` items."""
        if output.target is None and not self._own_forward:  # A plugin supplied the loss.
            return []
        prediction, target = _compared(output)
        terms = []
        with torch.no_grad():
            for name, metric in self.of_batches.items():
                if metric is accuracy:  # It leaves out ignored targets, so it has its own count.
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
        self._pool = Pool(self.of_sets.values(), world, device)

    def update(self, output: Output) -> None:
        if self.of_sets:
            prediction, target = _compared(output)
            if output.class_dim == -1 and prediction.ndim > 2 and self._want_classes_first():
                prediction = prediction.movedim(-1, 1)
            self._pool.update(prediction, target)

    def _want_classes_first(self) -> bool:
        """torchmetrics' classification metrics expect (N, C, ...). Its Perplexity does not."""
        parts = [
            part for each in self.of_sets.values() for part in getattr(each, "modules", list)()
        ]
        return any(type(part).__module__.startswith("torchmetrics.classif") for part in parts)

    def compute(self) -> dict[str, float]:
        self._pool.join()
        del self._pool
        values = {}
        for name, metric in self.of_sets.items():
            result = metric.compute()
            for part, value in (result if isinstance(result, Mapping) else {"": result}).items():
                key = "/".join(filter(None, (name, part)))
                values[key] = float(scalar(value, f"The result of metrics[{key!r}]"))
        return values


def _is_whole_set(metric: object) -> TypeGuard[SetMetric]:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _compared(output: Output) -> tuple[Tree, Tree]:
    prediction = output.prediction
    if prediction is None:
        raise UsageError(
            "metrics= needs a prediction, but forward= gave only a loss. "
            "Return hookfit.Output(loss, prediction=..., target=...)."
        )
    return prediction.detach() if isinstance(prediction, Tensor) else prediction, output.target
