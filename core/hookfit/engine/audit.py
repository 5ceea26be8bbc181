"""Noticing a run that trains nothing, or that has destroyed its weights."""

import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit.compute.optimizers import parameters_of
from hookfit.compute.window import Window
from hookfit.tensors.trees import read_numbers
from hookfit.tensors.weights import local, plain_name, sample_weights
from hookfit.values.errors import warn
from hookfit.values.state import State


class Audit:
    """Watches steps until each optimizer has had a gradient, and looks at the weights at the end.

    Args:
        others: Modules that the optimizer factory could not know of, by the argument they came in.

    Attributes:
        is_watching: Whether `see_step` still has something to learn.
    """

    def __init__(self, state: State, others: Mapping[str, nn.Module]) -> None:
        self.is_watching = True
        self._idle = list(state.optimizers)
        self._others = others
        self._updates = self._first_step = 0
        self._anything_counted = False
        self._first_values: list[str] = []
        self._not_finite: set[int] = set()

    def start(self, state: State) -> None:
        self._first_step = state.step
        self._first_values = [_sample(each) for each in state.optimizers]
        self._not_finite = set(map(id, _not_finite(state.parameters())))  # A mask may hold -inf.

    def see_step(self, state: State, window: Window) -> None:
        """Call this once a step's gradients are complete."""
        self._updates += 1
        self._anything_counted |= isinstance(window.weight, Tensor) or window.weight > 0
        self._idle = [each for each in self._idle if not _has_gradient(parameters_of([each]))]
        self.is_watching = bool(self._idle) or not self._anything_counted
        others, self._others = self._others, {}
        known = set(map(id, (*state.parameters(), *state.model.parameters()))) if others else ()
        for argument, module in others.items():
            for name, parameter in module.named_parameters():
                if parameter.grad is not None and id(parameter) not in known:
                    return warn(
                        f"{argument} has the parameter {name!r}, which gets a gradient but is in "
                        "no optimizer, so it is not trained. Add it to the optimizer, or freeze "
                        "it with .requires_grad_(False)."
                    )

    def see_epoch_end(self) -> None:
        if self._updates and not self._anything_counted:
            self._anything_counted = True
            warn(
                f"Nothing was trained in {self._updates} steps: every batch had the weight 0. "
                "Check that not all targets are ignored (-100), and what weight= returns."
            )

    def see_end(self, state: State) -> None:
        steps = state.step - self._first_step
        if not steps:
            return
        names = {id(p): plain_name(name) for name, p in state.model.named_parameters()}
        for each in _not_finite(state.parameters()):
            if id(each) not in self._not_finite:
                name = repr(names[id(each)]) if id(each) in names else "a parameter"
                found = f"The run ended with NaN or infinity in {name}."
                if not state.settings["check_finite"]:  # The caller has asked for no alarm.
                    return state.print(found, file=sys.stderr)
                return warn(f"{found} Pass check_finite='gradients' to stop before that update.")
        # A part of a run may rightly leave an optimizer idle, so judge only a whole one.
        if state.resumed or state.stop_reason not in ("epochs", "steps"):
            return
        self.see_epoch_end()
        if not self._updates:  # A hook may update the weights itself, and then skip the step.
            if list(map(_sample, state.optimizers)) == self._first_values:
                # Not a warning: under fp16, a short run may rightly overflow in every step.
                state.print(
                    f"Nothing was trained: hooks skipped all {steps} steps.", file=sys.stderr
                )
            return
        for optimizer in self._idle:
            # A plugin may run a backward pass of its own for it, outside the step's.
            index = state.optimizers.index(optimizer)
            unchanged = _sample(optimizer) == self._first_values[index]
            if unchanged and any(each.requires_grad for each in parameters_of([optimizer])):
                return warn(
                    f"Optimizer {index}, a {type(optimizer).__name__}, trained nothing: none of "
                    "its parameters ever got a gradient. Check that the loss depends on them, "
                    "with no .detach() or torch.no_grad() in between."
                )


def _sample(optimizer: Optimizer) -> str:
    return sample_weights([each.data for each in parameters_of([optimizer]) if not is_lazy(each)])


def _has_gradient(parameters: Sequence[Tensor]) -> bool:
    return any(each.grad is not None for each in parameters)


@torch.no_grad()
def _not_finite(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The trainable parameters that hold NaN or infinity."""
    trainable = [each for each in parameters if each.requires_grad and not is_lazy(each)]
    readable = [each for each in trainable if not each.is_meta and each.layout == torch.strided]
    finite = read_numbers([local(each).isfinite().all() for each in readable])
    return [each for each, is_finite in zip(readable, finite, strict=True) if not is_finite]
