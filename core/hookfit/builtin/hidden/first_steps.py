"""What the first two steps of a run assign, which tells set-up from state."""

from typing import TypedDict

from torch import Tensor

from hookfit.toolkit import Change, Journal, Place, is_a, warn_inexact


class SavedFirstSteps(TypedDict):
    every_step: list[str]  # The paths that both steps assigned.
    built: list[str]  # Those of the objects that only the first one did.
    has_seen_two: bool


class FirstSteps:
    """Call `look` before the first step's forward passes, after them, and after the second's.

    Attributes:
        before: The paths that hooks had assigned before the first step.
        once: The values that the first step assigned and the second did not, by path.
        every_step: The paths that both assigned.
        hooked: The modules on which the first step has put hooks.
        has_seen_two: Whether that is known, from this run or from the one that it resumes.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self.looks = journal, 0
        self.before: set[str] = set()
        self.once: dict[str, object] = {}
        self.every_step: set[str] = set()
        self.hooked: set[Place] = set()
        self.has_seen_two = False
        self._to_build: list[str] = []
        self._built: dict[str, Journal] = {}

    def look(self) -> None:
        changes = [c for c in self._journal.changes(thorough=False) if c.how == "assigned"]
        assigned = {change.path: change.new for change in changes}
        self.looks += 1
        if self.looks == 1:
            self.before, self.once = set(assigned), assigned
            self.hooked = set(self._journal.hooked())
        elif self.looks == 2:
            new = {k: v for k, v in assigned.items() if v is not self.once.get(k, Change.MISSING)}
            self.once = {k: v for k, v in new.items() if k not in self.every_step}
            self.before -= new.keys()
            self.hooked = set(self._journal.hooked()) - self.hooked
            if lacking := [path for path in self._to_build if path not in assigned]:
                warn_inexact(
                    f"the first step has not built {lacking[0]} again. Build it in __init__."
                )
        else:
            self.has_seen_two = True
            self.every_step |= {k for k, v in self.once.items() if assigned.get(k) is not v}
            self.once = {k: v for k, v in self.once.items() if k not in self.every_step}
            for change in changes:
                if change.path in self.once and not is_a(change.new, (Tensor, int, float, str)):
                    self.inside(change)

    def is_set_once(self, change: Change) -> bool:
        return self.has_seen_two and self.once.get(change.path, Change.MISSING) is change.new

    def inside(self, built: Change) -> Journal:
        """A journal of an object that the run has built, from when it was first seen."""
        if built.path not in self._built:
            known = [place.value for place in self._journal.walk.places]
            # As an item, since a walk looks deeper into a root.
            self._built[built.path] = Journal(
                {"": [built.new]}, copies=False, skip=known, parameters=True
            )
        return self._built[built.path]

    def state_dict(self, built: list[str]) -> SavedFirstSteps:
        return {
            "every_step": sorted(self.every_step),
            "built": [path for path in built if path in self.once]
            if self.looks > 1
            else self._to_build,
            "has_seen_two": self.has_seen_two,
        }

    def load_state_dict(self, saved: SavedFirstSteps) -> None:
        self.every_step, self._to_build = set(saved["every_step"]), saved["built"]
        self.has_seen_two = saved["has_seen_two"]
