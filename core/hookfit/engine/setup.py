"""Building a training run and starting it: the work of `init`."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from hookfit.compute import optimizers as optim
from hookfit.compute.objective import Objective
from hookfit.compute.updater import Updater
from hookfit.data.batching import Batcher, empty, is_one_shot
from hookfit.data.cursor import Cursor
from hookfit.data.feed import Feed
from hookfit.engine.arguments import check_callables, optional_count
from hookfit.engine.loop import ask_to_stop
from hookfit.engine.options import Options
from hookfit.engine.plan import Plan
from hookfit.engine.resume import find_snapshot, load, restore_rng, snapshot_to_resume
from hookfit.engine.run import Run, Session
from hookfit.engine.session import open_session
from hookfit.engine.validation import transform_sets
from hookfit.tensors.modes import Switches, remember_modes, start_training
from hookfit.values.arguments import check_number
from hookfit.values.errors import PluginError, ResumeWarning, UsageError
from hookfit.values.record import Record
from hookfit.values.snapshot import Snapshot
from hookfit.values.state import State
from hookfit.values.types import Batches, Data, NamedSets, OptimizerLike


def set_up(model: nn.Module, data: Data | None, options: Options) -> State:
    """Check the arguments, build the Run, and call the hooks up to `on_fit_start`."""
    check_callables(model, options["loss"], options["forward"], options["weight"])
    plan = _make_plan(options)
    original_parameters = list(model.parameters())
    if not original_parameters:
        raise UsageError(
            f"model, a {type(model).__name__}, has no parameters to train. Assign its layers as "
            "attributes, and keep lists of them in nn.ModuleList."
        )
    batcher = Batcher(optional_count("batch_size", options["batch_size"]), original_parameters)
    batches, val = _read_data(batcher, data, options["val"], plan)
    resume = options["resume"]
    saved = snapshot_to_resume(resume)
    if options["run_dir"] is None and isinstance(resume, State):
        options["run_dir"] = resume.run_dir

    objective = Objective(model, options["loss"], options["forward"], options["weight"])
    settings = _settings(plan, batcher, val)
    with open_session(model, objective, options, "train", settings) as (session, state):
        if session.metrics.of_sets and not val:
            raise UsageError(
                f"metrics[{next(iter(session.metrics.of_sets))!r}] would be ignored: it is "
                "computed over a validation set. Pass val=, or use a function (prediction, target)."
            )
        state = session.life.advance(state, modules=_plugin_modules(session, state))
        optimizers = _make_optimizers(objective, state, options["optimizer"], original_parameters)
        state = session.life.advance(state, optimizers=optimizers)
        start_training([model, session.model, *state.modules.values()])
        feed = None if batches is None else new_feed(session, state, batches)
        session.life.run = run = Run(
            **vars(session),
            plan=plan,
            updater=Updater(optimizers, hooked="run_optimizer" in session.dispatch.implemented),
            batcher=batcher,
            switches=Switches(),
            val=transform_sets(session, replace(state, split="val"), val),
            val_given=tuple(val.values()),
            cursor=Cursor(feed, state.world),
        )
        if run.cursor.batches_per_epoch == 0:
            raise empty("data")
        state = run.life.advance(state, **plan.totals(run.cursor, default_epochs=1))
        return _start(run, state, saved)


def new_feed(session: Session, state: State, batches: Batches, *, borrowed: bool = False) -> Feed:
    return Feed(batches, session.call.transform_data(state, batches), state.device, borrowed)


def _make_plan(options: Options) -> Plan:
    return Plan(
        epochs=optional_count("epochs", options["epochs"], at_least=0),
        steps=optional_count("steps", options["steps"], at_least=0),
        accumulate=check_number("accumulate", options["accumulate"], whole=True, at_least=1),
        val_every_steps=optional_count("val_every_steps", options["val_every_steps"]),
        log_every_steps=optional_count("log_every_steps", options["log_every_steps"]),
        check_finite=bool(options["check_finite"]),
    )


def _settings(plan: Plan, batcher: Batcher, val: NamedSets) -> dict[str, object]:
    """What plugins find in `state.settings`."""
    return {
        "epochs": plan.epochs,
        "steps": plan.steps,
        "batch_size": batcher.batch_size,
        "accumulate": plan.accumulate,
        "val_every_steps": plan.val_every_steps,
        "log_every_steps": plan.log_every_steps,
        "check_finite": plan.check_finite,
        "validates": bool(val),
    }


def _read_data(
    batcher: Batcher, data: object, val: object, plan: Plan
) -> tuple[Batches | None, NamedSets]:
    if isinstance(val, numbers.Real):
        data, val = batcher.hold_out(data, val)
    batches = None if data is None else batcher.batches(data, "data", shuffle=True)
    sets = {} if val is None else batcher.named_sets(val, "val")
    if data is not None:
        batcher.check_used()
    if is_one_shot(batches) and plan.steps is None and (plan.epochs or 1) > 1:
        raise empty("data", again=True)
    if any(map(is_one_shot, sets.values())):
        raise empty("val", again=True)
    if plan.val_every_steps and not sets:
        raise UsageError("val_every_steps= would be ignored without val=. Pass both, or neither.")
    return batches, sets


def _plugin_modules(session: Session, state: State) -> Mapping[str, nn.Module]:
    modules: dict[str, nn.Module] = {}
    for answer in session.call.get_modules(state):
        for name, module in answer.items() if isinstance(answer, Mapping) else [(None, answer)]:
            if not isinstance(name, str) or not isinstance(module, nn.Module) or name in modules:
                raise PluginError(
                    f"A get_modules hook gave a {type(module).__name__} named {name!r}. Return "
                    "a mapping of nn.Modules, under names that no other plugin uses."
                )
            modules[name] = module.to(state.device)
    state.add_cleanup(remember_modes(modules.values()))
    return Record(modules)


def _make_optimizers(
    objective: Objective,
    state: State,
    given: OptimizerLike | None,
    original_parameters: list[nn.Parameter],
) -> tuple[Optimizer, ...]:
    modules = [state.model, *state.modules.values()]
    if given is None:
        optim.check_default_suffices(modules, objective.named_modules)
    optimizers = optim.build_optimizers(given, state.model)
    optim.check_optimizers(optimizers, modules, objective.modules, original_parameters)
    state.add_cleanup(optim.add_plugin_parameters(optimizers, state.modules))
    for optimizer in optimizers:
        optim.move_state_to_parameters(optimizer)
    return optimizers


def _start(run: Run, state: State, saved: Snapshot | None) -> State:
    run.call.on_fit_setup(state)
    with run.life.working():
        saved = saved or find_snapshot(run, state)
        if saved is None:
            run.meter.start_clock()
        else:
            state = load(run, state, saved)
    run.call.on_fit_start(state)
    run.switches.start(state.model)

    reason = run.plan.limit_reached(state, run.cursor)
    if saved is not None:
        # Restore the generators again: on_fit_start may have drawn random numbers.
        restore_rng(state, saved)
        if reason := reason or ask_to_stop(run, state):
            _warn_of_finished_run(state, reason)
    if not (reason or run.dispatch.count("on_step_end", "on_epoch_start", "on_epoch_end")):
        optim.check_not_left_at_zero(state.optimizers)
    return run.life.advance(state, stop_reason=reason)


def _warn_of_finished_run(state: State, reason: str) -> None:
    ending = (
        f". Pass larger {reason}= to go on." if reason in ("epochs", "steps") else f": {reason}"
    )
    warnings.warn(
        f"The run was resumed at step {state.step} (epoch {state.epoch}) and trains no "
        f"further{ending}",
        ResumeWarning,
        stacklevel=5,
    )
