"""Checks of plain arguments, for the core and for plugins."""

import math
import numbers
import operator
from typing import Any, Literal, overload

from hookfit.values.errors import UsageError


@overload
def check_number(  # type: ignore[overload-overlap]
    name: str,
    value: object,
    *,
    whole: Literal[True],
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    owner: str = "",
) -> int: ...


@overload
def check_number(
    name: str,
    value: object,
    *,
    whole: bool = False,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    owner: str = "",
) -> float: ...


def check_number(
    name: str,
    value: Any,
    *,
    whole: bool = False,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    owner: str = "",
) -> float:
    """Return `value` as an int or a float, or raise a `UsageError` that says what is allowed.

    Booleans, text and NaN are refused. So is infinity, unless you pass `at_most=math.inf`.

    Args:
        name: The argument's name.
        value: What the caller passed.
        whole: Allow only integers, and return an int.
        above, at_least, below, at_most: The bounds.
        owner: The plugin's name, for the message.

    Example:
        self.decay = check_number("decay", decay, at_least=0, below=1, owner="EMA")
    """
    number = math.nan
    if not isinstance(value, bool):
        if whole and hasattr(value, "__index__"):
            number = operator.index(value)
        elif not whole and isinstance(value, numbers.Real):
            number = float(value)
    if (
        (math.isfinite(number) or number == at_most)
        and (above is None or number > above)
        and (at_least is None or number >= at_least)
        and (below is None or number < below)
        and (at_most is None or number <= at_most)
    ):
        return number

    bounds = {"above": above, "from": at_least, "to below": below, "to": at_most}
    wanted = ["a whole number" if whole else "a number"]
    wanted += [f"{word} {n:g}" for word, n in bounds.items() if n is not None and n != math.inf]
    found = f"{owner}({name}={value!r})" if owner else f"{name}={value!r}"
    raise UsageError(f"{found} is not allowed. Pass {' '.join(wanted)}.")


def check_state_methods(what: str, value: object, error: type[UsageError]) -> None:
    methods = ("state_dict", "load_state_dict")
    for has, lacks in (methods, methods[::-1]):
        if hasattr(value, has) and not hasattr(value, lacks):
            raise error(f"{what} has {has} but no {lacks}, so it would not be resumed. Add that.")


def check_flag(name: str, value: object, *, owner: str = "") -> bool:
    """Return `value` as a bool. Text is refused, because Python takes "false" for True.

    Example:
        self.warmup = check_flag("warmup", warmup, owner="EMA")
    """
    if isinstance(value, str):
        found = f"{owner}({name}={value!r})" if owner else f"{name}={value!r}"
        raise UsageError(f"{found} is text. Pass True or False, without quotes.")
    return bool(value)
