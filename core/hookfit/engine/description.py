"""The description of a run, and what a resumed run has changed in it."""

import copy
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hookfit.data.batching import length
from hookfit.engine.options import Options
from hookfit.hooks.arguments import plugin_arguments
from hookfit.hooks.dispatch import Dispatch
from hookfit.tensors.weights import uncompiled
from hookfit.values.errors import ResumeWarning, warn_inexact
from hookfit.values.plain import flatten, plain
from hookfit.values.snapshot import SavedDescription
from hookfit.values.state import State
from hookfit.values.types import Batches, NamedSets, StateDict

# These have a part of their own in the description, or say nothing about what is trained.
_NOT_LISTED = ("optimizer", "plugins", "config", "run_dir", "progress", "resume")
# A plugin with one of these hooks takes part in computing the update.
_STEP_HOOKS = (
    *("get_modules", "transform_batch", "run_forward", "run_backward"),
    *("run_gradients", "on_gradients", "run_optimizer"),
)
# One with these may do so. It may also only look at the model or the data as the run is set up.
_SET_UP_HOOKS = ("transform_model", "transform_data")
_NOT_SET = object()


class Description:
    """What a run was given, read before any `on_fit_setup` hook could change it."""

    def __init__(
        self, state: State, options: Options, data: Batches | None, val: NamedSets
    ) -> None:
        self.arguments = _arguments(state, options, data, val)
        self.config: StateDict = plain(state.config)
        self.optimizers = [_optimizer(each) for each in state.optimizers]
        self.plugins = _plugins(state.hooks.plugins)

    def as_dict(self, model: nn.Module) -> dict[str, Any]:
        parameters = list(model.parameters())
        return copy.deepcopy(
            {
                "arguments": self.arguments,
                "config": self.config,
                "model": {
                    "class": type(uncompiled(model)).__name__,
                    "parameters": _count(parameters),
                    "trainable_parameters": _count([p for p in parameters if p.requires_grad]),
                },
                "optimizers": self.optimizers,
                "plugins": self.plugins,
            }
        )

    def state_dict(self, dispatch: Dispatch) -> SavedDescription:
        return {
            "config": self.config,
            "optimizers": self.optimizers,
            "plugins": self.plugins,
            "plugins_at_save": _plugins(dispatch.plugins),
            "computing": _plugins_with(dispatch, *_STEP_HOOKS, *_SET_UP_HOOKS),
        }

    def load(
        self, state: State, saved: SavedDescription, dispatch: Dispatch, afresh: Sequence[str]
    ) -> None:
        """Take the optimizers' settings, which the snapshot overrules, and name what changed.

        Args:
            afresh: The plugins that the caller has chosen to start anew, which need no warning.
        """
        self.optimizers = saved["optimizers"] or self.optimizers
        if changes := _changes("config", saved["config"], self.config).values():
            message = f"The config differs from that of the saved run: {'; '.join(changes)}."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        computing = _plugins_with(dispatch, *_STEP_HOOKS)
        involved = _plugins_with(dispatch, *_STEP_HOOKS, *_SET_UP_HOOKS)
        decisive: list[str] = []
        others = [f"{name} was added" for name in involved if name not in saved["plugins"]]
        for name, arguments in self.plugins.items():
            if name not in saved["plugins"]:
                continue
            # An instance that served the saved run may have changed its own attributes since.
            first, last = saved["plugins"][name], saved["plugins_at_save"].get(name, {})
            harmless = getattr(dispatch.plugins[name], "harmless_arguments", ())
            for path, change in _changes(name, first, arguments, last).items():
                matters = name in computing and name not in afresh and path not in harmless
                (decisive if matters else others).append(change)
        if decisive and not state.inexact:
            warn_inexact(f"{'; '.join(decisive)}.")
        else:  # One warning that the resume is not exact is enough.
            others += decisive
        others += [f"{name} was removed" for name in saved["computing"] if name not in self.plugins]
        if others:
            state.print(f"Changed since the saved run: {'; '.join(others)}.", file=sys.stderr)


def _plugins_with(dispatch: Dispatch, *hooks: str) -> list[str]:
    return [
        name
        for name, plugin in dispatch.plugins.items()
        if name in dispatch.plugins_with(*hooks) and not getattr(plugin, "reports_only", False)
    ]


def _changes(owner: str, then: StateDict, now: StateDict, *also: StateDict) -> dict[str, str]:
    """A few words on each value that is neither as it was `then` nor in `also`, by its path."""
    old, new, *accepted = (flatten(each) for each in (then, now, *also))
    changes = {}
    for path in dict.fromkeys([*old, *new]):
        before, value = old.get(path, _NOT_SET), new.get(path, _NOT_SET)
        if all(value != each.get(path, _NOT_SET) for each in (old, *accepted)):
            changes[path] = f"{owner}.{path} was {_show(before)} and is now {_show(value)}"
    return changes


def _show(value: object) -> str:
    return "not set" if value is _NOT_SET else repr(value)


def _arguments(state: State, options: Options, data: Batches | None, val: NamedSets) -> StateDict:
    given: dict[str, Any] = {k: each for k, each in options.items() if k not in _NOT_LISTED}
    sets = {name: _data(each) for name, each in val.items()}
    if state.val_indices is None:
        given["val"] = sets.get(None, sets or None)
    for name in ("metrics", "val_metrics"):
        if isinstance(given[name], Mapping):
            given[name] = list(given[name])
    given |= {
        "loss": state.loss,
        "batch_size": given["batch_size"] or getattr(data, "batch_size", None),
        "device": state.device.type,
        "restore": given["restore"] and given["restore"].choice,
    }
    described: StateDict = plain({"data": _data(data), **given, "processes": state.world.size})
    return described


def _data(data: Batches | None) -> str | None:
    if data is None:
        return None
    dataset = getattr(data, "dataset", data)
    size, unit = length(dataset), "batches" if dataset is data else "samples"
    return type(dataset).__name__ + ("" if size is None else f" of {size} {unit}")


def _optimizer(optimizer: Optimizer) -> StateDict:
    groups = [
        {k: plain(each, k) for k, each in group.items() if k not in ("params", "param_names")}
        | {"parameters": _count(group["params"])}
        for group in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "groups": groups}


def _count(parameters: Sequence[nn.Parameter]) -> int | None:
    """None while a lazy module has not yet learnt its size."""
    if any(map(nn.parameter.is_lazy, parameters)):
        return None
    return sum(each.numel() for each in parameters)


def _plugins(plugins: Mapping[str, object]) -> dict[str, StateDict]:
    return {name: plugin_arguments(plugin) for name, plugin in plugins.items()}
