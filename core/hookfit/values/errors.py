"""Errors, warnings, and the two exceptions that skip a step."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hookfit.values.credentials import hide_secrets
from hookfit.values.printable import printable


class HookfitError(Exception):
    """The base of every error that hookfit raises.

    An error raised inside a hook keeps its own type, and gets a note that names the plugin and
    the hook.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*_safe_to_show(args))


class UsageError(HookfitError, ValueError):
    """An argument, a batch or a call cannot be used. The message names the fix."""


class PluginError(UsageError):
    """A plugin cannot be loaded, or one of its hooks is written wrongly."""


class ResumeError(UsageError):
    """A snapshot does not fit the run that was asked to continue from it."""


class NonFiniteLossError(HookfitError, FloatingPointError):
    """A loss or gradient was NaN or infinite, and the update was not made.

    The parameters are as the step before left them. Buffers, such as BatchNorm's running
    statistics, have seen the batch.
    """


class HookfitWarning(UserWarning):
    """The base of every warning that hookfit gives."""

    def __init__(self, *args: object) -> None:
        super().__init__(*_safe_to_show(args))


class ResumeWarning(HookfitWarning):
    """A resumed run will not match the unbroken one, or has nothing left to do."""


class SkipStep(Exception):
    """Raise from `transform_batch` to `on_gradients` to drop this step's update."""


class SkipEpoch(SkipStep):
    """Raise from `transform_batch` to `on_gradients` to drop this update and end the epoch."""


def _safe_to_show(args: Iterable[object]) -> list[object]:
    """A message may quote an argument or another library's error, and so any text at all."""
    return [
        printable(hide_secrets(arg), keep="\n\t") if isinstance(arg, str) else arg for arg in args
    ]


def warn(message: str) -> None:
    warnings.warn(message, HookfitWarning, stacklevel=2)


_causes: ContextVar[tuple[list[str], bool]] = ContextVar("causes")


@contextmanager
def noting_inexact(causes: list[str], *, warns: bool = True) -> Iterator[None]:
    """Add to `causes` whatever `warn_inexact` is told inside this block."""
    token = _causes.set((causes, warns))
    try:
        yield
    finally:
        _causes.reset(token)


def warn_inexact(cause: str) -> None:
    """Give a `ResumeWarning` that this resume is not exact, and add `cause` to `state.inexact`.

    Called from a `state_dict`, it says what the snapshot lacks. That gives a warning at the first
    save, and again at each resume from such a snapshot.

    Example:
        def load_state_dict(self, saved):
            if saved["size"] != self.size:
                warn_inexact("the queue has another size, so it starts empty.")
    """
    causes, warns = _causes.get(([], True))
    causes.append(hide_secrets(cause))
    if warns:
        message = f"This resumed run will not be bit-identical to an unbroken one: {cause}"
        warnings.warn(message, ResumeWarning, stacklevel=2)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest of `choices`, or "" if none is close.

    >>> did_you_mean("val/los", ["val/loss", "lr"])
    " Did you mean 'val/loss'?"
    """
    close = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
