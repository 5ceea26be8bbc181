"""Continuing from a snapshot, and saying where that cannot be exact.

`start.py` calls `load`, which gives each part of the run its share. The data is brought to its
place later, by `Cursor.catch_up`, as the first epoch goes on.
"""

import sys
import warnings
from collections.abc import Mapping, Sequence

import torch

from hookfit.engine.optimizer_state import hyperparameters, saved_groups
from hookfit.engine.run import Run, link_of
from hookfit.engine.snapshot import describe_setup, loose_parameters, snapshot, stateful_parts
from hookfit.hooks.defaults import BUILTIN, builtin_plugins
from hookfit.tensors.placement import back_to_devices
from hookfit.tensors.rng import Generators
from hookfit.tensors.trees import copy_to_cpu
from hookfit.tensors.weights import set_weights
from hookfit.values.errors import PluginError, ResumeError, ResumeWarning, warn_inexact
from hookfit.values.record import Record
from hookfit.values.snapshot_layout import VERSION, SavedSetup, Snapshot, migrate
from hookfit.values.state import State
from hookfit.values.types import StateDict, Stateful

# Loading copies these, so the run keeps no reference to them.
_ONLY_READ = ("model", "modules", "parameters", "history")
_COMPARED = {
    "batch_size": "the batch size",
    "batches_per_epoch": "the number of batches an epoch",
    "accumulate": "accumulate=",
    "processes": "the number of processes",
    "sharding": "the model's sharding",
    "device": "the device",
}


def snapshot_to_resume(given: object, keep_shards: bool = False) -> Snapshot | None:
    """A checked snapshot in today's layout, copied so that the run cannot change the original."""
    if given is None:
        return None
    tree = snapshot(given, copy=False) if isinstance(given, State) else given
    if not isinstance(tree, Mapping) or not isinstance(tree.get("version"), int):
        raise ResumeError(
            f"resume= got a {type(tree).__name__}. Pass a State, or what snapshot(state) returned. "
            "To resume from files, add a plugin that reads them."
        )
    if tree["version"] > VERSION:
        raise ResumeError(
            f"The snapshot has version {tree['version']}, and this hookfit reads up to {VERSION}. "
            "Upgrade hookfit."
        )
    copies = {key: copy_to_cpu(tree[key], keep_shards) for key in tree if key not in _ONLY_READ}
    try:
        saved = migrate({**tree, **copies})
        missing = [key for key in Snapshot.__annotations__ if key not in saved]
    except KeyError as error:
        missing = list(error.args)
    if missing:
        raise ResumeError(f"The snapshot lacks {missing}. Pass all that snapshot(state) returned.")
    return saved


def find_snapshot(run: Run, state: State) -> Snapshot | None:
    answers = run.call.get_snapshot(state)
    if len(answers) > 1:
        raise PluginError("Several plugins answered get_snapshot. Let only one of them resume.")
    return snapshot_to_resume(answers[0], keep_shards=True) if answers else None


def load(run: Run, state: State, saved: Snapshot) -> State:
    """Give each part of the run its share of the snapshot, and return the State that was saved."""
    progress = saved["progress"]
    link_of(state).differences.load(progress["outdated"], len(saved["history"]))
    try:
        _check_optimizers(state, saved)
        _load_weights(state, saved)
    except ResumeError as error:
        advice = (
            "To start a new run in place of resuming one from its folder, pass another run_dir=."
        )
        raise ResumeError(f"{error} {advice}") from error.__cause__
    run.updater.load_state_dict(saved["optimizers"])
    run.cursor.load(saved)
    run.meter.load(saved)
    run.objective.labels.adopt([progress["label_use"]])
    run.life.owes_validation = progress["owes_validation"]
    then, now = saved["setup"], describe_setup(run, state)
    _load_plugins(run, state, saved, {*then["reports_only"], *now["reports_only"]})
    restore_generators(state, saved)

    _note_other_setup(state, then, now)
    _note_builtin_that_is_off(state, {*then["switched_off"], *now["switched_off"]})
    overruled = _overruled_settings(state, then, now)
    if overruled:
        state.note_difference("settings", f"the optimizer's {overruled}.", warns=False)
    run.updater.first_hyperparameters = then["hyperparameters"]

    state = run.life.advance(
        state,
        run_id=saved["run_id"],
        epoch=progress["epoch"],
        step=progress["step"],
        samples=progress["samples"],
        batch_index=progress["batch_index"],
        in_epoch=progress["in_epoch"],
        history=tuple(map(Record, saved["history"])),
        resumed=True,
    )
    if run.cursor.batches_per_epoch != run.cursor.first_length or run.cursor.was_dropped:
        state = run.life.advance(state, **run.plan.totals_from(state, run.cursor))
    if run.plan.limit_reached(state, run.cursor) and not run.life.owes_validation:
        refuse_other_experiment(
            state
        )  # Before `on_fit_start` changes anything in the run's folder.
    if overruled:
        warnings.warn(
            f"The optimizer takes its settings from the snapshot: {overruled}. "
            "To use the new ones, pass restore=Restore(without=['optimizer_settings']).",
            ResumeWarning,
            stacklevel=2,
        )
    return state


