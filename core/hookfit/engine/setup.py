"""Building a training run and starting it: the work of `init`."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from hookfit.compute import optimizers as optim
from hookfit.compute.objective import Objective
from hookfit.compute.split_check import SplitCheck
from hookfit.compute.updater import Updater
from hookfit.data.batching import Batcher, empty, is_one_shot, length
from hookfit.data.cursor import Cursor
from hookfit.data.feed import Feed
from hookfit.engine.arguments import check_callables, optional_count
from hookfit.engine.audit import Audit
from hookfit.engine.description import Description
from hookfit.engine.loop import ask_to_stop, boundary
from hookfit.engine.options import Options, changed_options
from hookfit.engine.plan import Plan
from hookfit.engine.restore import apply_choice
from hookfit.engine.resume import (
    find_snapshot,
    load,
    restore_own_generators,
    restore_rng,
    snapshot_to_resume,
)
from hookfit.engine.run import Run, Session
from hookfit.engine.session import open_session
from hookfit.engine.validation import transform_sets, validate
from hookfit.report.keys import RecordKeys
from hookfit.tensors.attributes import Attributes
from hookfit.tensors.insides import data_parts
from hookfit.tensors.modes import remember_modes, start_training
from hookfit.tensors.rng import Devices
from hookfit.tensors.switches import Switches
from hookfit.tensors.traces import Traces
from hookfit.values.arguments import check_flag, check_number
from hookfit.values.errors import PluginError, ResumeWarning, UsageError, noting_inexact
from hookfit.values.record import Record
from hookfit.values.restore import Restore
from hookfit.values.snapshot import Snapshot
from hookfit.values.state import State
from hookfit.values.types import Batches, Data, NamedSets, OptimizerLike, has_state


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
    batches, val = _read_data(batcher, data, options, plan)
    resume = options["resume"]
    inexact: list[str] = []
    with noting_inexact(inexact):
        saved = snapshot_to_resume(resume)
    if options["run_dir"] is None and isinstance(resume, State):
        options["run_dir"] = resume.run_dir

    objective = Objective(model, options["loss"], options["forward"], options["weight"])
    settings = _settings(plan, batcher, val, options)
    with open_session(model, objective, options, "train", settings) as (session, state):
        if session.metrics.of_sets and not val:
            raise UsageError(
                f"metrics[{next(iter(session.metrics.of_sets))!r}] would be ignored: it is "
                "computed over a validation set. Pass val=, or use a function (prediction, target)."
            )
        state = session.life.advance(state, val_indices=batcher.held_out)
        state = session.life.advance(state, modules=_plugin_modules(session, state))
        optimizers = _make_optimizers(objective, state, options["optimizer"], original_parameters)
        del original_parameters  # If a plugin has sharded the model, this frees the whole weights.
        state = session.life.advance(state, optimizers=optimizers)
        start_training([model, session.model, *state.modules.values()])
        run = _build_run(session, state, plan, batcher, batches, val, options["optimizer"])
        state = run.life.advance(state, **plan.totals(run.cursor, default_epochs=1))
        run.life.description = Description(state, options, batches, val)
        run.life.inexact = inexact
        with noting_inexact(inexact):
            return _start(run, state, saved)


def _build_run(
    session: Session,
    state: State,
    plan: Plan,
    batcher: Batcher,
    batches: Batches | None,
    val: NamedSets,
    given_optimizer: OptimizerLike | None,
) -> Run:
    objective, dispatch = session.objective, session.dispatch
    modules = {f"modules.{name}": module for name, module in state.modules.items()}
    trained = {"model": state.model, **modules, **objective.given}
    # What has a state_dict and is not a module saves its own attributes.
    watched = {k: v for k, v in trained.items() if isinstance(v, nn.Module) or not has_state(v)}
    plugins = {name: each for name, each in dispatch.plugins.items() if not has_state(each)}
    parts = {f"data{index}": part for index, part in enumerate(data_parts(batches))}
    traces = Traces(state.device, trained, dispatch.plugins, skip=[session.life, dispatch])
    feed = None if batches is None else new_feed(session, state, batches, traces.devices)
    is_factory = callable(given_optimizer) and not isinstance(given_optimizer, Optimizer)
    session.life.run = run = Run(
        **vars(session),
        plan=plan,
        keeps_predictions=bool(session.metrics.of_batches)
        or "on_batch_end" in dispatch.implemented,
        updater=Updater(state.optimizers, hooked="run_optimizer" in dispatch.implemented),
        val=transform_sets(session, replace(state, split="val"), val),
        val_given=tuple(val.values()),
        cursor=Cursor(feed, state.world, may_replay=plan.restore.replay),
        batcher=batcher,
        switches=Switches(),
        attributes=Attributes(watched, plugins, parts),
        traces=traces,
        split_check=SplitCheck(
            state.world,
            enabled=not objective.has_own_weights,
            smoothing=bool(objective.traits.option("label_smoothing", 0)),
        ),
        audit=Audit(state, objective.named_modules if is_factory else {}),
        keys=RecordKeys(
            session.metrics,
            session.scoring.metrics,
            val,
            dispatch.implemented,
            objective.has_own_forward
            or any(isinstance(each, nn.Module) for each in dispatch.plugins.values()),
        ),
    )
    if run.cursor.batches_per_epoch == 0:
        raise empty("data")
    for name, data in run.val.items():
        if set(state.world.gather(length(data))) == {0}:
            raise empty("val" if name is None else f"val[{name!r}]")
    return run


def new_feed(
    session: Session, state: State, batches: Batches, devices: Devices, *, borrowed: bool = False
) -> Feed:
    return Feed(batches, session.call.transform_data(state, batches), devices, borrowed)


def _make_plan(options: Options) -> Plan:
    gradients = options["check_finite"] == "gradients"
    restore = Restore() if options["restore"] is None else options["restore"]
    if not isinstance(restore, Restore):
        raise UsageError(
            f"restore= got a {type(restore).__name__}. Pass a hookfit.Restore, such as "
            "Restore(weights_only=True). The snapshot itself goes in resume=."
        )
    return Plan(
        epochs=optional_count("epochs", options["epochs"], at_least=0),
        steps=optional_count("steps", options["steps"], at_least=0),
        accumulate=check_number("accumulate", options["accumulate"], whole=True, at_least=1),
        val_every_steps=optional_count("val_every_steps", options["val_every_steps"]),
        val_every_epochs=check_number(
            "val_every_epochs", options["val_every_epochs"], whole=True, at_least=1
        ),
        log_every_steps=optional_count("log_every_steps", options["log_every_steps"]),
        check_finite=gradients or check_flag("check_finite", options["check_finite"]),
        check_gradients=gradients,
        restore=restore,
    )


def _settings(plan: Plan, batcher: Batcher, val: NamedSets, options: Options) -> dict[str, object]:
    """What plugins find in `state.settings`."""
    return {
        "epochs": plan.epochs,
        "steps": plan.steps,
        "batch_size": batcher.batch_size,
        "accumulate": plan.accumulate,
        "val_every_steps": plan.val_every_steps,
        "log_every_steps": plan.log_every_steps,
        "check_finite": "gradients" if plan.check_gradients else plan.check_finite,
        "validates": bool(val),
        "val_every_epochs": plan.val_every_epochs,
        "val_batches": options["val_batches"],
    }


def _read_data(
    batcher: Batcher, data: object, options: Options, plan: Plan
) -> tuple[Batches | None, NamedSets]:
    val: object = options["val"]
    if isinstance(val, numbers.Real):
        data, val = batcher.hold_out(data, val)
    batches = None if data is None else batcher.batches(data, "data", shuffle=True)
    sets = {} if val is None else batcher.named_sets(val, "val")
    if data is not None:
        batcher.check_used()
    if is_one_shot(batches) and plan.steps is None and (plan.epochs or 1) > 1:
        raise empty("data", again=True)
    if any(map(is_one_shot, sets.values())) and options["val_batches"] is None:
        raise empty("val", again=True)
    for name in () if sets else changed_options(options):
        if name.startswith("val_"):
            raise UsageError(f"{name}= would be ignored without val=. Pass both, or neither.")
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
        run.updater.start_training()  # Before loading, which overwrites the weights and the mode.
        saved = apply_choice(run, state, saved or find_snapshot(run, state))
        if saved is None:
            run.meter.start_clock()
        else:
            state = load(run, state, saved)
    run.call.on_fit_start(state)
    run.switches.start(state.model)
    run.attributes.start(state.device)
    run.audit.start(state)
    if saved is not None:
        # Restore the generators again: on_fit_start may have drawn random numbers.
        restore_rng(run, state, saved)
        restore_own_generators(run, state, saved)
    run.traces.start()

    if run.life.owes_validation:
        with run.life.working():
            run.life.owes_validation = False
            return boundary(run, validate(run, state, "val", {}) if run.val else state)
    reason = run.plan.limit_reached(state, run.cursor)
    if saved is not None:
        # A plugin's reason comes first, as it did when the saved run stopped.
        if reason is None or saved["progress"]["stop_reason"] not in (None, "epochs", "steps"):
            reason = ask_to_stop(run, state) or reason
        if reason:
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
