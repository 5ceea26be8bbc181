"""The built-in plugin `describe`."""

import copy
import sys
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypedDict

from torch import nn
from torch.optim import Optimizer

from hookfit import Data, Hooks, Restore, ResumeWarning, State, UsageError, hookimpl
from hookfit.toolkit import (
    advisory,
    as_plain,
    flatten,
    hide_secrets,
    length,
    plugin_arguments,
    traits_of,
    uncompiled,
    warn_inexact,
)

Plain = dict[str, Any]  # Values that `json` can write.

# These have a part of their own in the description, or say nothing about what is trained.
_NOT_LISTED = ("optimizer", "plugins", "config", "run_dir", "progress")
# A plugin with one of these hooks takes part in computing the update.
_STEP_HOOKS = (
    *("get_modules", "transform_batch", "run_forward", "run_backward"),
    *("run_gradients", "on_gradients", "run_optimizer"),
)
# One with these may do so. It may also only look at the model or the data as the run is set up.
_SET_UP_HOOKS = ("transform_model", "transform_data")
_NOT_SET = object()


class SavedDescription(TypedDict):
    """The parts of `describe(state)` that a resumed run takes over or is compared with."""

    rank: int  # A config may hold the rank, so each process is compared only with itself.
    restore: str | None  # The run's `Restore.choice`.
    config: Plain
    optimizers: list[Plain]
    plugins: dict[str, Plain]
    plugins_at_save: dict[str, Plain]  # The same attributes, as the run has changed them.
    computing: list[str]  # The plugins that may take part in computing the update.


class Describe:
    """Keep what the run was given, for `describe(state)`, and name what a resume has changed."""

    per_process = True

    def __init__(self) -> None:
        self._data: str | None = None  # A few words on the training data.
        self._val: dict[str | None, str] = {}  # The same for each validation set, by its name.
        self._batch_size: object = None
        self._arguments: Plain | None = None
        self._saved: SavedDescription | None = None

    # First, so that it sees the data as the caller gave it.
    @hookimpl(tryfirst=True)
    def transform_data(self, state: State, data: Data) -> None:
        if self._arguments is not None or not state.optimizers:
            return  # This data was given to `train_epoch`, `evaluate` or `predict`.
        if state.training:
            self._data, self._batch_size = _data_in_words(data), getattr(data, "batch_size", None)
        else:
            self._val[state.val_set] = _data_in_words(data)

    # Outermost, so that it reads everything before another plugin can change it.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_setup(self, state: State) -> Generator[None, object, object]:
        self._hooks, self._rank = state.hooks, state.world.rank
        state.add_cleanup(lambda: delattr(self, "_hooks"))  # They hold this plugin: a cycle.
        self._restore: Restore = state.arguments["restore"] or Restore()
        self._config: Plain = as_plain(state.config)
        self._optimizers = list(map(_optimizer, state.optimizers))
        self._plugins = _plugins(state.hooks)
        self._arguments = self._read_arguments(state)
        return (yield)

    def _read_arguments(self, state: State) -> Plain:
        given = {name: value for name, value in state.arguments.items() if name not in _NOT_LISTED}
        if state.val_indices is None:  # Or else it is the fraction that was held out.
            given["val"] = self._val.get(None, self._val or None)
        for name in ("metrics", "val_metrics"):
            if isinstance(given[name], Mapping):
                given[name] = list(given[name])
        given |= {
            "loss": state.loss,
            "batch_size": given["batch_size"] or self._batch_size,
            "device": state.device.type,
            "restore": self._restore.choice,
        }
        return dict(as_plain({"data": self._data, **given, "processes": state.world.size}))

    def as_dict(self, model: nn.Module) -> Plain:
        """The result of `describe(state)`."""
        if self._arguments is None:
            raise UsageError(
                "describe() needs the State of fit() or init(), from on_fit_setup on. Before that, "
                "and in evaluate() and predict(), there is no run to describe."
            )
        parameters = list(model.parameters())
        return copy.deepcopy(
            {
                "arguments": self._arguments,
                "config": self._config,
                "model": {
                    "class": type(uncompiled(model)).__name__,
                    "parameters": _count(parameters),
                    "trainable_parameters": _count([p for p in parameters if p.requires_grad]),
                },
                "optimizers": self._optimizers,
                "plugins": self._plugins,
            }
        )

    def state_dict(self) -> SavedDescription:
        return {
            "rank": self._rank,
            "restore": self._restore.choice,
            "config": self._config,
            "optimizers": self._optimizers,
            "plugins": self._plugins,
            "plugins_at_save": _plugins(self._hooks),
            "computing": _plugins_with(self._hooks, *_STEP_HOOKS, *_SET_UP_HOOKS),
        }

    def load_state_dict(self, saved: SavedDescription) -> None:
        if saved["rank"] != self._rank:
            return
        self._saved = saved
        is_new_choice = self._restore.choice != saved["restore"]
        if not (is_new_choice and "optimizer_settings" in self._restore.without):
            self._optimizers = saved["optimizers"]  # The snapshot has overruled this run's.

    @hookimpl(wrapper=True, tryfirst=True)
    def on_fit_start(self, state: State) -> Generator[None, object, object]:
        if self._saved is not None:
            for name, plugin in state.hooks.plugins.items():
                if traits_of(plugin).describe_arguments:  # It may have kept the saved run's.
                    self._plugins[name] = plugin_arguments(plugin)
            with advisory(state, "The comparison with the saved run"):
                self._name_changes(state, self._saved)
        return (yield)

    def _name_changes(self, state: State, saved: SavedDescription) -> None:
        if changes := _changes("config", saved["config"], self._config).values():
            message = f"The config differs from that of the saved run: {'; '.join(changes)}."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        computing = _plugins_with(state.hooks, *_STEP_HOOKS)
        involved = _plugins_with(state.hooks, *_STEP_HOOKS, *_SET_UP_HOOKS)
        decisive: list[str] = []
        others = [f"{name} was added" for name in involved if name not in saved["plugins"]]
        for name, arguments in self._plugins.items():
            if name not in saved["plugins"]:
                continue
            # An instance that served the saved run may have changed its own attributes since.
            first, last = saved["plugins"][name], saved["plugins_at_save"].get(name, {})
            harmless = traits_of(state.hooks.plugins[name]).harmless_arguments
            goes_on_computing = name in computing and name not in self._restore.without
            for path, change in _changes(name, first, arguments, last).items():
                if path not in flatten(first) and arguments.get(path, _NOT_SET) is None:
                    continue  # An option that the plugin has gained since, and that is not used.
                matters = goes_on_computing and path not in harmless
                (decisive if matters else others).append(change)
        if decisive and not state.inexact:
            warn_inexact(f"{'; '.join(decisive)}.")
        else:  # One warning that the resume is not exact is enough.
            others += decisive
        others += [
            f"{name} was removed" for name in saved["computing"] if name not in self._plugins
        ]
        if others:
            state.print(f"Changed since the saved run: {'; '.join(others)}.", file=sys.stderr)


