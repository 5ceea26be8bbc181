"""Starting a training run."""

import inspect
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hookfit.engine.epoch import new_feed
from hookfit.engine.lifecycle import opening
from hookfit.engine.resume import find_snapshot, load, restore_rng, snapshot_to_resume
from hookfit.engine.run import Run
from hookfit.engine.step import ask_to_stop
from hookfit.engine.totals import reached, with_totals
from hookfit.engine.validation import transformed
from hookfit.hooks.dispatch import MAY_SKIP
from hookfit.parts import optimizers as optim
from hookfit.parts.arguments import check_callables, resolve_run_dir, whole_number
from hookfit.parts.batches import Objective
from hookfit.parts.data import Batcher, empty, is_one_shot
from hookfit.parts.modes import remember_modes, start_training
from hookfit.parts.stepping import gradient_clearer, needs_closure, stepper
from hookfit.values.errors import PluginError, ResumeWarning, UsageError
from hookfit.values.record import Record
from hookfit.values.state import State, evolve


def init(
    model: nn.Module,
    data: Any = None,
    *,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    forward: Callable[..., Any] | None = None,
    weight: Callable[[Any], Any] | None = None,
    val: Any = None,
    metrics: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    val_every_steps: int | None = None,
    log_every_steps: int | None = 50,
    plugins: Any = (),
    run_dir: Any = None,
    device: Any = None,
    progress: bool = True,
    check_finite: bool = True,
    resume: State | Mapping[str, Any] | None = None,
) -> State:
    """Check everything and set a run up, for a loop of your own. The arguments are those of `fit`.

    Example:
        state = init(model, optimizer=optimizer, steps=1000)
        while state.stop_reason is None:
            state = train_step(state, next_batch())
        state = finish(state)
    """
    check_callables(model, loss, forward, weight)
    settings = {
        "epochs": whole_number("epochs", epochs, least=0),
        "steps": whole_number("steps", steps, least=0),
        "batch_size": whole_number("batch_size", batch_size),
        "accumulate": whole_number("accumulate", accumulate, optional=False),
        "val_every_steps": whole_number("val_every_steps", val_every_steps),
        "log_every_steps": whole_number("log_every_steps", log_every_steps),
        "check_finite": bool(check_finite),
    }
    earlier = list(model.parameters())
    if not earlier:
        raise UsageError(
            f"model, a {type(model).__name__}, has no parameters to train. Assign its layers as "
            "attributes, and keep lists of them in nn.ModuleList."
        )
    batcher = Batcher(settings["batch_size"], model)
    batches, sets = _read_data(batcher, data, val, settings)
    saved = snapshot_to_resume(resume)
    if run_dir is None and isinstance(resume, State):
        run_dir = resume.run_dir

    with opening(
        model,
        Objective(model, loss, forward, weight),
        batcher,
        metrics=metrics,
        plugins=plugins,
        device=device,
        progress=progress,
        split="train",
        settings={**settings, "validates": bool(sets)},
        run_dir=lambda world: resolve_run_dir(run_dir, world),
    ) as state:
        run: Run = state._run
        _apply_settings(run, state.settings)
        state = evolve(state, run_id=run.world.gather(os.urandom(16).hex())[0])
        state = _add_optimizers(_add_modules(state), optimizer, earlier)
        start_training([model, run.model, *state.modules.values()])
        run.feed = run.own_feed = None if batches is None else new_feed(state, batches)
        run.val_given, run.val = list(sets.values()), transformed(evolve(state, split="val"), sets)
        state = with_totals(state)
        if run.batches_per_epoch == 0:
            raise empty("data")
        if run.world.size > 1:
            _keep_in_lockstep(run)
        return _start(state, saved)


def _read_data(
    batcher: Batcher, data: Any, val: Any, settings: Mapping[str, Any]
) -> tuple[Any, dict[str | None, Any]]:
    if isinstance(val, numbers.Real):
        data, val = batcher.hold_out(data, val)
    batches = None if data is None else batcher.batches(data, "data", shuffle=True)
    sets = {} if val is None else batcher.named_sets(val, "val")
    if data is not None:
        batcher.check_used()
    if is_one_shot(batches) and settings["steps"] is None and (settings["epochs"] or 1) > 1:
        raise empty("data", again=True)
    for each in sets.values():
        if is_one_shot(each):
            raise empty("val", again=True)
    if settings["val_every_steps"] and not sets:
        raise UsageError("val_every_steps= would be ignored without val=. Pass both, or neither.")
    return batches, sets


