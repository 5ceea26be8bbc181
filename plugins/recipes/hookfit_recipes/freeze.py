"""Keeping part of a model as it is, for good or until an epoch."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from hookfit import State, UsageError, hookimpl


class Freeze:
    """Train neither the matching parameters nor their layers' running statistics.

    Args:
        patterns: One name or several, of modules or parameters, with `*` and `?` as wildcards.
        thaw_epoch: The first epoch, counted from 1, that trains them. The default is never.

    Example:
        fit(model, data, epochs=10, plugins=[Freeze("backbone", thaw_epoch=3)])
    """

    def __init__(self, patterns: str | Sequence[str], thaw_epoch: int | None = None) -> None:
        listed: list[Any] = list(patterns) if isinstance(patterns, (list, tuple)) else [patterns]
        if not listed or not all(isinstance(each, str) for each in listed):
            raise UsageError(
                f"Freeze got a {type(patterns).__name__} that holds no names. Pass a name such as "
                "'encoder', a pattern such as 'layers.*.bias', or a list of them."
            )
        if thaw_epoch is not None and not (hasattr(thaw_epoch, "__index__") and thaw_epoch >= 1):
            raise UsageError(
                f"Freeze has thaw_epoch={thaw_epoch!r}. Pass the first epoch to train in, from 1. "
                "Several patterns go in a list."
            )
        self.patterns: list[str] = listed
        self.thaw_epoch = thaw_epoch
        self._parameters: set[Tensor] = set()
        self._norms: set[nn.Module] = set()

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        parameters, norms = _match(self.patterns, state.model)
        # What the caller has frozen stays so.
        self._parameters = {each for each in parameters if each.requires_grad}
        self._norms = {each for each in norms if each.training}
        state.add_cleanup(self._release)
        if (
            self.thaw_epoch is not None
            and parameters
            and self._parameters.isdisjoint(state.parameters())
        ):
            raise UsageError(
                f"Freeze({self.patterns}) would thaw nothing: those parameters are frozen "
                "already, or the optimizer lacks them. Leave them trainable, and give the "
                "optimizer all of model.parameters()."
            )

    @hookimpl(tryfirst=True)
    def on_fit_start(self, state: State) -> None:
        self._apply(state)
        if not any(each.requires_grad for each in state.parameters()):
            raise UsageError(
                f"Freeze({self.patterns}) leaves the optimizer nothing to train. Match fewer names."
            )

    @hookimpl(tryfirst=True)
    def on_epoch_start(self, state: State) -> None:
        if self._holds(state) or state.epoch == self.thaw_epoch:
            self._apply(state)

    def _holds(self, state: State) -> bool:
        return self.thaw_epoch is None or max(state.epoch, 1) < self.thaw_epoch

    def _apply(self, state: State) -> None:
        """Freeze whatever any Freeze of the run still holds, so that they can overlap."""
        plugins = state.hooks.plugins.values()
        holding = [each for each in plugins if isinstance(each, Freeze) and each._holds(state)]
        for parameter in self._parameters:
            parameter.requires_grad = not any(parameter in each._parameters for each in holding)
        for module in self._norms:
            module.train(not any(module in each._norms for each in holding))

    def _release(self) -> None:
        for parameter in self._parameters:
            parameter.requires_grad = True
        self._parameters, self._norms = set(), set()  # The engine restores the modes.


def _match(patterns: Sequence[str], model: nn.Module) -> tuple[set[Tensor], set[nn.Module]]:
    """The parameters that are named, and the layers whose running statistics go with them."""
    names: set[str] = set()
    used: set[str] = set()

    def matches(name: str) -> bool:
        parts = [part for part in name.split(".") if part]
        plain = [part for part in parts if part != "_orig_mod"]  # What torch.compile adds.
        paths = {*accumulate(parts, "{}.{}".format), *accumulate(plain, "{}.{}".format)}
        found = {each for each in patterns if any(fnmatchcase(path, each) for path in paths)}
        names.update(paths)
        used.update(found)
        return bool(found)

    named = model.named_parameters(remove_duplicate=False)
    parameters: set[Tensor] = {each for name, each in named if matches(name)}
    norms = {
        module
        for path, module in model.named_modules(remove_duplicate=False)
        if getattr(module, "track_running_stats", False)
        and (own <= parameters if (own := set(module.parameters())) else matches(path))
    }
    if unused := [each for each in patterns if each not in used]:
        close = difflib.get_close_matches(unused[0], sorted(names), 1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(
            f"Freeze({unused[0]!r}) matches no parameter.{advice} Names are those of "
            f"model.named_parameters(), such as {next(model.named_parameters())[0]!r}."
        )
    return parameters, norms
