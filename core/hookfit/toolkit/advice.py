"""Keeping a check that only gives advice from ending a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hookfit.values.credentials import hide_secrets
from hookfit.values.state import State


@contextmanager
def advisory(state: State, check: str) -> Iterator[None]:
    """A context for a check that the run can do without. If it fails, a line says so.

    A warning that the caller has turned into an error still ends the run. Keep exchanges with
    other processes outside the context, since only one process may fail.

    Example:
        with advisory(state, "The check for dead layers"):
            warn_of_dead_layers(state.model)
    """
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        first_line = hide_secrets(str(error)).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line:.200}"
        state.print(f"{check} is left out, because it failed with {cause}", file=sys.stderr)
