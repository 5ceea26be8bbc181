"""Opening and closing a session: what `init`, `evaluate` and `predict` have in common."""

import inspect
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from hookfit.compute.objective import Objective
from hookfit.compute.peers import Alone, Lockstep, Peers
from hookfit.engine.arguments import optional_count, resolve_device, resolve_run_dir
from hookfit.engine.options import Options
from hookfit.engine.run import Lifecycle, Run, Session, lifecycle
from hookfit.engine.snapshot import keep_final
from hookfit.hooks.checks import Function, warn_of_unlisted_hooks
from hookfit.hooks.dispatch import Dispatch, Hooks
from hookfit.hooks.rules import MAY_SKIP
from hookfit.report.meter import Meter
from hookfit.report.metrics import Metrics
from hookfit.report.progress import Progress
from hookfit.report.scoring import Scoring
from hookfit.tensors.modes import remember_modes
from hookfit.values.arguments import check_flag
from hookfit.values.config import read_config
from hookfit.values.errors import PluginError, UsageError
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.types import Split
from hookfit.values.world import World


@contextmanager
def open_session(
    model: nn.Module,
    objective: Objective,
    options: Options,
    split: Split,
    settings: Mapping[str, object],
) -> Iterator[tuple[Session, State]]:
    """Check the plugins, join the other processes and prepare the model.

    An error, here or inside the `with` block, closes the session again.
    """
    device_was_given = options["device"] is not None
    shows_progress = check_flag("progress", options["progress"])
    dispatch = Dispatch(options["plugins"], _own_work(device_was_given))
    for argument, given in objective.given.items():
        warn_of_unlisted_hooks(argument, given, dispatch.plugins.values())
    world = _find_world(dispatch, training=split == "train")
    life = Lifecycle(Meter(world), Progress(shows_progress and world.rank == 0))
    life.cleanups += [world.close, remember_modes([model])]
    try:
        device = resolve_device(options["device"], model, world)
        metrics = Metrics(options["metrics"], device, objective)
        val_metrics = Metrics(options.get("val_metrics"), device, objective)
        if both := metrics.names & val_metrics.names:
            raise UsageError(f"metrics= and val_metrics= both have {min(both)!r}. Rename one.")
        val_batches = optional_count("val_batches", options.get("val_batches"))
        life.meter.prepare(device, metrics.names | val_metrics.names)
        training = split == "train"
        life.latest = state = State(
            model=model,
            forward=objective.forward,
            loss=objective.loss,
            device=device,
            world=world,
            hooks=Hooks(dispatch),
            settings=Record(settings),
            config=read_config(options.get("config")),
            run_dir=resolve_run_dir(options["run_dir"], world) if training else Path(),
            run_id=world.gather(os.urandom(16).hex())[0] if training else "",
            split=split,
            _life=life,
        )
        moves = _must_move(model, device, device_was_given)
        transformed = dispatch.call.transform_model(state, model)
        if not isinstance(transformed, nn.Module):
            raise PluginError(
                f"A transform_model hook returned a {type(transformed).__name__}. "
                "Return a torch.nn.Module, or None to keep the model."
            )
        for part in objective.modules if moves else ():
            part.to(device)
        session = Session(
            life=life,
            dispatch=dispatch,
            call=dispatch.call,
            model=transformed,
            objective=objective,
            metrics=metrics,
            scoring=Scoring(val_metrics, options.get("val_predict"), val_batches),
            peers=_make_peers(dispatch, world, device, training),
            meter=life.meter,
            progress=life.progress,
        )
        yield session, state
    except BaseException as error:
        close(life, error)


def _must_move(model: nn.Module, device: torch.device, device_was_given: bool) -> bool:
    """Without `device=`, a model that the caller has spread over several devices stays so."""
    first = next(model.parameters(), None)
    return device_was_given or (first is not None and first.device != device)


