"""Letting only one live run save checkpoints in a folder."""

import warnings
from pathlib import Path

from hookfit import HookfitWarning, State, UsageError
from hookfit.toolkit import try_lock

_NAME = ".checkpoint.lock"


def hold(state: State, run_dir: Path) -> None:
    """Lock `run_dir` until the run ends."""
    (run_dir / _NAME).open("ab").close()  # A folder that cannot be written to is an error.
    try:
        file = try_lock(run_dir / _NAME)
    except OSError as error:
        warnings.warn(
            f"{run_dir} cannot be locked ({error.strerror}), so a second run there would not be "
            "refused. Give each run its own run_dir=.",
            HookfitWarning,
            stacklevel=2,
        )
        return
    if file is None:
        raise UsageError(
            f"Another live run is saving checkpoints in {run_dir}. Give each run its own "
            "run_dir=, or end the other one: finish(state) if it is in this process."
        )
    state.add_cleanup(file.close)
