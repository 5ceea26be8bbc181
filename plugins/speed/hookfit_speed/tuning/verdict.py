"""Telling a gain from noise, by times that were taken in pairs."""

import math
import statistics
from collections.abc import Sequence

_MOST_PAIRS = 24
_CHANCE = 0.02  # How often luck alone may win as many pairs as a candidate needs.
_CLEAR = 0.85  # A candidate whose every time is under this share of the other's needs few pairs.
_LONG_S = 0.02  # A time this long is seldom changed much by a single interruption.

Pairs = Sequence[tuple[float, float]]  # The seconds without a candidate, and with it.


def saving(pairs: Pairs) -> float:
    return statistics.median(without - with_it for without, with_it in pairs)


def pays(pairs: Pairs, least_s: float, *, is_last: bool) -> bool | None:
    """Whether the candidate saves at least `least_s`. None asks for another pair.

    Args:
        is_last: Whether there is no time for another pair.
    """
    without, with_it = zip(*pairs, strict=True)
    count, is_enough = len(pairs), saving(pairs) >= least_s
    if count >= ((1 if is_last else 2) if min(without) >= _LONG_S else 3):
        if is_enough and max(with_it) < _CLEAR * min(without):
            return True
        if max(without) < _CLEAR * min(with_it):
            return False
    if is_enough and _is_beyond_luck([second < first for first, second in pairs]):
        return True
    is_too_small = _is_beyond_luck([first - second < least_s for first, second in pairs])
    return False if is_too_small or is_last or count >= _MOST_PAIRS else None


def _is_beyond_luck(outcomes: list[bool]) -> bool:
    """The sign test: whether tossing a coin would seldom give this many that are true."""
    count = len(outcomes)
    ways = sum(math.comb(count, heads) for heads in range(sum(outcomes), count + 1))
    return bool(ways / 2**count <= _CHANCE)