def refuse_other_experiment(state: State) -> None:
    """For a resumed run that trains no further: raise if its result would be another run's."""
    differences = link_of(state).differences
    differences.share(state.world)
    differences.refuse_finished_run(state.step)


def restore_generators(state: State, saved: Snapshot) -> None:
    if state.world.rank < len(saved["processes"]):  # An added process keeps its generators.
        Generators(devices=state.devices).restore(saved["processes"][state.world.rank]["rng"])


def _check_optimizers(state: State, saved: Snapshot) -> None:
    def outline(name: str, groups: Sequence[StateDict]) -> str:
        return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"

    names, states = saved["setup"]["optimizers"], saved["optimizers"]
    # The groups of an optimizer that wraps others are compared as it saves them.
    then = list(map(outline, names, map(saved_groups, states)))
    now = [outline(type(x).__name__, saved_groups(x.state_dict())) for x in state.optimizers]
    if then != now:
        raise ResumeError(
            f"The snapshot has {', '.join(then)}, but this run has {', '.join(now)}. Build the "
            "model, its plugins and the optimizer as they were, or load only the weights."
        )


def _load_weights(state: State, saved: Snapshot) -> None:
    loose = loose_parameters(state)
    then = sorted(saved["modules"]), [tuple(value.shape) for value in saved["parameters"]]
    now = sorted(state.modules), [tuple(parameter.shape) for parameter in loose]
    if then != now:
        raise ResumeError(
            f"Beside the model, the snapshot trains the modules {then[0]} and parameters shaped "
            f"{then[1]}; this run has {now[0]} and {now[1]}. Pass the same plugins and optimizer."
        )
    set_weights(state.model, saved["model"])
    for name, module in state.modules.items():
        set_weights(module, saved["modules"][name])
    with torch.no_grad():
        for parameter, value in zip(loose, saved["parameters"], strict=True):
            parameter.copy_(value)


def _load_plugins(run: Run, state: State, saved: Snapshot, reports_only: set[str]) -> None:
    """Load whatever has a `state_dict`, with each tensor back on the device that it was on."""
    shared, per_process = stateful_parts(run)
    mine = saved["processes"][state.world.rank % len(saved["processes"])]
    for cause in mine["lacks"]:
        warn_inexact(cause)
    for parts, states in ((shared, saved["plugins"]), (per_process, mine["objects"])):
        for name, part in parts.items():
            if name in states:
                devices = mine["devices"].get(name, [])
                part.load_state_dict(back_to_devices(states[name], devices, state.device))
        _warn_of_unmatched(parts, states, reports_only)


def _warn_of_unmatched(
    parts: Mapping[str, Stateful], saved: Mapping[str, StateDict], reports_only: set[str]
) -> None:
    """Warn of a part with a state that only one of the two runs has."""

    def is_empty(values: object) -> bool:
        return isinstance(values, Mapping) and not values

    for name in (*parts, *saved):
        if name in reports_only or name.startswith(BUILTIN):
            continue
        if name not in saved and not is_empty(parts[name].state_dict()):
            warn_inexact(f"{name!r} was not in the saved run, so it starts afresh.")
        elif name not in parts and not is_empty(saved[name]):
            warn_inexact(f"the saved run had state for {name!r}, which this run lacks.")


def _note_builtin_that_is_off(state: State, off_in_either_run: set[str]) -> None:
    """This gives no warning, since the caller may have switched the plugin off to be rid of one."""
    for plugin in builtin_plugins():
        if plugin.name in off_in_either_run and plugin.inexact_without:
            cause = f"{plugin.name!r} is or was switched off, so {plugin.inexact_without}."
            link_of(state).inexact.append(cause)
            state.print(f"This resume may not be exact: {cause}", file=sys.stderr)


def _note_other_setup(state: State, then: Mapping[str, object], now: Mapping[str, object]) -> None:
    changes = {
        key: f"{label} was {then[key]} and is now {now[key]}"
        for key, label in _COMPARED.items()
        if then.get(key) not in (None, now[key]) and now[key] is not None
    }
    if not changes:
        return
    cause = f"{'; '.join(changes.values())}. Weights, optimizers and plugin state carry over."
    # Other hardware does not make another experiment, nor do the sizes that are fitted to it.
    if changes.keys() & {"processes", "sharding", "device"}:
        warn_inexact(cause)
    else:
        state.note_difference("settings", cause)


def _overruled_settings(state: State, then: SavedSetup, now: SavedSetup) -> str:
    """The caller's values that differ from both the saved run's first and its last, in words."""
    first, last = then["hyperparameters"], hyperparameters(state.optimizers)
    overruled = [
        f"{name}={value} gives way to {last[name]}"
        for name, value in now["hyperparameters"].items()
        if name in first and name in last and value not in (first[name], last[name])
    ]
    return "; ".join(overruled[:4])
