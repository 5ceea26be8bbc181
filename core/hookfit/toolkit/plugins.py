"""Checks of how a plugin was listed."""

from collections.abc import Callable
from typing import TypeVar

from hookfit.values.errors import UsageError
from hookfit.values.state import State

P = TypeVar("P")


def check_listed_once(
    state: State, kind: type[P], advice: str, *, where: Callable[[P], bool] | None = None
) -> None:
    """Raise a `UsageError` if the run has more than one plugin of the class `kind`.

    Args:
        state: Any State of the run.
        kind: The plugin's class. Subclasses count.
        advice: Ends the message: why two do harm, and what to do.
        where: Count only the plugins for which this is true.

    Example:
        check_listed_once(state, Notify, "Pass all addresses to one: Notify([first, second]).")
    """
    plugins = [other for other in state.hooks.plugins.values() if isinstance(other, kind)]
    if sum(where is None or where(other) for other in plugins) > 1:
        raise UsageError(f"{kind.__name__} is listed twice. {advice}")
