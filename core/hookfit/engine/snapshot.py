"""A whole run as a tree of tensors and plain values."""

import copy as copying
from typing import Any

from torch import Tensor

from hookfit.engine.run import Run, current_run
from hookfit.parts import rng
from hookfit.parts.feed import has_state
from hookfit.parts.trees import map_children, map_tensors
from hookfit.parts.weights import live_weights, whole
from hookfit.values.errors import UsageError
from hookfit.values.state import State

VERSION = 2


def snapshot(state: State, *, copy: bool = True) -> dict[str, Any]:
    """The whole run, for `resume=` or for a `get_snapshot` hook.

    It can be taken between steps, in `on_fit_start` and `on_save_point`, and once a run has ended
    without an error. With several processes, all must take it together.

    Args:
        state: The run's latest State.
        copy: Copy every tensor to the CPU. With False they are the live ones, which is free,
            but the snapshot holds only until the next step.

    Example:
        saved = snapshot(fit(model, data, epochs=2))
        fit(new_model, data, epochs=5, resume=saved)
    """
    run: Run = state._run
    if not run.ended:
        tree = capture(current_run(state, "snapshot").state)
    elif isinstance(run.final, Exception):
        raise run.final
    elif run.final is None:
        raise UsageError(
            "This run ended inside a step, so it has no whole snapshot. "
            "Resume from one that was taken in on_save_point."
        )
    else:
        run.warn_if_final_changed()
        tree = run.final
    tree = map_tensors(tree, whole)
    return copied(tree) if copy else tree  # type: ignore[no-any-return]


def capture(state: State) -> dict[str, Any]:
    run: Run = state._run
    generators = rng.capture(state.device)  # Before anyone's state_dict can draw from them.
    shared, own = stateful_parts(state)
    process = {
        "rng": generators,
        "data": run.unreplayed or (run.feed and run.feed.state_dict(state.in_epoch)),
        "recent": run.recent.state_dict(),
        "this_epoch": run.this_epoch.state_dict(),
        "objects": {name: part.state_dict() for name, part in own.items()},
    }
    if run.world.size > 1:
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
            "position": run.position,
            "cut": run.cut,
            "lr": float(run.lr),
            "elapsed_s": run.elapsed_s,
            "validating_s": run.validating_s,
        },
        "setup": describe_setup(state),
        "history": [dict(record) for record in state.history],
        "model": live_weights(state.model),
        "modules": {name: live_weights(module) for name, module in state.modules.items()},
        "switches": run.switches.changed(state.model),
        "parameters": [parameter.detach() for parameter in loose_parameters(state)],
        "optimizers": [optimizer.state_dict() for optimizer in state.optimizers],
        "plugins": {name: plugin.state_dict() for name, plugin in shared.items()},
        "processes": run.world.gather(process),
    }


def describe_setup(state: State) -> dict[str, Any]:
    """What a resumed run is compared with."""
    run: Run = state._run
    batch_size = run.feed and getattr(run.feed.given, "batch_size", None)
    sharded = any(hasattr(parameter, "placements") for parameter in state.model.parameters())
    return {
        "batch_size": batch_size if isinstance(batch_size, int) else None,
        "batches_per_epoch": run.batches_per_epoch,
        "accumulate": run.accumulate,
        "processes": run.world.size,
        "sharding": "on" if sharded else "off",
        "device": state.device.type,
        "optimizers": [type(optimizer).__name__ for optimizer in state.optimizers],
        "hyperparameters": run.first_hyperparameters,
        "reports_only": [
            name
            for name, plugin in run.dispatch.plugins.items()
            if getattr(plugin, "reports_only", False)
        ],
    }


def stateful_parts(state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """What has a `state_dict`, by name: the same in all processes, and each process's own."""
    run: Run = state._run
    shared: dict[str, Any] = {}
    own = {"loss=": run.objective.own_loss, "forward=": run.objective.own_forward}
    for name, plugin in run.dispatch.plugins.items():
        if has_state(plugin):
            (own if getattr(plugin, "per_process", False) else shared)[name] = plugin
    return shared, {name: part for name, part in own.items() if has_state(part)}


def loose_parameters(state: State) -> list[Tensor]:
    """Parameters that are trained but belong to neither the model nor a plugin's module."""
    owned = {
        id(p) for module in (state.model, *state.modules.values()) for p in module.parameters()
    }
    return [p for p in state.parameters() if id(p) not in owned]


def copied(tree: Any) -> Any:
    """A deep copy with its tensors on the CPU. Tied tensors stay tied."""
    copies: dict[Any, Tensor] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            plain = type(value) is Tensor and not (value.is_sparse or value.is_meta)
            key = (
                (value.data_ptr(), value.dtype, value.shape, value.stride()) if plain else id(value)
            )
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            return copies[key]
        if value is None or isinstance(value, (int, float, str)):
            return value
        rebuilt = map_children(value, visit)
        return copying.deepcopy(value) if rebuilt is value else rebuilt

    return visit(tree)
