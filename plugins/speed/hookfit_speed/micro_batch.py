"""Splitting batches that do not fit into memory."""

import math
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from hookfit import Batch, Compute, State, UsageError, hookimpl
from hookfit.toolkit import check_number, count_samples, records_arguments
from hookfit_speed.cutting import Cutter, even_parts
from hookfit_speed.inside import InsideCuts
from hookfit_speed.separable import (
    is_known_to_separate,
    pieces_stand_alone,
    separates,
    trial_rows,
)
from hookfit_speed.whole_samples import warn_of_batch_norm, watching_for_time_first


@records_arguments
class MicroBatch:
    """Split batches that run out of memory, and make the same update from their pieces.

    When memory runs out, it halves the size of the pieces and tries the step again. It
    keeps the size that fits for the rest of the run, and after a resume.

    If the loss mixes samples, as a contrastive one does, the batch is cut inside the call of the
    model, so the loss gets whole outputs. That costs one more forward pass.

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
        self._inside: InsideCuts | None = None
        self._size_inside: int | None = None  # The size at which this step is cut inside the model.
        # What `separates` has found for each set of data, in a run and in each call of `evaluate`.
        self._separates: dict[str, bool] = {}
        self._tried_in: list[int] = []  # The epoch and the bit length of the step at the trials.
        self._separates_in_call: WeakKeyDictionary[object, dict[str, bool]] = WeakKeyDictionary()

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._reset()
        state.add_cleanup(partial(setattr, self, "_inside", None))

    @hookimpl
    def run_gradients(self, state: State, compute: Compute) -> None:
        # A loss may gain a term later, as after a warm-up. So try it again in each epoch, and
        # whenever the number of steps has doubled.
        if self._tried_in != (stretch := [state.epoch, state.step.bit_length()]):
            self._tried_in = stretch
            self._separates = {key: False for key, found in self._separates.items() if not found}
        while smaller := self._try(state, compute, self.size):
            self.size = smaller

    @hookimpl(wrapper=True)
    def run_optimizer(self) -> Generator[None, None, None]:
        """A closure, as for LBFGS or SAM, runs the step's batches again."""
        if self._inside is None or self._size_inside is None:
            return (yield)
        with self._inside.cutting(self._size_inside):
            return (yield)

    # Validation has a size of its own, so that it never changes training.
    @hookimpl
    def run_inference(self, state: State, compute: Compute) -> None:
        while smaller := self._try(state, compute, self.inference_size):
            self.inference_size = smaller

    def _try(self, state: State, compute: Compute, size: int | None) -> int | None:
        """None if pieces of this size fit. Otherwise the next size to try, in every process."""
        pieces: list[Batch] = []
        cut_lengths: set[int] = set()
        stack = ExitStack()
        inside = (self._inside if state.optimizers else None) or InsideCuts(
            state.model, state.device
        )
        cuts_inside: bool | None = None

        def split(batch: Batch) -> list[Batch]:
            nonlocal cuts_inside
            if size is not None and cuts_inside is None:  # Every process gets here once in a try.
                cuts_inside = not self._loss_separates(state, batch, size)
                if cuts_inside:
                    inside.samples.clear()
                    stack.enter_context(inside.cutting(size))
            if size is None or batch is None:
                own = [batch]
            elif cuts_inside:
                own = [batch]
                inside.samples.add(self._count(batch))
            else:
                own = self._split(batch, size)
                cut_lengths.update(map(self._count, own) if len(own) > 1 else ())
            is_cut = size is not None and self._count_any(batch) > size
            if is_cut and state.training and not self._has_cut:
                self._has_cut = True
                warn_of_batch_norm(state.model)
            pieces.extend(own)
            return own

        if state.optimizers:  # The next call of `evaluate` may be for another model.
            self._inside = inside
        with stack:
            if size is not None and self._cut is None and not self._knows_layout:
                stack.enter_context(watching_for_time_first(state.model, cut_lengths))
            error = compute(split)
        if state.training:
            self._size_inside = size if cuts_inside else None
        if error is None:
            self._knows_layout |= bool(cut_lengths)
            return None
        largest = max(map(self._count_any, pieces))
        if cuts_inside and size is not None:
            largest = min(largest, size)
        largest = max(state.world.gather(largest))
        where = f"Step {state.step}" if state.training else f"A {state.split} batch"
        if largest <= 1 and cuts_inside:
            raise torch.OutOfMemoryError(
                f"{where} does not fit into memory even with one sample at a time in the model. "
                "The loss may mix samples, so it gets the outputs for the whole batch. Use smaller "
                f"batches with accumulate=, or Recompute, AMP or FSDP. The error was: {error}"
            )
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
        samples = self._count(batch)
        if samples <= size:
            return [batch]
        return [self._take(batch, part) for part in even_parts(samples, size)]

    def _take(self, batch: Batch, part: slice) -> Batch:
        if self._cut is not None:
            return self._cut(batch, part)
        return self._cutter(batch, self._count(batch), part)

    def _loss_separates(self, state: State, batch: Batch, size: int) -> bool:
        """Whether the pieces' losses add up to the batch's. While that is in doubt, they do not."""
        is_known = is_known_to_separate(state, batch)
        known = (
            self._separates
            if state.optimizers
            else self._separates_in_call.setdefault(state.hooks, {})
        )
        key = f"{state.split}/{state.val_set}"
        if key not in known:
            counts = state.world.gather(self._count_any(batch))
            if max(counts) <= size or min(counts) < 2:
                return is_known
            if is_known:
                trials = [partial(pieces_stand_alone, state, self._split(batch, size))]
            else:
                self._take(batch, slice(1))  # A batch that cannot be cut is an error.
                take, places = partial(self._take, batch), trial_rows(min(counts), size)
                trials = [partial(separates, state, take, rows) for rows in places]
            for trial in trials:
                found = state.world.gather(trial())
                if False in found or True in found:
                    known[key] = False not in found
                    break
        return known.get(key, is_known)

    def state_dict(self) -> dict[str, Any]:
        sizes = {"given": self._given_size, "size": self.size, "inference": self.inference_size}
        return sizes | {"separates": dict(self._separates), "tried_in": list(self._tried_in)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with the sizes that were found, unless the caller has now given another."""
        if saved["given"] == self._given_size:
            self.size, self.inference_size = saved["size"], saved["inference"]
            # Snapshots of 0.2.0 and earlier lack these.
            self._separates = dict(saved.get("separates", {}))
            self._tried_in = list(saved.get("tried_in", []))
