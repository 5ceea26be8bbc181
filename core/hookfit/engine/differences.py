"""What makes a resumed run another experiment than the one that was saved."""

from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import ResumeError, noting_inexact, warn_inexact
from hookfit.values.world import World


class Differences:
    """Collects differences as a resume starts, until it is known whether the run will train.

    If it will, each becomes a warning. If not, `fit` would return the saved run's weights and
    scores as this experiment's result, so they become an error.

    Args:
        inexact: The list behind `state.inexact`.

    Attributes:
        outdated: For each part that some resume has changed, how many records the history had then.
    """

    def __init__(self, inexact: list[str]) -> None:
        self.outdated: dict[str, int] = {}
        self._inexact = inexact
        self._records_at_resume = 0
        self._found: dict[str, str] = {}  # The part of each cause.
        self._to_warn_of: list[str] = []

    def load(self, outdated: dict[str, int], records: int) -> None:
        self.outdated, self._records_at_resume = dict(outdated), records

    def note(self, part: str, cause: str, warns: bool) -> None:
        """The work of `state.note_difference`."""
        cause = hide_secrets(cause)
        if _has_scores(part) and part in self._found.values():
            return  # Another plugin has found it already.
        self._found[cause] = part
        if _has_scores(part):
            self.outdated[part] = self._records_at_resume
        if warns:
            self._inexact.append(cause)
            self._to_warn_of.append(cause)

    def share(self, world: World) -> None:
        """Take over what only other processes have found, so that all decide alike."""
        for found in world.gather(self._found):
            for cause, part in found.items():
                if part not in self._found.values():
                    self.note(part, cause, warns=False)

    def refuse_finished_run(self, step: int) -> None:
        if self._found:
            causes = "".join(f"\n- {cause}" for cause in self._found)
            raise ResumeError(
                f"The saved run had finished at step {step}, and was another experiment:{causes}\n"
                "Give each experiment a new run_dir=. To start one from the saved weights, pass "
                "restore=Restore(weights_only=True). To train the saved run further as it is now, "
                "raise the limit that ended it, such as epochs=."
            )

    def warn(self) -> None:
        with noting_inexact([]):  # They are in `state.inexact` already.
            while self._to_warn_of:
                warn_inexact(self._to_warn_of.pop(0))

    def outdated_records(self, key: str) -> int:
        """The work of `state.outdated_records`."""
        counts = (count for part, count in self.outdated.items() if _measures(key, part))
        return max(counts, default=0)


def _has_scores(part: str) -> bool:
    return part.partition("/")[0] in ("data", "loss", "val")


def _measures(key: str, part: str) -> bool:
    """Whether a record key's values change their meaning with this part of the experiment."""
    if part == "loss":
        return key.endswith("/loss")
    if part == "data":
        return key.startswith("train/")
    return key.startswith(f"{part}/")  # Such as "val", or "val/clean" for a named set.