def _own_work(device_was_given: bool) -> dict[str, Function]:
    """What the engine itself does in a hook. Plugins come before it, after it or around it."""

    def move_model(state: State, model: nn.Module) -> None:
        if _must_move(state.model, state.device, device_was_given):
            model.to(state.device)

    def step_optimizers(state: State, closure: Callable[[], Tensor] | None) -> None:
        run = lifecycle(state).run
        assert run is not None
        run.updater.step(closure)

    def validate(state: State) -> None:
        work = lifecycle(state).validation_work
        assert work is not None
        work(state)

    return {
        "transform_model": move_model,
        "run_forward": lambda state, model, batch: state.forward(model, batch),
        "run_backward": lambda state, loss: loss.backward(),
        "run_optimizer": step_optimizers,
        "run_validation": validate,
    }


def _find_world(dispatch: Dispatch, training: bool) -> World:
    worlds = dispatch.call.get_world()
    if len(worlds) > 1 or not all(isinstance(world, World) for world in worlds):
        raise PluginError(
            f"get_world was answered with {worlds}. Keep one plugin that returns a hookfit.World."
        )
    if worlds:
        return worlds[0]
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    size = str(torch.distributed.get_world_size()) if joined else os.environ.get("WORLD_SIZE", "")
    if training and size.isdigit() and int(size) > 1:
        raise UsageError(
            f"This is one of {size} processes, but no plugin joins them, so each would train its "
            "own copy. Add a plugin for distributed training. If separate runs are what you want, "
            "add a get_world hook that returns hookfit.World()."
        )
    return World()


def _make_peers(dispatch: Dispatch, world: World, device: torch.device, training: bool) -> Peers:
    if world.size == 1:
        return Alone()
    if not training:
        return Lockstep(world, device)
    mine = [dispatch.count(*MAY_SKIP), *map(dispatch.count, ("get_stop_reason", "on_gradients"))]
    skips, stops, gradient_hooks = zip(*world.gather(mine), strict=True)
    if len(set(gradient_hooks)) > 1:
        raise PluginError(
            "The processes have different on_gradients hooks. Give each the same plugins, "
            "and check state.world.rank inside a hook."
        )
    peers = Lockstep(world, device, may_skip=any(skips), may_stop=any(stops))
    dispatch.skips.defer = peers.defer

    def agree_before_on_gradients(plugin: str, hook: str, function: Function) -> Function:
        """As in a single process, no `on_gradients` hook may see a step that was skipped."""

        def call(*values: object) -> object:
            peers.agree_to_skip()
            return function(*values)

        def wrap(*values: object) -> Generator[None, object, object]:
            peers.agree_to_skip()
            return (yield from function(*values))

        if hook != "on_gradients":
            return function
        return wrap if inspect.isgeneratorfunction(function) else call

    dispatch.intercept(agree_before_on_gradients)
    return peers


def close(life: Lifecycle, error: BaseException | None) -> None:
    """Do every part of the ending, even if some fail, and then raise the first error."""
    errors = [] if error is None else [error]
    if life.phase != "ended":
        for task in _ending(life, life.run, error):
            try:
                task()
            except BaseException as failure:
                errors.append(failure)
        life.release()
    if errors:
        notes = [f"Also, while ending the run: {e!r}" for e in errors[1:] if e is not errors[0]]
        if notes:
            vars(errors[0]).setdefault("__notes__", []).extend(notes)
        raise errors[0]


def _ending(
    life: Lifecycle, run: Run | None, error: BaseException | None
) -> Iterator[Callable[[], object]]:
    """The tasks that end a session, in order."""
    yield life.progress.close
    phase = life.phase
    # A snapshot needs all processes, and after an error the others may be gone.
    can_gather = error is None or (run and life.latest.world.size == 1)
    if run and phase in ("between_steps", "interrupted") and can_gather:
        yield lambda: keep_final(run, life.latest)
    life.phase = "ended"
    if run and phase != "setup":
        yield run.updater.end_training
        yield from run.dispatch.separate_calls("on_fit_end", life.latest, error)
    if run and phase == "between_steps" and error is None:
        yield run.split_check.judge
        yield run.metrics.accuracy_rule.review
        yield lambda: run.audit.see_end(life.latest)
    if run:
        yield run.cursor.close
    while life.cleanups:
        yield life.cleanups.pop()
