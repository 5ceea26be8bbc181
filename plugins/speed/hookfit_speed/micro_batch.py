"""Splitting batches that do not fit into memory."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch

from hookfit import Batch, Compute, State, UsageError, hookimpl
from hookfit.toolkit import check_number, count_samples, records_arguments
from hookfit_speed.cutting import Cutter
from hookfit_speed.whole_samples import warn_of_batch_norm, watching_for_time_first


@records_arguments
class MicroBatch:
    """Split batches that run out of memory, and make the same update from their pieces.

    After a `torch.OutOfMemoryError` it halves the size of the pieces and tries the step again. It
    keeps the size that fits for the rest of the run, and after a resume.

    Args:
        size: The most samples in a piece, from the first step on. By default, a batch stays whole
            until it runs out of memory.
        count: `count(batch)` is the number of samples, for batches of an unusual layout.
        cut: `cut(batch, part)` is a batch of the samples in the slice `part`. Pass it with `count`.

    Attributes:
        size: The most samples in a piece of a training batch, or None if batches stay whole.
        inference_size: The same for validation, `evaluate` and `predict`.

    Example:
        fit(model, loader, plugins=[MicroBatch()])
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        count: Callable[[Batch], int] | None = None,
        cut: Callable[[Batch, slice], Batch] | None = None,
    ) -> None:
        if size is not None:
            size = check_number("size", size, whole=True, at_least=1, owner="MicroBatch")
        if (count, cut) != (None, None) and not (callable(count) and callable(cut)):
            raise UsageError(
                "MicroBatch needs both count= and cut= as functions, or neither: count(batch) is "
                "the number of samples, and cut(batch, part) has the samples in the slice `part`."
            )
        self._given_size, self._count, self._cut = size, count or count_samples, cut
        self._reset()

    def _reset(self) -> None:
        self.size = self.inference_size = self._given_size
        self._cutter = Cutter()
        self._has_cut = self._knows_layout = False

    @hookimpl
    def on_fit_setup(self) -> None:
        self._reset()

    @hookimpl
    def run_gradients(self, state: State, compute: Compute) -> None:
        while smaller := self._try(state, compute, self.size):
            self.size = smaller

    # Validation has a size of its own, so that it never changes training.
    @hookimpl
    def run_inference(self, state: State, compute: Compute) -> None:
        while smaller := self._try(state, compute, self.inference_size):
            self.inference_size = smaller

    def _try(self, state: State, compute: Compute, size: int | None) -> int | None:
        """None if pieces of this size fit. Otherwise the next size to try, in every process."""
        pieces: list[Batch] = []
        cut_lengths: set[int] = set()

        def split(batch: Batch) -> list[Batch]:
            own = [batch] if size is None or batch is None else self._split(batch, size)
            if len(own) > 1:
                cut_lengths.update(map(self._count, own))
                if state.training and not self._has_cut:
                    self._has_cut = True
                    warn_of_batch_norm(state.model)
            pieces.extend(own)
            return own

        must_watch = size is not None and self._cut is None and not self._knows_layout
        with watching_for_time_first(state.model, cut_lengths) if must_watch else nullcontext():
            error = compute(split)
        if error is None:
            self._knows_layout |= bool(cut_lengths)
            return None
        largest = max(state.world.gather(max(map(self._count_any, pieces))))
        where = f"Step {state.step}" if state.training else f"A {state.split} batch"
        if largest <= 1:
            raise torch.OutOfMemoryError(
                f"{where} does not fit into memory even one sample at a time, so MicroBatch cannot "
                "split it further. Make the samples smaller, or use Recompute, AMP or FSDP. If a "
                f"batch does hold several samples, pass count= and cut=. The error was: {error}"
            )
        smaller = math.ceil(min(largest, size or largest) / 2)
        if smaller == size:
            raise UsageError(
                f"MicroBatch's cut= was asked for one sample, and count= finds {largest} in the "
                "result. Have cut(batch, part) return only the samples in the slice `part`."
            )
        state.print(
            f"{where} ran out of memory with {largest} samples at a time. "
            f"MicroBatch now tries at most {smaller}.",
            file=sys.stderr,
        )
        return smaller

    def _count_any(self, batch: Batch) -> int:
        return 0 if batch is None else self._count(batch)

    def _split(self, batch: Batch, size: int) -> list[Batch]:
        """As few pieces as `size` allows, and as even as they can be."""
        samples = self._count(batch)
        if samples <= size:
            return [batch]
        number = math.ceil(samples / size)
        lengths = [samples // number + (index < samples % number) for index in range(number)]
        parts = [slice(*ends) for ends in pairwise([0, *accumulate(lengths)])]
        if self._cut is not None:
            return [self._cut(batch, part) for part in parts]
        return [self._cutter(batch, samples, part) for part in parts]

    def state_dict(self) -> dict[str, Any]:
        return {"given": self._given_size, "size": self.size, "inference": self.inference_size}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with the sizes that were found, unless the caller has now given another."""
        if saved["given"] == self._given_size:
            self.size, self.inference_size = saved["size"], saved["inference"]
