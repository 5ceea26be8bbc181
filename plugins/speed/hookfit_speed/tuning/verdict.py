"""Telling a gain from noise, by times that were taken in pairs."""

import math
import statistics
from collections.abc import Sequence

_MOST_PAIRS = 40
_CLOSE_CALL_PAIRS = 15  # The most for a candidate that is faster, but perhaps by too little.
# How often luck alone may win as many pairs as a candidate needs. The first figure is for the test
# after every pair, which luck gets many tries at. The second is for when the time has run out.
_CHANCE, _LAST_CHANCE = 0.002, 0.016
# A candidate whose every time is under this share of the other's needs only so many pairs.
_CLEAR, _CLEAR_PAIRS = 0.85, 4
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
    if count >= _CLEAR_PAIRS or (is_last and min(without) >= _LONG_S):
        if is_enough and max(with_it) < _CLEAR * min(without):
            return True
        if max(without) < _CLEAR * min(with_it):
            return False
    if count >= _CLEAR_PAIRS and saving(pairs) < -least_s:  # Further pairs would cost, to no end.
        return False
    wins = [second < first for first, second in pairs]
    is_faster = _chance_of(wins) <= (_LAST_CHANCE if is_last else _CHANCE)
    if is_faster and (is_enough or count >= _CLOSE_CALL_PAIRS):
        return is_enough
    is_too_small = _chance_of([first - second < least_s for first, second in pairs]) <= _LAST_CHANCE
    return False if is_too_small or is_last or count >= _MOST_PAIRS else None


def _chance_of(outcomes: list[bool]) -> float:
    """The sign test: how often tossing a coin would give at least this many that are true."""
    count = len(outcomes)
    ways = sum(math.comb(count, heads) for heads in range(sum(outcomes), count + 1))
    return float(ways / 2**count)
