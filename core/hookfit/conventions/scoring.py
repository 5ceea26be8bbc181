"""The arguments `metrics`, `val_metrics` and `val_predict`, as the loop's one `Scorer`."""

import math
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from hookfit.conventions.metrics import Metrics
from hookfit.conventions.objective import Objective
from hookfit.engine.contracts import Size
from hookfit.report.keys import MetricNames
from hookfit.report.terms import TOKENS, Term, check_unused, scalar, to_number
from hookfit.tensors.trees import read_numbers
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch, MetricsLike, Number, PredictFunction
from hookfit.values.world import World


class Scorer:
    """Says what each batch adds to the means. `engine/contracts.py` describes its methods."""

    def __init__(
        self,
        objective: Objective,
        metrics: MetricsLike | None,
        val_metrics: MetricsLike | Mapping[str, MetricsLike] | None,
        val_predict: PredictFunction | None,
    ) -> None:
        self._shared = Metrics(metrics, objective)
        # A mapping of mappings has the metrics of each set, by its name.
        is_nested = isinstance(val_metrics, dict) and any(
            type(x) is dict for x in val_metrics.values()
        )
        by_set = cast(dict[str | None, Any], val_metrics if is_nested else {None: val_metrics})
        self._by_set = {name: Metrics(given, objective) for name, given in by_set.items()}
        self._no_metrics = self._val_only = Metrics(None, objective)
        val_names = {name for found in self._by_set.values() for name in found.names}
        self._val_predict = val_predict
        if both := self._shared.names & val_names:
            raise UsageError(f"metrics= and val_metrics= both have {min(both)!r}. Rename one.")
        if val_predict is not None and not val_names:
            raise UsageError("val_predict= would be ignored: it feeds val_metrics=. Pass both.")
        every = [self._shared, *self._by_set.values()]
        of_sets = [name for found in every for name in found.of_sets]
        of_batches = [name for found in every for name in found.of_batches]
        self.names = MetricNames(list(self._shared.of_batches), of_batches + of_sets, of_sets)
        self.needs_predictions = bool(self._shared.of_batches)
        self._ignore_index = objective.traits.ignore_index
        self._may_count_tokens = True  # Until a batch has shown that its targets are not tokens.

    def refuse_whole_set_metrics(self) -> None:
        """Call this if there is no validation data."""
        for name in self._shared.of_sets:
            raise UsageError(
                f"metrics[{name!r}] would be ignored: it is computed over a validation set. "
                "Pass val=, or use a function (prediction, target)."
            )

    def check_sets(self, names: Collection[str | None]) -> None:
        for name in self._by_set.keys() - {None, *names}:
            raise UsageError(
                f"val_metrics= has metrics for the set {name!r}, but val= has no set of that name. "
                "Pass val={name: data, ...} with the same names."
            )

    def move_to(self, device: torch.device) -> None:
        for metrics in (self._shared, *self._by_set.values()):
            metrics.move_to(device)

    def without_prediction(self, output: Output) -> Output:
        if self._may_count_tokens:
            self._may_count_tokens = _has_tokens(output)
        loss, target, logs = output.loss, output.target, output.logs
        return Output(loss, None, target, logs, output.reduction, None, output.weight)

    def measure(self, output: Output, size: Size, in_set: bool = False) -> list[Term]:
        weight, is_sum = size.weight, output.reduction == "sum"
        terms = [("loss", to_number(output.loss), weight, is_sum)]  # type: ignore[arg-type]
        for name, value in output.logs.items():
            check_unused(name, self._shared.names, "Output.logs")
            terms.append((name, scalar(value, f"Output.logs[{name!r}]"), weight, is_sum))
        if self._may_count_tokens:
            self._may_count_tokens = _has_tokens(output)
        if self._may_count_tokens:
            terms.append((TOKENS, to_number((output.target != self._ignore_index).sum()), 1, True))
        if self._shared.of_batches:
            terms += self._shared.measure(output, size.scored, in_set)
        return terms

    def review(self) -> None:
        self._shared.accuracy_rule.review()

    def start_set(self, state: State) -> None:
        self._counted = _CountedLoss()
        self._val_only = self._by_set.get(None) or self._by_set.get(state.val_set, self._no_metrics)
        for metrics in (self._shared, self._val_only):
            metrics.reset(state.world, state.device)

    def output_for_metrics(self, model: nn.Module, batch: Batch, output: Output) -> Output:
        if self._val_predict is None or not self._val_only.names:
            return output
        result = self._val_predict(model, batch)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                f"val_predict= returned a {type(result).__name__}. Return (prediction, target)."
            )
        return Output(output.loss, *result)

    def score(self, output: Output, for_metrics: Output, size: Size) -> list[Term]:
        terms = self.measure(output, size, in_set=True)
        self._counted.add(terms[0][1], output.weight)
        self._shared.update(output)
        if self._val_only.of_batches:
            count = size.samples if self._val_predict else size.scored
            terms += self._val_only.measure(for_metrics, count, in_set=True)
        self._val_only.update(for_metrics)
        return terms

    def end_set(self, state: State, means: dict[str, float]) -> dict[str, object]:
        scores: dict[str, object] = dict(means)
        if (loss := self._counted.mean(state.world)) is not None:
            scores["loss"] = loss
        for metrics in (self._shared, self._val_only):
            scores |= metrics.compute(state.world)
            metrics.accuracy_rule.review()
        return scores


class _CountedLoss:
    """A set's loss, with each batch weighed by the count that its forward pass has shown."""

    def __init__(self) -> None:
        self._batches: list[tuple[Number, Number]] | None = []  # None once one had no count.

    def add(self, loss: Number, count: Number | None) -> None:
        if count is None:
            self._batches = None
        elif self._batches is not None:
            self._batches.append((loss, count))

    def mean(self, world: World) -> float | None:
        """None if the batches must be weighed by their samples. Every process must call this."""
        shares = world.gather(read_numbers(self._batches))
        if None in shares:
            return None
        batches = [batch for share in shares for batch in share or ()]
        counts = [count for _, count in batches]
        # A number that is the same for every batch may be a constant of the loss.
        if len(set(counts)) < 2 or not math.isfinite(sum(counts)):
            return None
        return float(sum(loss * count for loss, count in batches if count) / sum(counts))


def _has_tokens(output: Output) -> bool:
    """Targets are tokens if they are sequences of class indices, each with its own scores."""
    target = output.target
    if not isinstance(target, Tensor) or (target.ndim, target.dtype) != (2, torch.int64):
        return False
    if output.prediction is None:
        return True
    shape = getattr(output.prediction, "shape", ())
    return len(shape) == 3 and target.shape in (shape[:2], shape[::2])
