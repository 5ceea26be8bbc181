"""Checking that a step over several batches equals the step over the joined batch.

The engine scales each batch's loss by the batch's weight, which it has to guess before the forward
pass. The guess is right if the loss is a mean over a number of items that is proportional to it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hookfit.compute.counting import Size
from hookfit.compute.graph import Part, read_parts
from hookfit.compute.nodes import rows_compared
from hookfit.values.errors import warn
from hookfit.values.output import Output
from hookfit.values.types import Number
from hookfit.values.world import World

_FIRST_STEPS = 16
_ASK_FOR_WEIGHT = (
    "Pass weight=lambda batch: <the number of items that its loss is a mean over>. "
    "Passing weight= also turns this check off."
)
_NONLINEAR = (
    "The loss is not a mean over the batch's items, as the square root of a mean or a ratio of "
    "sums is not. Use one larger batch; or, to average the batches' losses, pass "
    "weight=lambda batch: <its number of samples>."
)
_COMPARES = (
    "The loss compares the samples of a batch with each other, as a contrastive loss does, so each "
    "meets only those of its own batch. Use one larger batch; or, to average the batches' losses, "
    "pass weight=lambda batch: <its number of samples>."
)
_SUMMED = (
    "The loss, or a term of it, is a sum over the batch, but the batches' losses are averaged. "
    "Return Output(loss, reduction='sum') from forward=; or make it a mean, and pass weight= to "
    "count its items."
)
_HIDDEN = (
    "Its batches were weighed by their samples, but what the loss is a mean over is hidden in "
    f"compiled code, a custom autograd function or weights for each item. {_ASK_FOR_WEIGHT}"
)


class Reading(NamedTuple):
    """What is known of one batch's loss."""

    samples: int
    weight: Number
    scored: Number
    summed: bool  # Whether the loss was declared as a sum.
    tolerance: float
    parts: list[Part]
    rows_compared: int


class SplitCheck:
    """Reads the losses of some steps, and warns once if their batches were weighed wrongly.

    It reads the first 16 steps that have several batches, then the 32nd, the 64th and so on, and
    each epoch's last step, whose batches are often smaller.

    Args:
        enabled: False if the caller gave the weights.
        smoothing: Whether the loss is known to use label smoothing.
    """

    def __init__(self, world: World, *, enabled: bool, smoothing: bool) -> None:
        self._world, self._enabled, self._smoothing = world, enabled, smoothing
        self._step = self._steps_seen = 0
        self._is_due = self._must_be_visible = False
        self._unjudged: dict[int, dict[int, Reading]] = {}  # By step, and then by batch.

    def is_due(self, step: int, ends_epoch: bool) -> bool:
        if step != self._step:
            self._step, self._steps_seen = step, self._steps_seen + 1
            seen = self._steps_seen
            self._is_due = seen <= _FIRST_STEPS or seen.bit_count() == 1 or ends_epoch
        return self._enabled and self._is_due

    def read(self, index: int, output: Output, size: Size, must_be_visible: bool) -> None:
        """Note the loss of a step's batch.

        Args:
            must_be_visible: Whether a loss that cannot be read deserves a warning.
        """
        loss, summed = output.loss, output.reduction == "sum"
        assert loss is not None
        readings = self._unjudged.setdefault(self._step, {})
        if size.samples and not loss.is_meta:
            parts = read_parts(loss, size.samples)
            tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)
            rows = rows_compared(loss.grad_fn, size.samples) if loss.grad_fn else 0
            readings[index] = Reading(*size, summed, tolerance, parts, rows)
            self._must_be_visible = must_be_visible

    def judge_if_free(self) -> None:
        """Judge now if that needs neither the device nor the other processes."""
        readings = self._unjudged.get(self._step, {}).values()
        numbers = [n for each in readings for n in (each.weight, *sum(each.parts, ()))]
        if self._world.size == 1 and not any(isinstance(each, Tensor) for each in numbers):
            self._judge({self._step: self._unjudged.pop(self._step, {})})

    def judge(self) -> None:
        """Judge all that has been read. Every process must call this together."""
        if self._unjudged:
            steps, self._unjudged = self._unjudged, {}
            self._judge(steps)

    def _judge(self, steps: dict[int, dict[int, Reading]]) -> None:
        mine = {step: [_on_host(each) for each in found.values()] for step, found in steps.items()}
        shares = self._world.gather((mine, self._must_be_visible))
        must_be_visible = any(flag for _, flag in shares)
        for step in steps:
            readings = [each for share, _ in shares for each in share.get(step, ())]
            if self._enabled and (problem := self._problem(readings, must_be_visible)):
                self._enabled = False
                warn(f"Step {step} may differ from one step on its batches joined. {problem}")

    def _problem(self, readings: list[Reading], must_be_visible: bool) -> str | None:
        if len(readings) < 2:
            return None
        rows = {each.rows_compared for each in readings if each.samples > 1}
        # Processes may have gathered each other's samples, and then nothing is missing.
        gathered = self._world.size > 1 and rows == {sum(each.samples for each in readings)}
        if rows and all(rows) and not gathered:
            return _COMPARES
        if any(each.summed for each in readings):
            return _problem_with_sums(readings)
        if self._smoothing and any(each.scored and not each.weight for each in readings):
            return (
                "A batch has only classes of weight 0, so it is left out, although label "
                "smoothing would train on it. Give every class a weight above 0."
            )
        return _problem_with_means(readings, must_be_visible)


