"""Opening a session: the set-up that `init`, `evaluate` and `predict` have in common."""

import inspect
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType

import torch
from torch import nn

from hookfit.api.options import Options
from hookfit.conventions.config import read_config
from hookfit.conventions.objective import Objective
from hookfit.conventions.places import resolve_device, resolve_run_dir
from hookfit.conventions.scoring import Scorer
from hookfit.engine.ending import end
from hookfit.engine.peers import Alone, Lockstep, Peers
from hookfit.engine.run import Link, Session
from hookfit.hooks.dispatch import Dispatch, Hooks
from hookfit.hooks.implementations import Function, warn_of_unlisted_hooks
from hookfit.report.meter import Meter
from hookfit.report.progress import Progress
from hookfit.tensors.modes import remember_modes
from hookfit.tensors.placement import bring_from_cpu, is_spread
from hookfit.tensors.rng import devices_in_use
from hookfit.values.errors import PluginError, UsageError
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.types import Split
from hookfit.values.world import World


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is {model!r:.60}. Pass an instance of torch.nn.Module.")


@contextmanager
def open_session(
    model: nn.Module,
    objective: Objective,
    scorer: Scorer,
    options: Options,
    split: Split,
    settings: Mapping[str, object],
) -> Iterator[tuple[Session, State]]:
    """Check the plugins, join the other processes and prepare the model.

    An error, here or inside the `with` block, ends the session again.
    """
    training, device_was_given = split == "train", options["device"] is not None
    dispatch = Dispatch(options["plugins"])
    dispatch.set_own_work(
        transform_model=partial(_move_model, device_was_given),
        run_forward=lambda state, model, batch: state.forward(model, batch),
    )
    for argument, given in objective.given.items():
        warn_of_unlisted_hooks(argument, given, dispatch.plugins.values())
    world = _find_world(dispatch, training)
    arguments = {name: value for name, value in options.items() if name != "resume"}
    progress = Progress(enabled=options["progress"] and world.rank == 0)
    link = Link(Meter(world), progress, MappingProxyType(arguments))
    link.life.cleanups += [world.close, remember_modes([model])]
    try:
        device = resolve_device(options["device"], model, world)
        scorer.move_to(device)
        link.meter.prepare(device, scorer.names.in_validation)
        link.life.latest = state = State(
            model=model,
            forward=objective.forward,
            loss=objective.loss,
            device=device,
            devices=(device,),
            world=world,
            hooks=Hooks(dispatch),
            settings=Record(settings),
            config=read_config(options["config"]),
            run_dir=resolve_run_dir(options["run_dir"], world) if training else Path(),
            run_id=world.gather(os.urandom(16).hex())[0] if training else "",
            split=split,
            _engine=link,
        )
        transformed = _prepare_model(dispatch, state, objective, device_was_given)
        state = link.life.advance(state, devices=devices_in_use(device, [model]))
        session = Session(
            life=link.life,
            dispatch=dispatch,
            call=dispatch.call,
            model=transformed,
            objective=objective,
            scorer=scorer,
            val_batches=options["val_batches"],
            peers=_make_peers(dispatch, world, device, training),
            meter=link.meter,
            progress=progress,
        )
        yield session, state
    except BaseException as error:
        end(link, error)  # This raises the error again.


def _prepare_model(
    dispatch: Dispatch, state: State, objective: Objective, device_was_given: bool
) -> nn.Module:
    """Move the model and the loss to the device, and return the module that batches go through."""
    moves = _must_move(state.model, state.device, device_was_given)
    transformed = dispatch.call.transform_model(state, state.model)
    if not isinstance(transformed, nn.Module):
        raise PluginError(
            f"A transform_model hook returned a {type(transformed).__name__}. "
            "Return a torch.nn.Module, or None to keep the model."
        )
    if moves:
        for module in objective.modules:
            module.to(state.device)
    if moves or not is_spread(state.model):
        for function in objective.given.values():
            bring_from_cpu(function, state.device)
    return transformed


def _must_move(model: nn.Module, device: torch.device, device_was_given: bool) -> bool:
    """Without `device=`, a model that the caller has spread over several devices stays so."""
    first = next(model.parameters(), None)
    return device_was_given or (first is not None and first.device != device)


def _move_model(device_was_given: bool, state: State, model: nn.Module) -> None:
    if _must_move(state.model, state.device, device_was_given):
        model.to(state.device)


def _find_world(dispatch: Dispatch, training: bool) -> World:
    worlds: list[World] = dispatch.call.get_world()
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
    skipping = [hook for hook, spec in dispatch.specs.items() if spec.skip == "skips"]
    mine = [dispatch.count(*skipping), *map(dispatch.count, ("get_stop_reason", "on_gradients"))]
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
