"""Dividing rows into groups of like length. Each group costs a pass, and its own padding."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from hookfit_speed.trim_padding.padding import Span

_MOST_BLOCKS = 32  # The rows of a larger batch are dealt out in blocks, to keep the search short.
# A decoder only projects the encoder's positions, which is about this share of its work on its own.
_SHARE_OF_OTHER_SEQUENCES = 0.2
# What a pass on the CPU costs whatever its size, in the time that a position takes for one weight.
_PASS_PER_WEIGHT = 12  # Reading the weight from memory.
_PASS_PER_TRAINED_WEIGHT = 20  # Adding up its gradient.
_PASS_PER_MODULE = 500_000  # Python's part.


class Group(NamedTuple):
    """Some rows, and the positions that they need of each sequence."""

    rows: list[int]
    spans: list[Span]


def count_weights(module: nn.Module) -> int:
    """The weights that each position is multiplied by. A table is only looked up."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return sum(weight.numel() for weight in weights if weight.ndim > 1)


def cost_of_a_pass(module: nn.Module) -> float:
    """What a further group costs on the CPU, as a number of positions."""
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    modules = sum(1 for _ in module.modules())
    fixed = _PASS_PER_TRAINED_WEIGHT * trained + _PASS_PER_MODULE * modules
    return _PASS_PER_WEIGHT + fixed / max(count_weights(module), 1)


def count_positions(rows: int, spans: Sequence[Span]) -> float:
    first, *others = (span.width for span in spans)
    return rows * (first + _SHARE_OF_OTHER_SEQUENCES * sum(others))


def make_groups(
    by_row: Sequence[Sequence[Span]], pass_cost: float, most: int | None = None
) -> list[Group]:
    """The cheapest groups, the longest first.

    Args:
        by_row: Each row's span in each sequence.
        pass_cost: What a group costs besides its positions.
        most: The most groups that there may be.
    """
    order = sorted(range(len(by_row)), key=lambda row: -count_positions(1, by_row[row]))
    size = math.ceil(len(order) / _MOST_BLOCKS)
    blocks = [order[start : start + size] for start in range(0, len(order), size)]
    block_spans = [_covering([by_row[row] for row in block]) for block in blocks]
    # For the first so many blocks: by the number of groups, their least cost and where they end.
    best: list[dict[int, tuple[float, list[int]]]] = [{0: (0.0, [0])}]
    for stop in range(1, len(blocks) + 1):
        options: dict[int, tuple[float, list[int]]] = {}
        spans, rows = block_spans[stop - 1], 0
        for start in reversed(range(stop)):
            spans, rows = _covering([spans, block_spans[start]]), rows + len(blocks[start])
            cost = pass_cost + count_positions(rows, spans)
            for count, (earlier_cost, ends) in best[start].items():
                key = count + 1 if most else 0  # Without a limit, their number does not matter.
                is_cheaper = key not in options or earlier_cost + cost < options[key][0]
                if is_cheaper and key <= (most or 0):
                    options[key] = earlier_cost + cost, [*ends, stop]
        best.append(options)
    _, ends = min(best[-1].values())
    return [
        Group(order[start * size : stop * size], _covering(block_spans[start:stop]))
        for start, stop in pairwise(ends)
    ]


def _covering(by_row: Sequence[Sequence[Span]]) -> list[Span]:
    return [
        Span(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*by_row, strict=True)
    ]
