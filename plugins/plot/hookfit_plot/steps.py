"""The curves of `step` records, which the history leaves out, in bounded memory."""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from hookfit import Hooks

MOST_POINTS = 400


class StepCurves:
    """For each key, at most `MOST_POINTS` means, each over equally many neighbouring records."""

    def __init__(self) -> None:
        # The last point of a curve holds `filled` records so far, and the others `stride`.
        self._curves: dict[str, dict[str, Any]] = {}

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

    def state_dict(self) -> dict[str, Any]:
        return _copied(self._curves)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._curves = _copied(saved)


def _copied(curves: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: {**curve, "steps": list(curve["steps"]), "values": list(curve["values"])}
        for key, curve in curves.items()
    }


# How plot_history finds the curves of a State, even after its Plot has served another fit.
OF_RUN: "WeakKeyDictionary[Hooks, StepCurves]" = WeakKeyDictionary()
