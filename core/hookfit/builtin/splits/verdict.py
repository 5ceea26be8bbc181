"""Checking that a step over several batches equals the step over the joined batch.

The engine scales each batch's loss by the batch's weight: the count that it saw in the forward
pass, or else a guess. That is right if the loss is a mean over a proportional number of items.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hookfit.toolkit import LossTerm

Number = float | Tensor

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
    is_sum: bool  # Whether the loss was declared as a sum.
    is_counted: bool  # Whether the engine saw its count as it was computed.
    tolerance: float
    terms: list[LossTerm]
    rows_compared: int


def find_problem(
    readings: list[Reading], processes: int, smooths_labels: bool, must_be_readable: bool
) -> str | None:
    """What is wrong with the weights of one step's batches, and what to do. None if nothing is.

    Args:
        readings: Those of every process.
        must_be_readable: Whether a loss that cannot be read is a problem.
    """
    if len(readings) < 2:
        return None
    rows = {reading.rows_compared for reading in readings if reading.samples > 1}
    # Processes may have gathered each other's samples, and then nothing is missing.
    has_gathered = processes > 1 and rows == {sum(reading.samples for reading in readings)}
    if rows and all(rows) and not has_gathered:
        return _COMPARES
    if any(reading.is_sum for reading in readings):
        return _problem_with_sums(readings)
    if smooths_labels and any(reading.scored and not reading.weight for reading in readings):
        return (
            "A batch has only classes of weight 0, so it is left out, although label "
            "smoothing would train on it. Give every class a weight above 0."
        )
    return _problem_with_means(readings, must_be_readable)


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


def _problem_with_means(readings: list[Reading], must_be_readable: bool) -> str | None:
    for reading in readings:
        counts_items = all(part.kind == "mean" and part.items >= 1 for part in reading.terms)
        if counts_items and not (reading.weight or reading.is_counted):
            return f"A batch has the weight 0, but its loss counts items. {_ASK_FOR_WEIGHT}"
    readings = [reading for reading in readings if reading.weight]
    if len(readings) < 2:
        return None
    weights, tolerance = [float(reading.weight) for reading in readings], readings[0].tolerance

    def follow_weights(values: Sequence[Number]) -> bool:
        return _all_close([v / w for v, w in zip(values, weights, strict=True)], tolerance)

    is_counted = all(reading.is_counted for reading in readings)
    found: set[str] = set()
    for term in _terms(readings):
        is_mean = all(part.kind == "mean" for part in term)
        if not (is_counted and is_mean and follow_weights([part.items for part in term])):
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
    return _HIDDEN if "hidden" in found and must_be_readable and not is_counted else None


def _terms(readings: list[Reading]) -> list[Sequence[LossTerm]]:
    """Each term of the loss, with a part for each batch. Terms that are times 0 are left out."""
    by_batch = [reading.terms for reading in readings]
    if len(set(map(len, by_batch))) > 1:
        by_batch = [[part for part in parts if part.factor] for parts in by_batch]
    if len(set(map(len, by_batch))) > 1:  # The terms cannot be paired up, so take them as one.
        return [[_as_one(parts) for parts in by_batch]]
    return [term for term in zip(*by_batch, strict=True) if any(part.factor for part in term)]


def _as_one(parts: list[LossTerm]) -> LossTerm:
    by_sample = all(part.by_sample for part in parts if part.kind != "constant")
    return LossTerm("hidden", 0, by_sample=by_sample)


def _recognise_means(term: Sequence[LossTerm], readings: list[Reading]) -> Sequence[LossTerm]:
    """Rewrite a term that is a mean, but does not look like one in the graph."""
    pairs = list(zip(term, readings, strict=True))
    is_evidence = any(reading.samples > 1 or part.kind != "hidden" for part, reading in pairs)
    if is_evidence and all(part.by_sample for part in term):  # Whatever each sample's loss is.
        return [LossTerm("mean", reading.samples, part.factor) for part, reading in pairs]
    counts = [_possible_count(part, reading.weight) for part, reading in pairs]
    return (
        [LossTerm("mean", count) for count in counts] if all(counts) and max(counts) > 1 else term
    )


def _possible_count(part: LossTerm, weight: Number) -> float:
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
    return all(math.isclose(value, values[0], rel_tol=tolerance) for value in values)


def _listed(numbers: Sequence[Number]) -> str:
    return ", ".join(f"{float(number):g}" for number in numbers[:6]) + ", ..." * (len(numbers) > 6)
