"""Which keys a run's records can have, as far as that is known before the first step."""

from collections.abc import Collection, Sequence
from itertools import permutations
from typing import NamedTuple

from hookfit.values.errors import UsageError
from hookfit.values.types import Split

_OF_TRAINING = ("epoch", "step", "samples", "elapsed_s", "lr", "samples_per_s")


class MetricNames(NamedTuple):
    """The names of a run's metrics."""

    in_training: Sequence[str]
    in_validation: Sequence[str]
    # Those of the last that may give several values, as `f1/0` and `f1/1`. A collection of
    # metrics has the name "", and gives names of its own.
    with_parts: Sequence[str]


class RecordKeys:
    """Tells a misspelt `monitor` from a key that may yet appear.

    Args:
        sets: The names of the validation sets. A single set has the name None.
        logged_in: The splits in which a hook or the forward pass may add keys of its own.
        is_transformed: Whether a plugin has `transform_record`, and so may add any key.

    Attributes:
        known: The keys that every `epoch` record will have.
    """

    def __init__(
        self,
        metrics: MetricNames,
        sets: Collection[str | None],
        logged_in: Collection[Split],
        is_transformed: bool,
    ) -> None:
        prefixes = ["val/" if name is None else f"val/{name}/" for name in sets]
        scores = ["loss", *filter(None, metrics.in_validation)]
        _check_unambiguous(prefixes, scores)
        self.known = [*_OF_TRAINING, *(f"train/{name}" for name in ("loss", *metrics.in_training))]
        self.known += [prefix + name for prefix in prefixes for name in scores]

        # Any key that starts with one of these may appear.
        self._open = [f"{prefix}{name}/" for prefix in prefixes for name in metrics.with_parts]
        if "train" in logged_in:
            self._open.append("train/")
        if "val" in logged_in or "" in metrics.with_parts:
            self._open += prefixes
        if is_transformed:
            self._open.append("")

    def may_have(self, key: str) -> bool:
        return key in (*self.known, "tokens", "tokens_per_s") or key.startswith(tuple(self._open))


def _check_unambiguous(prefixes: Sequence[str], scores: Sequence[str]) -> None:
    """Refuse, for example, the metric "b/acc" if there are sets named "a" and "a/b"."""
    for outer, inner in permutations(prefixes, 2):
        for key in (outer + name for name in scores):
            if inner.startswith(outer) and key.startswith(inner):
                raise UsageError(
                    f"The record key {key!r} would stand for a metric of the set "
                    f"{outer[4:-1]!r}, but reads as one of the set {inner[4:-1]!r}. Rename one."
                )
