"""Reading the losses of some steps that have several batches."""

import functools
import warnings
from collections.abc import Generator

import torch
from torch import Tensor

from hookfit import HookfitWarning, Output, Share, State, UsageError, hookimpl
from hookfit.builtin.splits.verdict import Reading, find_problem
from hookfit.toolkit import LossTerm, advisory, read_loss_graph

_FIRST_STEPS = 16
_CHECK = "The check of the batches' weights"


class Splits:
    """Warn if a step over several batches differs from one step over those batches joined.

    It reads the first 16 steps that have several batches, then the 32nd, the 64th and so on, and
    each epoch's last step, whose batches are often smaller. It warns once.
    """

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._is_on = state.arguments["weight"] is None  # `weight=` is taken on trust.
        self._has_failed = False
        self._step = self._steps_seen = 0
        self._is_due = False
        self._must_be_readable = False  # Whether a loss that cannot be read deserves a warning.
        self._unjudged: dict[int, dict[int, Reading]] = {}  # By step, and then by batch.
        if state.world.size == 1 and all(device.type == "cpu" for device in state.devices):
            state.hooks.retire(self, "on_record")  # Each step can be judged at once.

    @hookimpl
    def on_split_loss(self, state: State, output: Output, share: Share) -> None:
        if state.step != self._step:
            self._step, self._steps_seen = state.step, self._steps_seen + 1
            seen = self._steps_seen
            self._is_due = seen <= _FIRST_STEPS or seen.bit_count() == 1 or share.ends_epoch
        if self._is_on and self._is_due:
            self._read(state, output, share)

    def _read(self, state: State, output: Output, share: Share) -> None:
        # Every process notes the step, even if it can read nothing, so that all judge together.
        readings = self._unjudged.setdefault(state.step, {})
        if share.samples and not self._has_failed:
            self._has_failed = True  # Unless the block gets to its end.
            with advisory(state, _CHECK):
                if reading := _reading_of(output, share):
                    readings[share.place] = reading
                self._has_failed = False
            # A plugin that brings a loss of its own, as for distillation, answers for its scale.
            self._must_be_readable = share.is_guess and not state.hooks.plugins_with("run_forward")
        needs_no_wait = state.world.size == 1 and not any(map(_is_on_device, readings.values()))
        if needs_no_wait and not state.accumulating:
            self._judge(state, [state.step])

    @hookimpl(wrapper=True)
    def run_backward(self, state: State) -> Generator[None, None, None]:
        """Refuse accumulation under Opacus, which shows only after a backward pass."""
        yield
        if state.accumulating:
            _refuse_per_sample_gradients(state)
        may_split_later = not state.accumulating and state.hooks.plugins_with("run_gradients")
        if not may_split_later:
            state.hooks.retire(self, "run_backward")

    # A record waits for the device and for the other processes anyway.
    @hookimpl(tryfirst=True)
    def on_record(self, state: State) -> None:
        self._judge(state, list(self._unjudged))

    @hookimpl
    def on_fit_end(self, state: State) -> None:
        if not state.failed:
            self._judge(state, list(self._unjudged))

    def _judge(self, state: State, steps: list[int]) -> None:
        if not steps:
            return
        mine = {step: list(map(_on_host, self._unjudged.pop(step).values())) for step in steps}
        gathered = state.world.gather((mine, self._must_be_readable))
        by_rank, must_be_readable = zip(*gathered, strict=True)
        with advisory(state, _CHECK):
            for step in steps:
                readings = [reading for found in by_rank for reading in found.get(step, ())]
                problem = find_problem(
                    readings, state.world.size, _smooths(state.loss), any(must_be_readable)
                )
                if problem and self._is_on:
                    self._is_on = False
                    message = f"Step {step} may differ from one step on its batches joined."
                    warnings.warn(f"{message} {problem}", HookfitWarning, stacklevel=2)


def _reading_of(output: Output, share: Share) -> Reading | None:
    loss = output.loss
    if loss is None or loss.is_meta or not (graph := read_loss_graph(loss, share.samples)):
        return None
    tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)
    is_sum = output.reduction == "sum"
    is_counted = output.weight is not None
    return Reading(share.samples, share.weight, share.scored, is_sum, is_counted, tolerance, *graph)


def _is_on_device(reading: Reading) -> bool:
    numbers = [reading.weight, *(number for term in reading.terms for number in term)]
    return any(isinstance(number, Tensor) and not number.is_cpu for number in numbers)


def _on_host(reading: Reading) -> Reading:
    terms = [
        LossTerm(kind, float(items), float(factor), by_sample, float(coefficients))
        for kind, items, factor, by_sample, coefficients in reading.terms
    ]
    return reading._replace(weight=float(reading.weight), scored=float(reading.scored), terms=terms)


def _smooths(loss: object) -> bool:
    if isinstance(loss, functools.partial):
        return bool(loss.keywords.get("label_smoothing"))
    return bool(getattr(loss, "label_smoothing", 0))


def _refuse_per_sample_gradients(state: State) -> None:
    """An optimizer that clips each sample's gradient must see it unscaled."""
    if any(getattr(parameter, "grad_sample", None) is not None for parameter in state.parameters()):
        raise UsageError(
            "The model keeps a gradient for each sample, as under Opacus, and accumulation would "
            "scale those before they are clipped. Leave accumulate= out. For large batches, use "
            "Opacus's BatchMemoryManager."
        )
