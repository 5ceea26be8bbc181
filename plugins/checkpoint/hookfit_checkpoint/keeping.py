"""Deciding which of a run's checkpoints are kept."""

from collections.abc import Mapping
from pathlib import Path

from hookfit_checkpoint import folders
from hookfit_checkpoint.folders import save_order
from hookfit_checkpoint.manifest import Manifest

_INTERIM_KEPT = 2  # The second is there in case the newest is damaged.


class Default(int):
    """A count that the caller has not passed. Unlike a plain int, it shows that in a copy too."""


KEEP, KEEP_BEST = Default(2), Default(1)


class Keeping:
    """How many of the newest and of the best checkpoints stay.

    A count that the caller has not passed is that of the run which is resumed. So a script that
    says nothing never deletes what an earlier one saved to be kept.
    """

    def __init__(self, keep: int | None, keep_best: int) -> None:
        self._given = {"keep": keep, "keep_best": keep_best}
        self.keep, self.keep_best = keep and int(keep), int(keep_best)
        self._spared: set[Path] = set()

    @property
    def fields(self) -> dict[str, int | None]:
        """For a manifest."""
        return {"keep": self.keep, "keep_best": self.keep_best}

    def take_over(self, own: Mapping[Path, Manifest]) -> None:
        """Go on as the run that wrote these checkpoints did."""
        newest = own[max(own, key=save_order)] if own else {}
        if isinstance(self._given["keep"], Default) and newest.get("keep", 0) != 0:
            self.keep = newest["keep"]
        if isinstance(self._given["keep_best"], Default) and newest.get("keep_best") is not None:
            self.keep_best = newest["keep_best"]
        # Up to 0.2.0 the counts were not stored. Higher ones show in what is there.
        unknown = {path: manifest for path, manifest in own.items() if "keep" not in manifest}
        if isinstance(self._given["keep"], Default) and unknown.keys() - self.choose(unknown):
            self._spared = set(unknown)

    def choose(self, own: Mapping[Path, Manifest]) -> set[Path]:
        """The checkpoints to keep."""
        latest_of_step = {own[path]["step"]: path for path in sorted(own, key=save_order)}
        newest_first = list(latest_of_step.values())[::-1]
        # An interim checkpoint takes no regular one's place, and goes once a regular one follows.
        regular = [path for path in newest_first if not own[path].get("interim")]
        interim = newest_first[: newest_first.index(regular[0])] if regular else newest_first
        kept = {*regular[: self.keep], *interim[:_INTERIM_KEPT], *self._spared}
        # Keep the best of every monitor that was used: a resume may have changed the monitor.
        scored = {path: own[path] for path in regular if own[path].get("score")}
        scores = [manifest["score"] for manifest in scored.values()]
        for score in {(each["monitor"], each["mode"]): each for each in scores}.values():
            kept.update(folders.best_first(scored, score)[: self.keep_best])
        return kept
