"""Continuing from a snapshot, and saying where that cannot be exact."""

import warnings
from collections.abc import Mapping, Sequence

import torch

from hookfit.compute.optimizers import hyperparameters
from hookfit.engine.run import Run
from hookfit.engine.snapshot import describe_setup, loose_parameters, snapshot, stateful_parts
from hookfit.tensors import rng
from hookfit.tensors.placement import back_to_devices
from hookfit.tensors.trees import copy_to_cpu
from hookfit.tensors.weights import set_weights
from hookfit.values.errors import PluginError, ResumeError, ResumeWarning, warn_inexact
from hookfit.values.record import Record
from hookfit.values.snapshot import VERSION, SavedSetup, Snapshot, migrate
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
    copies = {k: copy_to_cpu(each, keep_shards) for k, each in tree.items() if k not in _ONLY_READ}
    saved = migrate({**tree, **copies})
    if missing := [key for key in Snapshot.__annotations__ if key not in saved]:
        raise ResumeError(f"The snapshot lacks {missing}. Pass all that snapshot(state) returned.")
    return saved


def find_snapshot(run: Run, state: State) -> Snapshot | None:
    answers = run.call.get_snapshot(state)
    if len(answers) > 1:
        raise PluginError("Several plugins answered get_snapshot. Let only one of them resume.")
    return snapshot_to_resume(answers[0], keep_shards=True) if answers else None


def load(run: Run, state: State, saved: Snapshot) -> State:
    """Give each part of the run its share of the snapshot."""
    _check_optimizers(state, saved)
    _load_weights(state, saved)
    run.updater.load_state_dict(saved["optimizers"])
    run.switches.load(saved["switches"])
    run.cursor.load(saved)
    run.meter.load(saved)
    run.objective.labels.adopt([saved["progress"]["label_use"]])
    run.life.owes_validation = saved["progress"]["owes_validation"]

    setup = describe_setup(run, state)
    reports_only = {*setup["reports_only"], *saved["setup"]["reports_only"]}
    shared, per_process = stateful_parts(run)
    mine = saved["processes"][state.world.rank % len(saved["processes"])]
    for parts, states in ((shared, saved["plugins"]), (per_process, mine["objects"])):
        placed = {
            name: back_to_devices(each, mine["devices"].get(name, []), state.device)
            for name, each in states.items()
        }
        _load_by_name(parts, placed, reports_only)
    _warn_of_other_setup(saved["setup"], setup)
    _warn_of_overruled_settings(state, saved["setup"], setup)
    run.updater.first_hyperparameters = saved["setup"]["hyperparameters"]
    # A process that was added has no config of its own to be compared with.
    if run.life.description and mine["description"] and state.world.rank < len(saved["processes"]):
        run.life.description.load(
            state, mine["description"], run.dispatch, run.plan.restore.without
        )

    run.attributes.load(mine["attributes"])
    if lost := mine["attributes"]["lost"]:
        warn_inexact(
            f"the saved run changed {', '.join(lost[:4])}, which a snapshot cannot hold. Keep such "
            "state in buffers, or return it from get_extra_state or state_dict."
        )
    _warn_of_rnn_dropout(state)
    restore_rng(run, state, saved)
    progress = saved["progress"]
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
    if run.cursor.batches_per_epoch == run.cursor.first_length and not run.cursor.was_dropped:
        return state
    return run.life.advance(state, **run.plan.totals_from(state, run.cursor))


def restore_rng(run: Run, state: State, saved: Snapshot) -> None:
    if state.world.rank < len(saved["processes"]):  # An added process keeps its generators.
        rng.restore(saved["processes"][state.world.rank]["rng"], run.traces.devices)


def restore_own_generators(run: Run, state: State, saved: Snapshot) -> None:
    """Restore those inside the model, the loss and the plugins, which exist by `on_fit_start`."""
    if state.world.rank < len(saved["processes"]):
        run.traces.load_state_dict(saved["processes"][state.world.rank]["generators"])


def _warn_of_rnn_dropout(state: State) -> None:
    for name, module in state.model.named_modules():
        has_dropout = (
            isinstance(module, torch.nn.RNNBase) and module.dropout and module.num_layers > 1
        )
        if has_dropout and torch.backends.cudnn.is_acceptable(next(module.parameters())):
            return warn_inexact(
                f"cuDNN keeps the dropout state of the RNN {name!r} where it cannot be saved. Use "
                "nn.Dropout between RNNs of one layer, or set torch.backends.cudnn.enabled = False."
            )


def _check_optimizers(state: State, saved: Snapshot) -> None:
    def outline(name: str, groups: Sequence[StateDict]) -> str:
        return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"

    names, states = saved["setup"]["optimizers"], saved["optimizers"]
    then = [outline(name, each["param_groups"]) for name, each in zip(names, states, strict=True)]
    now = [outline(type(each).__name__, each.param_groups) for each in state.optimizers]
    if then != now:
        raise ResumeError(
            f"The snapshot has {', '.join(then)}, but this run has {', '.join(now)}. Build the "
            "model, its plugins and the optimizer as they were, or load only the weights. To start "
            "a new run in place of resuming one from its folder, pass another run_dir=."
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


def _load_by_name(
    parts: Mapping[str, Stateful], saved: Mapping[str, StateDict], reports_only: set[str]
) -> None:
    """Load each part's state. Warn of one that is new or gone, unless it only reports."""

    def is_empty(values: object) -> bool:
        return isinstance(values, Mapping) and not values

    for name, part in parts.items():
        if name in saved:
            part.load_state_dict(saved[name])
        elif name not in reports_only and not is_empty(part.state_dict()):
            warn_inexact(f"{name!r} was not in the saved run, so it starts afresh.")
    for name in saved:
        if name not in parts and name not in reports_only and not is_empty(saved[name]):
            warn_inexact(f"the saved run had state for {name!r}, which this run lacks.")


def _warn_of_other_setup(then: Mapping[str, object], now: Mapping[str, object]) -> None:
    changes = [
        f"{label} was {then[key]} and is now {now[key]}"
        for key, label in _COMPARED.items()
        if then.get(key) not in (None, now[key]) and now[key] is not None
    ]
    if changes:
        warn_inexact(f"{'; '.join(changes)}. Weights, optimizers and plugin state carry over.")


def _warn_of_overruled_settings(state: State, then: SavedSetup, now: SavedSetup) -> None:
    """Warn only if the caller's value differs from both the saved run's first and last value."""
    first, last = then["hyperparameters"], hyperparameters(state.optimizers)
    overruled = [
        f"{name}={value} gives way to {last[name]}"
        for name, value in now["hyperparameters"].items()
        if name in last and value not in (first.get(name), last[name])
    ]
    if overruled:
        warnings.warn(
            f"The optimizer takes its settings from the snapshot: {'; '.join(overruled[:4])}. "
            "To use the new ones, pass restore=Restore(without=['optimizer_settings']).",
            ResumeWarning,
            stacklevel=2,
        )
