"""Applying `restore=`: making the snapshot that the caller wants from the one that was saved."""

import sys
import warnings
from collections.abc import Mapping
from typing import cast

import torch

from hookfit.engine.optimizer_state import hyperparameters, saved_groups
from hookfit.engine.run import Run, link_of
from hookfit.engine.snapshot import loose_parameters
from hookfit.hooks.defaults import BUILTIN
from hookfit.tensors.weights import set_weights
from hookfit.values.errors import ResumeError, ResumeWarning, did_you_mean
from hookfit.values.snapshot_layout import Snapshot
from hookfit.values.state import State
from hookfit.values.types import StateDict

_ADDED_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr"}


def apply_choice(run: Run, state: State, saved: Snapshot | None) -> Snapshot | None:
    """The snapshot to load, or None to start a new run. `saved` is this run's own copy."""
    restore = run.plan.restore
    if restore.choice is None:
        return saved
    if saved is None:
        message = f"{restore.choice} has no effect: there is no snapshot, so this is a new run."
        warnings.warn(message, ResumeWarning, stacklevel=5)
        return None
    step = saved["progress"]["step"]
    if saved["setup"]["restore"] == restore.choice:
        state.print(
            f"The run that saved step {step} already had {restore.choice}, so all of it is "
            "resumed. To apply that choice once more, give it another name=.",
            file=sys.stderr,
        )
        return saved
    _check_names(run, saved)
    state.print(f"Applying {restore.choice} to the snapshot of step {step}.", file=sys.stderr)
    if restore.weights_only:
        _load_only_weights(state, saved)
        return None
    link_of(state).inexact.append(f"{restore.choice} was applied.")
    for name in restore.without:
        if name == "optimizer_settings":
            _keep_settings(run, state, saved)
        elif name == "data":
            _drop_data(saved)
        else:
            _drop_plugin(saved, name)
    saved["progress"]["to_skip"] += restore.skip_batches
    return saved


def _check_names(run: Run, saved: Snapshot) -> None:
    objects = [name for process in saved["processes"] for name in process["objects"]]
    known = sorted({*saved["plugins"], *objects, *run.dispatch.plugins})
    choices = ["optimizer_settings", "data", *(x for x in known if not x.startswith(BUILTIN))]
    for name in run.plan.restore.without:
        if name not in choices:
            raise ResumeError(
                f"Restore has without={name!r}, which is not a part that can be left out of this "
                f"snapshot.{did_you_mean(name, choices)} Choose from {choices}."
            )


def _load_only_weights(state: State, saved: Snapshot) -> None:
    """Those of the model, and of whatever else both runs train."""
    set_weights(state.model, saved["model"])
    for name in state.modules.keys() & saved["modules"].keys():
        set_weights(state.modules[name], saved["modules"][name])
    loose = loose_parameters(state)
    if [parameter.shape for parameter in loose] == [value.shape for value in saved["parameters"]]:
        with torch.no_grad():
            for parameter, value in zip(loose, saved["parameters"], strict=True):
                parameter.copy_(value)


def _keep_settings(run: Run, state: State, saved: Snapshot) -> None:
    """Put this run's settings into the saved groups.

    Some optimizers count in their groups, and schedulers change them. So a number keeps its saved
    value if this run was given the one that the saved run began with. The exception is a learning
    rate whose scheduler is not restored.
    """
    first, now = saved["setup"]["hyperparameters"], hyperparameters(state.optimizers)
    old = [group for values in saved["optimizers"] for group in saved_groups(values)]
    new = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    kept = run.dispatch.plugins.keys() - set(run.plan.restore.without)
    schedules = [
        k for k, values in saved["plugins"].items() if k in kept and _has_scheduler(values)
    ]
    # Groups that do not pair up are refused later, with a fuller message.
    for index, (group, given) in enumerate(zip(old, new, strict=False)):
        for key in given.keys() - {"params", "param_names"}:
            name = f"{key}[{index}]" if index else key
            is_changed = name not in now or now[name] != first.get(name)
            if key == "lr" and is_changed and schedules and "initial_lr" in group:
                raise ResumeError(
                    f"The new {name}={given[key]} would be overruled by the restored state of "
                    f"{schedules[0]!r}. To start that schedule from the new rate, pass "
                    f"Restore(without={[*run.plan.restore.without, schedules[0]]})."
                )
            if is_changed or (key == "lr" and not schedules):
                group[key] = given[key]
        if not schedules:
            for key in _ADDED_BY_SCHEDULERS - given.keys():
                group.pop(key, None)
    saved["setup"]["hyperparameters"] = now


def _has_scheduler(plugin_state: object) -> bool:
    """Whether it includes the `state_dict` of a torch scheduler, going by its public attributes."""
    if isinstance(plugin_state, Mapping):
        has_rates = "base_lrs" in plugin_state or "min_lrs" in plugin_state
        is_scheduler = has_rates and "last_epoch" in plugin_state
        return is_scheduler or _has_scheduler(list(plugin_state.values()))
    return isinstance(plugin_state, (list, tuple)) and any(map(_has_scheduler, plugin_state))


def _drop_data(saved: Snapshot) -> None:
    """An epoch that was under way starts again. Steps and samples go on counting."""
    progress = saved["progress"]
    progress["epoch"] -= progress["in_epoch"]
    start = {"in_epoch": False, "position": 0, "cut": False, "to_skip": 0, "data_was_dropped": True}
    cast(StateDict, progress).update(start)
    saved["setup"]["batch_size"] = saved["setup"]["batches_per_epoch"] = None
    for process in saved["processes"]:
        process["data"] = None


def _drop_plugin(saved: Snapshot, name: str) -> None:
    saved["plugins"].pop(name, None)
    for process in saved["processes"]:
        process["objects"].pop(name, None)
    saved["setup"]["reports_only"].append(name)  # Its lack is no cause for a warning.
