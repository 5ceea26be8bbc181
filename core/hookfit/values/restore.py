"""The caller's choice of what a resume restores."""

from collections.abc import Sequence
from dataclasses import dataclass

from hookfit.values.arguments import check_flag, check_number
from hookfit.values.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Restore:
    """What to take from the snapshot, whether `resume=` or a plugin gives it. The default is all.

    A choice is applied once. Each snapshot records the choice of the run that took it, and a run
    with that same choice resumes it whole. So a script can be started again after a crash.

    Args:
        weights_only: Take the weights, and start a new run at step 0.
        without: What to leave as this run built it: "optimizer_settings", "data" for the place
            in the data, and plugins by their names in `state.hooks.plugins`.
        skip_batches: Pass over the next so many batches of each process, without a step.
        name: Any text. Change it to apply the same choice once more.
        replay: With False, data that cannot seek is not loaded again up to its place. The resume
            is then quick and not exact, and `exact-data` warns.
            This applies at every resume.

    Example:
        fit(model, new_data, epochs=5, resume=saved, restore=Restore(without=["data"]))
    """

    weights_only: bool = False
    without: str | Sequence[str] = ()
    skip_batches: int = 0
    name: str = ""
    replay: bool = True

    def __post_init__(self) -> None:
        check_flag("weights_only", self.weights_only, owner="Restore")
        check_flag("replay", self.replay, owner="Restore")
        check_number("skip_batches", self.skip_batches, whole=True, at_least=0, owner="Restore")
        names = [self.without] if isinstance(self.without, str) else self.without
        if not isinstance(names, (list, tuple, set)) or not all(type(x) is str for x in names):
            raise UsageError(
                f"Restore got without={self.without!r}. Pass a list of names: "
                "'optimizer_settings', 'data', or a plugin's, which is usually that of its class."
            )
        object.__setattr__(self, "without", tuple(sorted(set(names))))
        if self.weights_only and (self.without or self.skip_batches):
            raise UsageError(
                "Restore(weights_only=True) starts a new run, so without= and skip_batches= would "
                "be ignored. Pass either weights_only= or those."
            )

    @property
    def choice(self) -> str | None:
        """The part that is applied once, as text. None if everything is restored."""
        parts = {
            "weights_only": self.weights_only,
            "without": list(self.without),
            "skip_batches": int(self.skip_batches),
        }
        if not any(parts.values()):
            return None
        given = (
            f"{key}={value!r}" for key, value in (parts | {"name": self.name}).items() if value
        )
        return f"Restore({', '.join(given)})"