def _problem_with_sums(readings: list[Reading]) -> str | None:
    for term in _terms(readings):
        kinds = {part.kind for part in term}
        # Dividing by the same number in every batch leaves a sum a sum.
        is_mean = kinds == {"mean"} and (
            len({part.items for part in term}) > 1 or all(part.by_sample for part in term)
        )
        if (is_mean and readings[0].samples > 1) or kinds in ({"nonlinear"}, {"constant"}):
            return (
                "The loss is declared with reduction='sum', but a term of it is not a sum over "
                "the batch. Make every term a sum; or make each a mean, and pass weight=."
            )
    return None


def _problem_with_means(readings: list[Reading], must_be_visible: bool) -> str | None:
    for each in readings:
        counts_items = all(part.kind == "mean" and part.items >= 1 for part in each.parts)
        if counts_items and not each.weight:
            return f"A batch has the weight 0, but its loss counts items. {_ASK_FOR_WEIGHT}"
    readings = [each for each in readings if each.weight]
    if len(readings) < 2:
        return None
    weights, tolerance = [float(each.weight) for each in readings], readings[0].tolerance

    def follow_weights(values: Sequence[Number]) -> bool:
        return _all_close([v / w for v, w in zip(values, weights, strict=True)], tolerance)

    found: set[str] = set()
    for term in _terms(readings):
        term = _recognise_means(term, readings)
        kinds = {part.kind for part in term}
        counts, factors = [part.items for part in term], [part.factor for part in term]
        if not _all_close([part.coefficients for part in term if part.coefficients], 1e-6):
            kinds = {"nonlinear"}  # A product of two totals, as in a loss that balances experts.
        elif kinds == {"mean"} and not follow_weights(counts):
            return (
                f"Its batches were weighed as {_listed(weights)}, but their losses are means over "
                f"{_listed(counts)} items. {_ASK_FOR_WEIGHT}"
            )
        elif kinds == {"mean"} and len(set(weights)) > 1 and follow_weights(factors):
            kinds = {"sum"}  # A mean that is multiplied by the batch size.
        found |= kinds - ({"sum"} if "hidden" in kinds else set())
    if "nonlinear" in found:
        return _NONLINEAR
    if "sum" in found:
        return _SUMMED
    return _HIDDEN if "hidden" in found and must_be_visible else None


def _terms(readings: list[Reading]) -> list[Sequence[Part]]:
    """Each term of the loss, as it is in each batch, without those that are multiplied by 0."""
    parts = [each.parts for each in readings]
    if len(set(map(len, parts))) > 1:
        parts = [[part for part in each if part.factor] for each in parts]
    if len(set(map(len, parts))) > 1:  # The terms cannot be paired up, so take them as one.
        terms = [[part for part in each if part.kind != "constant"] for each in parts]
        return [[Part("hidden", 0, by_sample=all(p.by_sample for p in each)) for each in terms]]
    return [term for term in zip(*parts, strict=True) if any(part.factor for part in term)]


def _recognise_means(term: Sequence[Part], readings: list[Reading]) -> Sequence[Part]:
    """Rewrite a term that is a mean, but does not look like one in the graph."""
    pairs = list(zip(term, readings, strict=True))
    is_evidence = any(each.samples > 1 or part.kind != "hidden" for part, each in pairs)
    if is_evidence and all(part.by_sample for part in term):  # Whatever each sample's loss is.
        return [Part("mean", each.samples, part.factor) for part, each in pairs]
    counts = [_possible_count(part, each.weight) for part, each in pairs]
    return [Part("mean", count) for count in counts] if all(counts) and max(counts) > 1 else term


def _possible_count(part: Part, weight: Number) -> float:
    """The number of items that a sum or a hidden term may be a mean over, or else 0."""
    if part.kind == "sum" and part.factor:
        count = 1 / float(part.factor)  # As in `total * (1 / count)`.
        # A constant, as in `0.001 * total`, seldom divides the number of values.
        if not (_is_whole(part.items / count) or math.isclose(count, weight, rel_tol=1e-5)):
            return 0
    else:
        count = float(part.items) if part.kind == "hidden" else 0
    return count if _is_whole(count / weight) else 0


def _is_whole(value: Number) -> bool:
    return math.isfinite(value) and math.isclose(value, round(float(value)), rel_tol=1e-5)


def _all_close(values: Sequence[Number], tolerance: float) -> bool:
    return all(math.isclose(each, values[0], rel_tol=tolerance) for each in values)


def _on_host(reading: Reading) -> Reading:
    parts = [
        Part(kind, float(items), float(factor), by_sample, float(coefficients))
        for kind, items, factor, by_sample, coefficients in reading.parts
    ]
    return reading._replace(weight=float(reading.weight), scored=float(reading.scored), parts=parts)


def _listed(numbers: Sequence[Number]) -> str:
    return ", ".join(f"{float(each):g}" for each in numbers[:6]) + ", ..." * (len(numbers) > 6)
