"""Taking a snapshot. `values/snapshot_layout.py` has its layout, and `resume.py` loads it."""

from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from hookfit.engine.run import Run, between_steps, link_of
from hookfit.hooks.defaults import builtin_plugins
from hookfit.tensors.placement import devices_of
from hookfit.tensors.rng import Generators
from hookfit.tensors.trees import copy_to_cpu, map_tensors
from hookfit.tensors.weights import is_sharded, live_weights, sample_weights, whole
from hookfit.values.errors import UsageError, noting_inexact, warn, warn_inexact
from hookfit.values.snapshot_layout import VERSION, SavedProcess, SavedSetup, Snapshot
from hookfit.values.state import State
from hookfit.values.traits import traits_of
from hookfit.values.types import Stateful, has_state


def snapshot(state: State, *, copy: bool = True, gather: bool = True) -> Snapshot:
    """The whole run, for `resume=` or for a `get_snapshot` hook.

    It can be taken between steps, in `on_fit_start` and `on_save_point`, and once a run has ended,
    unless an error ended it between two save points. With several processes, all must take it
    together.

    Args:
        state: The run's latest State.
        copy: Copy every tensor to the CPU. With False they are the live ones, which is free,
            but the snapshot holds only until the next step.
        gather: Make sharded tensors whole. With False they stay DTensors, of which each process
            has its own share, so the snapshot resumes only on the same processes.

    Example:
        saved = snapshot(fit(model, data, epochs=2))
        fit(new_model, data, epochs=5, resume=saved)
    """
    link = link_of(state)
    if link.life.phase != "ended":
        tree = _capture(*between_steps(state, "snapshot"))
    elif link.final is None:
        raise UsageError(
            "This run ended inside a step or between two save points, so it has no whole snapshot. "
            "Resume from one that was taken in on_save_point."
        )
    else:
        tree = link.final()
    for cause in tree["processes"][state.world.rank]["lacks"]:
        if cause not in link.said_to_lack:
            link.said_to_lack.add(cause)
            warn(
                f"A resume from this snapshot will not be bit-identical to an unbroken run: {cause}"
            )
    # The history holds no tensors, and walking it would make each save slower than the last.
    saved: Snapshot = map_tensors(tree | {"history": []}, whole if gather else _as_it_is)
    if copy:
        saved = copy_to_cpu(saved)
    saved["history"] = [dict(record) for record in tree["history"]] if copy else [*tree["history"]]
    return saved


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def keep_final(run: Run, state: State) -> None:
    """Take a snapshot as the run ends, for a later `snapshot(state)` or `resume=state`.

    By then the generators will have moved on, and the plugins may have served another fit.
    """
    link = link_of(state)
    try:
        tree = _capture(run, state)
        # A `state_dict` may return the plugin's own lists, which its next run would change.
        tree["plugins"] = map_tensors(tree["plugins"], _as_it_is)
        for process in tree["processes"]:
            process["objects"] = map_tensors(process["objects"], _as_it_is)
        if run.updater.changes_weights_at_the_end:
            for key in ("model", "modules", "parameters"):
                tree[key] = map_tensors(tree[key], torch.clone)
        link.final = partial(_warn_if_weights_changed, tree, _weight_sample(tree))
    except Exception as failure:
        if state.world.size > 1:
            raise
        link.final = partial(_raise, failure)  # Only a caller who asks for it needs to know.


def _weight_sample(tree: Snapshot) -> str:
    return sample_weights([tree["model"], tree["modules"]])


def _warn_if_weights_changed(tree: Snapshot, sample: str) -> Snapshot:
    if _weight_sample(tree) != sample:
        warn_inexact(
            "the weights changed after that run ended, as by more training or by restoring "
            "the best ones. Take snapshot(state) before they change."
        )
    return tree


def _raise(failure: Exception) -> NoReturn:
    raise failure


