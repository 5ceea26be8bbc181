"""Keeping the values of `step` records in bounded memory. `state.history` does not hold them."""

import math
from collections.abc import Mapping
from typing import TypedDict
from weakref import WeakKeyDictionary

from hookfit import Hooks

MOST_POINTS = 400


class _Curve(TypedDict):
    stride: int  # How many records each complete point is the mean of.
    filled: int  # How many records are in the last point so far.
    steps: list[float]
    values: list[float]


class StepCurves:
    """Keeps at most `MOST_POINTS` points for each key, by averaging neighbouring records."""

    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def add(self, key: str, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        if key not in self._curves:
            self._curves[key] = {"stride": 1, "filled": 1, "steps": [], "values": []}
        curve = self._curves[key]
        steps, values = curve["steps"], curve["values"]
        if curve["filled"] < curve["stride"]:
            curve["filled"] += 1
            steps[-1] += (step - steps[-1]) / curve["filled"]
            values[-1] += (value - values[-1]) / curve["filled"]
            return
        if len(steps) == MOST_POINTS:
            curve["stride"] *= 2
            for points in (steps, values):
                points[:] = [a / 2 + b / 2 for a, b in zip(points[::2], points[1::2], strict=True)]
        curve["filled"] = 1
        steps.append(float(step))
        values.append(float(value))

    def points(self) -> dict[str, list[tuple[float, float]]]:
        return {
            key: list(zip(curve["steps"], curve["values"], strict=True))
            for key, curve in self._curves.items()
        }

    def state_dict(self) -> dict[str, _Curve]:
        return _copied(self._curves)

    def load_state_dict(self, saved: Mapping[str, _Curve]) -> None:
        self._curves = _copied(saved)


def _copied(curves: Mapping[str, _Curve]) -> dict[str, _Curve]:
    return {
        key: {**curve, "steps": list(curve["steps"]), "values": list(curve["values"])}
        for key, curve in curves.items()
    }


# plot_history() finds a State's curves here, because its Plot may have been reused since.
STEP_CURVES_BY_RUN: "WeakKeyDictionary[Hooks, StepCurves]" = WeakKeyDictionary()
