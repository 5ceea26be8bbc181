"""Which keys a run's records can have, as far as that is known before the first step."""

from collections.abc import Collection
from itertools import permutations

from hookfit.report.metrics import Metrics
from hookfit.values.errors import UsageError

_OF_TRAINING = ("epoch", "step", "samples", "elapsed_s", "lr", "samples_per_s")
# The hooks from which `state.log` adds a `val/` key.
_LOG_IN_VALIDATION = {"transform_batch", "run_forward", "on_batch_end", "run_inference"}
_LOG_IN_TRAINING = {
    *_LOG_IN_VALIDATION,
    *("on_fit_start", "on_epoch_start", "run_backward", "on_gradients", "run_optimizer"),
    *("run_gradients", "on_step_end", "on_record", "get_stop_reason", "on_save_point"),
}


class RecordKeys:
    """
    Args:
        sets: The names of the validation sets. A single set has the name None.
        hooks: The hooks that plugins implement.
        forward_may_log: Whether the forward pass may add keys: the caller gave `forward=`, or a
            module is a plugin too, and so can keep the State.

    Attributes:
        known: The keys that every `epoch` record will have.
    """

    def __init__(
        self,
        metrics: Metrics,
        val_metrics: Metrics,
        sets: Collection[str | None],
        hooks: Collection[str],
        forward_may_log: bool,
    ) -> None:
        prefixes = ["val/" if name is None else f"val/{name}/" for name in sets]
        self.known = [*_OF_TRAINING, *(f"train/{name}" for name in ("loss", *metrics.of_batches))]
        of_sets = [*metrics.of_sets, *val_metrics.of_sets]
        names = ["loss", *metrics.of_batches, *val_metrics.of_batches, *filter(None, of_sets)]
        self.known += [prefix + name for prefix in prefixes for name in names]
        for outer, inner in permutations(prefixes, 2):
            for key in (outer + name for name in names if inner.startswith(outer)):
                if key.startswith(inner):
                    raise UsageError(
                        f"The record key {key!r} would stand for a metric of the set "
                        f"{outer[4:-1]!r}, but reads as one of the set {inner[4:-1]!r}. Rename one."
                    )

        # Any key that starts with one of these may appear.
        self._open = ["train/"]
        self._open += [f"{each}{name}/" for each in prefixes for name in of_sets]
        if forward_may_log or "" in of_sets or _LOG_IN_VALIDATION.intersection(hooks):
            self._open += prefixes
        if "transform_record" in hooks:
            self._open.append("")
        if not forward_may_log and not _LOG_IN_TRAINING.intersection(hooks):
            self._open.remove("train/")

    def may_have(self, key: str) -> bool:
        return key in (*self.known, "tokens", "tokens_per_s") or key.startswith(tuple(self._open))
