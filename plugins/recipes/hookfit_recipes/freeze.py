"""Keeping part of a model as it is, for good or until an epoch."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from hookfit import State, UsageError, hookimpl

Place = tuple[nn.Module, str]  # Not the parameter itself, which sharding replaces.


class Freeze:
    """Train neither the matching parameters nor their layers' running statistics.

    Args:
        patterns: One name or several, of modules or parameters, with `*` and `?` as wildcards.
        thaw_epoch: The first epoch, counted from 1, that trains them. The default is never.

    Example:
        fit(model, data, epochs=10, plugins=[Freeze("backbone", thaw_epoch=3)])
    """

    def __init__(self, patterns: str | Sequence[str], thaw_epoch: int | None = None) -> None:
        listed = list(patterns) if isinstance(patterns, (list, tuple)) else [patterns]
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
        self._forget()

    def _forget(self) -> None:
        self._places: list[Place] = []
        self._norms: list[nn.Module] = []
        self._dropped: list[nn.Parameter] = []
        self._frozen = False

    @hookimpl(tryfirst=True)
    def transform_model(self, state: State) -> None:
        """Freeze what stays frozen before a wrapper such as DDP fixes its set of parameters."""
        if not state.training:
            return
        self._forget()
        places, self._norms = self._match(state.model)
        # Another Freeze that came first has frozen its own for good, and will undo that itself.
        self._places = [place for place in places if getattr(*place).requires_grad]
        state.add_cleanup(self._release)
        if self.thaw_epoch is None:
            _set_trainable(self._places, False)

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._norms = [module for module in self._norms if module.training]
        if self.thaw_epoch is not None and not (self._norms and not self._places):
            held = {p for each in state.optimizers for g in each.param_groups for p in g["params"]}
            if not any(getattr(*place) in held for place in self._places):
                raise UsageError(
                    f"Freeze({self.patterns}) would thaw nothing: those parameters are frozen "
                    "already, or the optimizer lacks them. Leave them trainable, and give the "
                    "optimizer all of model.parameters()."
                )

    @hookimpl(tryfirst=True)
    def on_fit_start(self, state: State) -> None:
        self._apply(state)

    @hookimpl(tryfirst=True)
    def on_epoch_start(self, state: State) -> None:
        if self._frozen and not self._holds(state):
            self._apply(state)

    @hookimpl(tryfirst=True)
    def on_gradients(self) -> None:
        for parameter in self._dropped:
            parameter.grad = None

    def _holds(self, state: State) -> bool:
        return self.thaw_epoch is None or max(state.epoch, 1) < self.thaw_epoch

    def _apply(self, state: State) -> None:
        self._frozen = self._holds(state)
        holding = [
            each
            for each in state.hooks.plugins.values()
            if isinstance(each, Freeze) and each._holds(state)
        ]
        parameters = {getattr(*place) for each in holding for place in each._places}
        norms = {module for each in holding for module in each._norms}
        for module in self._norms:
            module.train(module not in norms)
        if self.thaw_epoch is None:
            return
        if state.world.size > 1:
            # The processes sync the gradients that they started with, so these are still computed.
            self._dropped = [getattr(*place) for place in self._places] if self._frozen else []
        else:
            for place in self._places:
                _set_trainable([place], getattr(*place) not in parameters)

    def _release(self) -> None:
        _set_trainable(self._places, True)
        self._forget()

    def _match(self, model: nn.Module) -> tuple[list[Place], list[nn.Module]]:
        places: list[Place] = []
        norms: list[nn.Module] = []
        names: list[str] = []
        used: set[str] = set()

        def matches(name: str) -> bool:
            parts = [part for part in name.split(".") if part not in ("", "_orig_mod")]
            paths = list(accumulate(parts, "{}.{}".format))
            names.extend(paths[-1:])
            found = {each for each in self.patterns if any(fnmatchcase(p, each) for p in paths)}
            used.update(found)
            return bool(found)

        for path, module in model.named_modules(remove_duplicate=False):
            own = [name for name, _ in module.named_parameters(recurse=False)]
            hit = [name for name in own if matches(f"{path}.{name}")]
            places += [(module, name) for name in hit]
            has_statistics = getattr(module, "track_running_stats", False)
            if has_statistics and (hit == own if own else matches(path)):
                norms.append(module)
            names.append(path)
        if unused := [each for each in self.patterns if each not in used]:
            close = difflib.get_close_matches(unused[0], [n for n in names if n != unused[0]], 1)
            advice = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageError(
                f"Freeze({unused[0]!r}) matches no parameter.{advice} Names are those of "
                f"model.named_parameters(), such as {next(model.named_parameters())[0]!r}."
            )
        return places, norms


def _set_trainable(places: Sequence[Place], trainable: bool) -> None:
    for place in places:
        getattr(*place).requires_grad = trainable