def _plugins_with(hooks: Hooks, *names: str) -> list[str]:
    """The plugins that have any of these hooks and do not only report."""
    found = hooks.plugins_with(*names)
    return [name for name in found if not traits_of(hooks.plugins[name]).reports_only]


def _changes(owner: str, then: Plain, now: Plain, *also: Plain) -> dict[str, str]:
    """A few words on each value that is neither as it was `then` nor in `also`, by its path."""
    # An earlier release may have hidden less, or more.
    old, new, *accepted = (flatten(hide_secrets(described)) for described in (then, now, *also))
    changes = {}
    for path in dict.fromkeys([*old, *new]):
        before, value = old.get(path, _NOT_SET), new.get(path, _NOT_SET)
        if before == "<hidden>" and value is not _NOT_SET:
            continue
        if all(value != earlier.get(path, _NOT_SET) for earlier in (old, *accepted)):
            changes[path] = f"{owner}.{path} was {_show(before)} and is now {_show(value)}"
    return changes


def _show(value: object) -> str:
    return "not set" if value is _NOT_SET else repr(value)


def _data_in_words(data: Data) -> str:
    dataset = getattr(data, "dataset", data)
    size, unit = length(dataset), "batches" if dataset is data else "samples"
    return type(dataset).__name__ + ("" if size is None else f" of {size} {unit}")


def _optimizer(optimizer: Optimizer) -> Plain:
    groups = []
    for group in optimizer.param_groups:
        settings = {key: group[key] for key in group if key not in ("params", "param_names")}
        groups.append(as_plain(settings) | {"parameters": _count(group["params"])})
    return {"class": type(optimizer).__name__, "groups": groups}


def _count(parameters: Sequence[nn.Parameter]) -> int | None:
    """None while a lazy module has not yet learnt its size."""
    if any(map(nn.parameter.is_lazy, parameters)):
        return None
    return sum(parameter.numel() for parameter in parameters)


def _plugins(hooks: Hooks) -> dict[str, Plain]:
    return {name: plugin_arguments(plugin) for name, plugin in hooks.plugins.items()}
