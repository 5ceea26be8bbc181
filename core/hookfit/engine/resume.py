"""Continuing from a snapshot, and saying where that cannot be exact."""

import hashlib
import warnings
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch

from hookfit.engine.run import Run
from hookfit.engine.snapshot import (
    VERSION,
    copied,
    describe_setup,
    loose_parameters,
    snapshot,
    stateful_parts,
)
from hookfit.parts import rng
from hookfit.parts.feed import unverified_position
from hookfit.parts.optimizers import hyperparameters, load_optimizer
from hookfit.parts.weights import set_weights
from hookfit.values.errors import PluginError, ResumeError, ResumeWarning, warn_inexact
from hookfit.values.record import Record
from hookfit.values.state import State, evolve

_ONLY_READ = ("model", "modules", "parameters")
_KEPT = ("progress", "setup", "history", "switches", "optimizers", "plugins", "processes")
_COMPARED = {
    "batch_size": "the batch size",
    "batches_per_epoch": "the number of batches an epoch",
    "accumulate": "accumulate=",
    "processes": "the number of processes",
    "sharding": "the model's sharding",
    "device": "the device",
}


def snapshot_to_resume(given: Any) -> dict[str, Any] | None:
    """A checked snapshot that shares nothing with what the run will go on to change."""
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
    if missing := [key for key in (*_ONLY_READ, *_KEPT) if key not in tree]:
        raise ResumeError(f"The snapshot lacks {missing}. Pass all that snapshot(state) returned.")
    saved = {key: value if key in _ONLY_READ else copied(value) for key, value in tree.items()}
    if saved["version"] == 1:
        # The id is derived from the snapshot, so that every resume from it gets the same one.
        saved["run_id"] = hashlib.sha256(repr(saved["progress"]).encode()).hexdigest()[:32]
    return saved


def find_snapshot(state: State) -> dict[str, Any] | None:
    ask = state._run.call.get_snapshot
    answers = ask(state) if ask else []
    if len(answers) > 1:
        raise PluginError("Several plugins answered get_snapshot. Let only one of them resume.")
    return snapshot_to_resume(answers[0]) if answers else None


def load(state: State, saved: Mapping[str, Any]) -> State:
    run: Run = state._run
    _check_optimizers(state, saved)
    _load_weights(state, saved)
    for optimizer, values in zip(state.optimizers, saved["optimizers"], strict=True):
        load_optimizer(optimizer, values)
    run.switches.loaded = saved["switches"]

    processes, world = saved["processes"], run.world
    mine = processes[world.rank % len(processes)]
    shared, own = stateful_parts(state)
    setup = describe_setup(state)
    harmless = {*setup["reports_only"], *saved["setup"]["reports_only"]}
    _load_by_name(shared, saved["plugins"], harmless)
    _load_by_name(own, mine["objects"], harmless)
    _compare_setup(state, saved["setup"], setup)

    progress = saved["progress"]
    run.position, run.cut, run.lr = progress["position"], progress["cut"], progress["lr"]
    run.began, run.validating_s = perf_counter() - progress["elapsed_s"], progress["validating_s"]
    run.updated, run.unreplayed = progress["step"], mine["data"]
    for name, means in (("recent", run.recent), ("this_epoch", run.this_epoch)):
        inherited = [process[name] for process in processes[world.rank :: world.size]]
        means.load_state_dicts(mine[name], inherited)
    if len(processes) != world.size and mine["data"] is not None:
        run.position = _same_share(run, saved)
        run.unreplayed = unverified_position(processes[0]["data"], run.position)
    restore_rng(state, saved)
    run.state = evolve(
        state,
        **{key: progress[key] for key in ("epoch", "step", "samples", "batch_index", "in_epoch")},
        history=tuple(map(Record, saved["history"])),
        resumed=True,
        run_id=saved["run_id"],
    )
    return run.state


def _same_share(run: Run, saved: Mapping[str, Any]) -> int:
    """The saved place in the epoch for another number of processes, in whole rounds of batches."""
    position = saved["progress"]["position"]
    if run.batches_per_epoch and position == saved["setup"]["batches_per_epoch"]:
        return run.batches_per_epoch
    taken: int = sum(process["data"]["taken"] for process in saved["processes"])
    return max(taken // run.world.size, int(position > 0))


def restore_rng(state: State, saved: Mapping[str, Any]) -> None:
    if state.world.rank < len(saved["processes"]):  # A process that is new keeps its own.
        rng.restore(saved["processes"][state.world.rank]["rng"], state.device)


def _check_optimizers(state: State, saved: Mapping[str, Any]) -> None:
    def outline(name: str, groups: Any) -> str:
        return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"

    names, states = saved["setup"]["optimizers"], saved["optimizers"]
    then = [outline(name, each["param_groups"]) for name, each in zip(names, states, strict=True)]
    now = [outline(type(each).__name__, each.param_groups) for each in state.optimizers]
    if then != now:
        raise ResumeError(
            f"The snapshot has {', '.join(then)}, but this run has {', '.join(now)}. Build the "
            "model, its plugins and the optimizer as they were, or load only the weights."
        )


def _load_weights(state: State, saved: Mapping[str, Any]) -> None:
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


def _load_by_name(parts: Mapping[str, Any], saved: Mapping[str, Any], harmless: set[str]) -> None:
    """`harmless` names the plugins whose state cannot change training."""

    def is_empty(values: Any) -> bool:
        return isinstance(values, Mapping) and not values

    for name, part in parts.items():
        if name in saved:
            part.load_state_dict(saved[name])
        elif name not in harmless and not is_empty(part.state_dict()):
            warn_inexact(f"{name!r} was not in the saved run, so it starts afresh.")
    for name in saved:
        if name not in parts and name not in harmless and not is_empty(saved[name]):
            warn_inexact(f"the saved run had state for {name!r}, which this run lacks.")


def _compare_setup(state: State, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{label} was {then[key]} and is now {now[key]}"
        for key, label in _COMPARED.items()
        if then.get(key) not in (None, now[key]) and now[key] is not None
    ]
    if changes:
        warn_inexact(f"{'; '.join(changes)}. Weights, optimizers and plugin state carry over.")
    # One that is as the first run began, or as it ended, was not set by the caller since.
    first, loaded = then["hyperparameters"], hyperparameters(state.optimizers)
    overruled = [
        f"{name}={value} gives way to {loaded[name]}"
        for name, value in now["hyperparameters"].items()
        if name in loaded and value not in (first.get(name), loaded[name])
    ]
    if overruled:
        warnings.warn(
            f"The optimizer takes its settings from the snapshot: {'; '.join(overruled[:4])}. "
            "To change them, set them in an on_fit_start hook.",
            ResumeWarning,
            stacklevel=2,
        )
    state._run.first_hyperparameters = first
