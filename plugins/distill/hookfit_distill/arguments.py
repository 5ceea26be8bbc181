"""Checks of the arguments that the plugin and the plain functions share."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from hookfit import UsageError

DIVERGENCES = ("kl", "reverse_kl", "jsd", "mse")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_formula(temperature: Any, divergence: Any, alpha: Any = 1) -> None:
    if not is_number(temperature) or temperature <= 0:
        raise UsageError(f"temperature={temperature!r} must be a number above 0. 1 to 8 is usual.")
    if not is_number(alpha) or not 0 <= alpha <= 1:
        raise UsageError(
            f"alpha={alpha!r} must be a number from 0 (only the task's loss) to 1 (only the "
            "teacher's)."
        )
    if divergence not in DIVERGENCES:
        raise UsageError(
            f"divergence={divergence!r} is not known. Use one of {DIVERGENCES}, "
            "or write the formula yourself with Distill(loss=...)."
        )
    if divergence == "mse" and temperature not in (1, 2):  # 2 is the default, and 1 does nothing.
        raise UsageError("temperature= would be ignored with divergence='mse'. Leave it out.")


def teacher_shares(weights: Sequence[float] | None, teachers: int) -> tuple[float, ...]:
    """`weights`, scaled so that they sum to 1."""
    given = [1.0] * teachers if weights is None else weights
    if (
        not isinstance(given, (list, tuple))
        or len(given) != teachers
        or not all(is_number(weight) and weight >= 0 for weight in given)
        or not sum(given)
    ):
        raise UsageError(
            f"weights={weights!r} does not fit {teachers} teacher(s). Give a list with a number "
            "for each teacher, none below 0 and not all 0."
        )
    return tuple(float(weight / sum(given)) for weight in given)


def check_class_dim(class_dim: Any) -> None:
    if class_dim is not None and type(class_dim) is not int:
        raise UsageError(f"class_dim={class_dim!r} is not a dimension. Use one such as 1 or -1.")
