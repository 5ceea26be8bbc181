"""The built-in plugin `audit`."""

import math
import sys
import warnings
from collections.abc import Generator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit import HookfitWarning, State, hookimpl
from hookfit.toolkit import advisory, local, plain_name, sample_weights


class Audit:
    """Say so if a run trains nothing, or ends with NaN or infinity in its weights."""

    def __init__(self) -> None:
        self._updates = 0
        self._has_counted_items = self._has_seen_gradients = False
        self._idle: list[Optimizer] = []  # Those that have not had a gradient yet.
        self._first_weights: list[str] | None = None

    # Outermost, so that it starts after every other plugin has set the weights.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_start(self, state: State) -> Generator[None, object, object]:
        self._first_step, self._idle = state.step, list(state.optimizers)
        result = yield
        with advisory(state, "The audit of the weights"):
            self._began_not_finite = set(map(id, _not_finite(state)))  # A mask may hold -inf.
            self._first_weights = list(map(_sample, state.optimizers))
        return result

    # Outermost, so that it sees the gradients as the optimizers will.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_gradients(self, state: State) -> Generator[None, object, object]:
        result = yield
        weight = state.step_weight  # A tensor is taken to be above 0: reading it would synchronize.
        self._has_counted_items |= isinstance(weight, Tensor) or weight > 0
        self._idle = [optimizer for optimizer in self._idle if not _has_gradient(optimizer)]
        if not self._has_seen_gradients:
            self._has_seen_gradients = True
            with advisory(state, "The audit of the loss's parameters"):
                _warn_of_untrained_loss(state)
        return result

    @hookimpl
    def on_step_end(self, state: State, skipped: bool) -> None:
        self._updates += not skipped
        if self._updates and self._has_counted_items and not self._idle:
            state.hooks.retire(self, "on_gradients", "on_step_end")

    @hookimpl
    def on_epoch_end(self) -> None:
        self._warn_if_no_item_counted()

    def _warn_if_no_item_counted(self) -> None:
        if self._updates and not self._has_counted_items:
            self._has_counted_items = True  # Say it only once.
            _warn(
                f"Nothing was trained in {self._updates} steps: every batch had the weight 0. "
                "Check that not all targets are ignored (-100), and what weight= returns."
            )

    # The audit waits for the cleanups, because another `on_fit_end` may still load other weights.
    @hookimpl(trylast=True)
    def on_fit_end(self, state: State) -> None:
        state.add_cleanup(partial(self._audit_weights, state))

    def _audit_weights(self, state: State) -> None:
        if state.failed or self._first_weights is None or state.step == self._first_step:
            return
        # A part of a run may rightly leave an optimizer idle, so judge only a whole one.
        is_whole = not state.resumed and state.stop_reason in ("epochs", "steps")
        with advisory(state, "The audit of the weights"):
            broken = [p for p in _not_finite(state) if id(p) not in self._began_not_finite]
            if broken:
                _report_not_finite(state, broken[0])
            elif is_whole:
                self._warn_if_no_item_counted()
                self._warn_of_untrained(state, self._first_weights)

    def _warn_of_untrained(self, state: State, first_weights: list[str]) -> None:
        # The weights are compared too, because a hook may update them itself and skip the step, or
        # run a backward pass of its own for an optimizer.
        pairs = zip(state.optimizers, first_weights, strict=True)
        unchanged = [optimizer for optimizer, first in pairs if _sample(optimizer) == first]
        if not self._updates:
            if len(unchanged) == len(state.optimizers):
                _warn(
                    f"Nothing was trained: hooks skipped all {state.step} steps. Check what raises "
                    "SkipStep. Under fp16, train for longer or start with a lower loss scale."
                )
            return
        for optimizer in unchanged:
            if optimizer in self._idle and any(p.requires_grad for p in _parameters(optimizer)):
                return _warn(
                    f"Optimizer {state.optimizers.index(optimizer)}, a {type(optimizer).__name__}, "
                    "trained nothing: none of its parameters ever got a gradient. Check that the "
                    "loss depends on them, with no .detach() or torch.no_grad() in between."
                )


def _warn_of_untrained_loss(state: State) -> None:
    """An optimizer factory is given only the model, so it may leave out a loss's parameters."""
    given = state.arguments["optimizer"]
    if not callable(given) or isinstance(given, Optimizer):
        return
    for argument in ("loss", "forward"):
        if isinstance(module := state.arguments[argument], nn.Module):
            known = set(map(id, (*state.parameters(), *state.model.parameters())))
            for name, parameter in module.named_parameters():
                if parameter.grad is not None and id(parameter) not in known:
                    return _warn(
                        f"{argument}= has the parameter {name!r}, which gets a gradient but is in "
                        "no optimizer, so it is not trained. Add it to the optimizer, or freeze "
                        "it with .requires_grad_(False)."
                    )


def _report_not_finite(state: State, parameter: Tensor) -> None:
    names = (repr(plain_name(n)) for n, p in state.model.named_parameters() if p is parameter)
    found = f"The run ended with NaN or infinity in {next(names, 'a parameter')}."
    if state.settings["check_finite"]:
        _warn(f"{found} Pass check_finite='gradients' to stop before that update.")
    else:  # The caller has asked for no alarm.
        state.print(found, file=sys.stderr)


def _warn(message: str) -> None:
    warnings.warn(message, HookfitWarning, stacklevel=2)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _sample(optimizer: Optimizer) -> str:
    return sample_weights([p.data for p in _parameters(optimizer) if not is_lazy(p)])


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in _parameters(optimizer))


@torch.no_grad()
def _not_finite(state: State) -> list[Tensor]:
    """The trainable parameters that hold NaN or infinity."""
    trainable = [p for p in state.parameters() if p.requires_grad and not is_lazy(p)]
    readable = [p for p in trainable if not p.is_meta and p.layout == torch.strided]
    # A sum is quick and needs no memory. It may overflow, so it only narrows the search down.
    sums = state.read_scalars(*(local(p).sum().abs() for p in readable))
    suspects = [p for p, total in zip(readable, sums, strict=True) if not math.isfinite(total)]
    return [p for p in suspects if not local(p).isfinite().all()]