def _capture(run: Run, state: State) -> Snapshot:
    """The snapshot, holding the live tensors."""
    generators = Generators(devices=state.devices).capture()  # First: a state_dict could draw.
    shared, per_process = stateful_parts(run)
    recent, this_epoch = run.meter.saved_means()
    with noting_inexact(lacks := list[str](), warns=False):
        plugins = {name: plugin.state_dict() for name, plugin in shared.items()}
        objects = {name: part.state_dict() for name, part in per_process.items()}
        place = run.cursor.state_dict()
    devices = {}
    if any(device.type != "cpu" for device in state.devices):
        devices = {name: devices_of(values) for name, values in (plugins | objects).items()}
    history = run.plain_history
    history += map(dict, state.history[len(history) :])
    process: SavedProcess = {
        "rng": generators,
        "data": place,
        "recent": recent,
        "this_epoch": this_epoch,
        "tokens": run.meter.saved_tokens(),
        "objects": objects,
        "devices": devices,
        "lacks": lacks,
    }
    if state.world.size > 1:
        process = map_tensors(process, lambda tensor: tensor.detach().cpu())
    return {
        "version": VERSION,
        "run_id": state.run_id,
        "progress": {
            "epoch": state.epoch,
            "step": state.step,
            "samples": state.samples,
            "batch_index": state.batch_index,
            "in_epoch": state.in_epoch,
            "position": run.cursor.position,
            "batches_per_epoch": run.cursor.batches_per_epoch,
            "cut": run.cursor.cut_short,
            "to_skip": run.cursor.to_skip,
            "data_was_dropped": run.cursor.was_dropped,
            "owes_validation": run.life.owes_validation,
            "outdated": dict(link_of(state).differences.outdated),
            "stop_reason": state.stop_reason,
            "label_use": run.objective.labels.finding,
            "lr": float(run.meter.lr),
            "elapsed_s": run.meter.elapsed_s,
            "validating_s": run.meter.validating_s,
        },
        "setup": describe_setup(run, state),
        "history": history,
        "model": live_weights(state.model),
        "modules": {name: live_weights(module) for name, module in state.modules.items()},
        "parameters": [parameter.detach() for parameter in loose_parameters(state)],
        "optimizers": run.updater.state_dict(),
        "plugins": plugins,
        "processes": state.world.gather(process),
    }


def describe_setup(run: Run, state: State) -> SavedSetup:
    batch_size = run.cursor.feed and getattr(run.cursor.feed.given, "batch_size", None)
    plugins = run.dispatch.plugins.items()
    builtin = [plugin.name for plugin in builtin_plugins()]
    return {
        "batch_size": batch_size if isinstance(batch_size, int) else None,
        "batches_per_epoch": run.cursor.first_length,
        "accumulate": run.plan.accumulate,
        "processes": state.world.size,
        "sharding": "on" if any(map(is_sharded, state.model.parameters())) else "off",
        "device": state.device.type,
        "optimizers": [type(optimizer).__name__ for optimizer in state.optimizers],
        "hyperparameters": run.updater.first_hyperparameters,
        "reports_only": [name for name, plugin in plugins if traits_of(plugin).reports_only],
        "switched_off": [name for name in builtin if name not in run.dispatch.builtin],
        "restore": run.plan.restore.choice,
    }


def stateful_parts(run: Run) -> tuple[dict[str, Stateful], dict[str, Stateful]]:
    """What has a `state_dict`, by name: the parts that all processes share, and the others."""
    shared: dict[str, Stateful] = {}
    per_process = {name: part for name, part in run.objective.given.items() if has_state(part)}
    for name, plugin in run.dispatch.all_plugins.items():
        if has_state(plugin):
            (per_process if traits_of(plugin).per_process else shared)[name] = plugin
    return shared, per_process


def loose_parameters(state: State) -> list[Tensor]:
    """Parameters that are trained but belong to neither the model nor a plugin's module."""
    modules = (state.model, *state.modules.values())
    owned = {id(parameter) for module in modules for parameter in module.parameters()}
    return [parameter for parameter in state.parameters() if id(parameter) not in owned]
