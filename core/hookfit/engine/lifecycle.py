"""Opening and closing a run: what `init`, `evaluate` and `predict` share, and `finish`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookfit.engine.run import Run
from hookfit.engine.snapshot import capture
from hookfit.engine.step import step_optimizers
from hookfit.hooks.dispatch import Dispatch, Hooks
from hookfit.parts.arguments import resolve_device
from hookfit.parts.batches import Objective
from hookfit.parts.data import Batcher
from hookfit.parts.metrics import Metrics
from hookfit.parts.modes import remember_modes
from hookfit.parts.progress import Progress
from hookfit.parts.weights import sample_weights
from hookfit.parts.windows import Lockstep
from hookfit.values.errors import PluginError, UsageError
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.world import World


def _move_model(state: State, model: nn.Module) -> None:
    if state._run.moves_model:
        model.to(state.device)


_STAGES: Mapping[str, Callable[..., Any]] = {
    "transform_model": _move_model,
    "run_forward": lambda state, model, batch: state.forward(model, batch),
    "run_backward": lambda state, loss: loss.backward(),
    "run_optimizer": step_optimizers,
    "run_validation": lambda state: state._run.inside_validation(state),
}


@contextmanager
def opening(
    model: nn.Module,
    objective: Objective,
    batcher: Batcher,
    *,
    metrics: Any,
    plugins: Any,
    device: Any,
    progress: bool,
    split: Any,
    settings: Mapping[str, Any],
    run_dir: Callable[[World], Path] = lambda world: Path(),
) -> Iterator[State]:
    """Check the plugins, join the world and prepare the model. An error closes the run again."""
    run = Run(Dispatch(plugins, _STAGES))
    run.objective, run.batcher, run.progress = objective, batcher, Progress(False)
    try:
        run.world = world = _find_world(run, training=split == "train")
        run.cleanups += [world.close, remember_modes([model])]
        run.lockstep = Lockstep(world)
        run.progress = Progress(progress and world.rank == 0)
        target = resolve_device(device, model, world)
        first = next(model.parameters(), None)
        # A model that the caller spread over several devices stays so.
        run.moves_model = device is not None or (first is not None and first.device != target)
        run.metrics = Metrics(metrics, target, objective)
        run.state = state = State(
            model=model,
            forward=objective.forward,
            loss=objective.loss,
            device=target,
            world=world,
            hooks=Hooks(run.dispatch),
            settings=Record(settings),
            run_dir=run_dir(world),
            split=split,
            _run=run,
        )
        run.model = run.call.transform_model(state, model)
        if not isinstance(run.model, nn.Module):
            raise PluginError(
                f"A transform_model hook returned a {type(run.model).__name__}. "
                "Return a torch.nn.Module, or None to keep the model."
            )
        for part in objective.modules if run.moves_model else ():
            part.to(target)
        yield state
    except BaseException as error:
        close(run, error)


def _find_world(run: Run, training: bool) -> World:
    worlds = run.call.get_world() if run.call.get_world else []
    if len(worlds) > 1 or not all(isinstance(world, World) for world in worlds):
        raise PluginError(
            f"get_world was answered with {worlds}. Keep one plugin that returns a hookfit.World."
        )
    if worlds:
        return worlds[0]  # type: ignore[no-any-return]
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    size = str(torch.distributed.get_world_size()) if joined else os.environ.get("WORLD_SIZE", "")
    if training and size.isdigit() and int(size) > 1:
        raise UsageError(
            f"This is one of {size} processes, but no plugin joins them, so each would train its "
            "own copy. Add a plugin for distributed training. If separate runs are what you want, "
            "add a get_world hook that returns hookfit.World()."
        )
    return World()


def finish(state: State, error: BaseException | None = None) -> State:
    """End a run: `on_fit_end`, every cleanup, and the model's modes as they were before.

    Args:
        state: Any State of the run. The latest is returned.
        error: What ended the run. Plugins are told of it, and then it is raised again.

    Example:
        try:
            state = train_epoch(state)
        except BaseException as error:
            finish(state, error)
        state = finish(state)
    """
    run: Run = state._run
    latest = state if run.ended else run.state
    close(run, error)
    return latest


def close(run: Run, error: BaseException | None) -> None:
    """Do every part of the ending, whichever of them fail, and raise the first error."""
    errors = [] if error is None else [error]

    def attempt(task: Callable[[], object]) -> None:
        try:
            task()
        except BaseException as failure:
            errors.append(failure)

    if not run.ended:
        attempt(run.progress.close)
        if run.set_up:
            if not run.busy and (error is None or run.world.size == 1):
                attempt(lambda: _keep_final(run))
            run.ended = True
            for task in run.dispatch.call_each("on_fit_end", run.state, error):
                attempt(task)
        run.ended = True
        for feed in (run.feed, run.own_feed):
            if feed is not None:
                attempt(feed.close)
        while run.cleanups:
            attempt(run.cleanups.pop())
        vars(run).pop("state", None)
    if errors:
        notes = [f"Also, while ending the run: {e!r}" for e in errors[1:] if e is not errors[0]]
        if notes:
            vars(errors[0]).setdefault("__notes__", []).extend(notes)
        raise errors[0]


def _keep_final(run: Run) -> None:
    # For `resume=state`: by then generators have moved on, and plugins may have served another fit.
    try:
        run.final = capture(run.state)
        run.final_sample = sample_weights(run.final)
    except Exception as failure:
        if run.world.size > 1:
            raise
        run.final = failure  # It matters only to a caller who asks for the snapshot.