def _apply_settings(run: Run, settings: Mapping[str, Any]) -> None:
    run.steps = settings["steps"]
    run.epochs = 1 if settings["epochs"] is None and run.steps is None else settings["epochs"]
    run.accumulate, run.check_finite = settings["accumulate"], settings["check_finite"]
    run.val_every_steps = settings["val_every_steps"]
    run.log_every_steps = settings["log_every_steps"]
    if run.metrics.objects and not settings["validates"]:
        raise UsageError(
            f"metrics[{next(iter(run.metrics.objects))!r}] would be ignored: it is computed over "
            "a validation set. Pass val=, or use a function (prediction, target)."
        )


def _add_modules(state: State) -> State:
    run: Run = state._run
    modules: dict[str, nn.Module] = {}
    for answer in run.call.get_modules(state) if run.call.get_modules else ():
        for name, module in answer.items() if isinstance(answer, Mapping) else [(None, answer)]:
            if not isinstance(name, str) or not isinstance(module, nn.Module) or name in modules:
                raise PluginError(
                    f"A get_modules hook gave a {type(module).__name__} named {name!r}. Return "
                    "a mapping of nn.Modules, under names that no other plugin uses."
                )
            modules[name] = module.to(state.device)
    state.add_cleanup(remember_modes(modules.values()))
    run.state = evolve(state, modules=Record(modules))
    return run.state


def _add_optimizers(state: State, given: Any, earlier: list[nn.Parameter]) -> State:
    run: Run = state._run
    parts = {"loss": run.objective.own_loss, "forward": run.objective.own_forward}
    owners = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    known = set(map(id, nn.ModuleList([state.model, *state.modules.values()]).parameters()))
    for name, owner in owners.items() if given is None else ():
        if any(p.requires_grad and id(p) not in known for p in owner.parameters()):
            raise UsageError(
                f"{name}= has parameters that the default optimizer would not train. Pass an "
                "optimizer= that holds them, or freeze them with .requires_grad_(False)."
            )
    optimizers = optim.build_optimizers(given, state.model)
    modules = [state.model, *state.modules.values()]
    optim.check_optimizers(optimizers, modules, owners.values(), earlier)
    state.add_cleanup(optim.adopt(optimizers, state.modules))
    for each in optimizers if run.moves_model else ():
        optim.follow_parameters(each)
    run.clear_gradients = gradient_clearer(optimizers)
    run.steppers = [None if needs_closure(each) else stepper(each) for each in optimizers]
    run.recomputes = None in run.steppers or run.dispatch.count("run_optimizer") > 0
    run.first_hyperparameters = optim.hyperparameters(optimizers)
    run.state = evolve(state, optimizers=optimizers)
    return run.state


def _keep_in_lockstep(run: Run) -> None:
    dispatch, lockstep = run.dispatch, run.lockstep
    mine = [dispatch.count(*MAY_SKIP), *map(dispatch.count, ("get_stop_reason", "on_gradients"))]
    skips, stops, gradients = zip(*run.world.gather(mine), strict=True)
    if len(set(gradients)) > 1:
        raise PluginError(
            "The processes have different on_gradients hooks. Give each the same plugins, "
            "and check state.world.rank inside a hook."
        )
    lockstep.may_skip, lockstep.asks_stop = any(skips), any(stops)
    dispatch.defer_skip = lockstep.defer

    def agree_first(plugin: str, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            lockstep.agree()  # As in one process, no hook sees the gradients of a skipped step.
            return function(*values)

        def wrap(*values: Any) -> Any:
            return (yield from call(*values))

        if hook != "on_gradients":
            return function
        return wrap if inspect.isgeneratorfunction(function) else call

    dispatch.intercept(agree_first)


def _start(state: State, saved: Mapping[str, Any] | None) -> State:
    run: Run = state._run
    if run.call.on_fit_setup:
        run.call.on_fit_setup(state)
    run.set_up = True
    saved = find_snapshot(state) if saved is None else saved
    if saved is None:
        run.began += run.elapsed_s
    else:
        state = load(state, saved)
    run.busy = False
    if run.call.on_fit_start:
        run.call.on_fit_start(state)
    run.switches.start(state.model)
    reason = reached(state)
    if saved is not None:
        restore_rng(state, saved)  # Again: the first run's on_fit_start has had its draws.
        if reason := reason or ask_to_stop(state):
            limit = reason in ("epochs", "steps")
            warnings.warn(
                f"The run was resumed at step {state.step} (epoch {state.epoch}) and trains no "
                + (f"further. Pass larger {reason}= to go on." if limit else f"further: {reason}"),
                ResumeWarning,
                stacklevel=3,
            )
    if not (reason or run.dispatch.count("on_step_end", "on_epoch_start", "on_epoch_end")):
        optim.check_not_left_at_zero(state.optimizers)
    run.state = evolve(state, stop_reason=reason)
    return run.state
