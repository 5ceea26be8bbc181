"""Building a training run from the arguments: the work of `init`."""

import numbers
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hookfit.api.options import Options, refuse_options_for_val, settings_among
from hookfit.api.session import check_model, open_session
from hookfit.conventions import optimizers as optim
from hookfit.conventions.batching import Batcher
from hookfit.conventions.objective import Objective
from hookfit.conventions.other_trainers import is_lightning_module, refuse_ignored_step
from hookfit.conventions.scoring import Scorer
from hookfit.data.cursor import Cursor
from hookfit.data.feed import Feed
from hookfit.data.iterables import empty_error, is_one_shot, length, one_shot_error
from hookfit.engine.optimizer_state import move_state_to_parameters
from hookfit.engine.plan import Plan
from hookfit.engine.resume import snapshot_to_resume
from hookfit.engine.run import Run, Session, link_of
from hookfit.engine.start import start
from hookfit.engine.updater import Updater
from hookfit.engine.validation import transform_sets
from hookfit.report.keys import RecordKeys
from hookfit.tensors.modes import remember_modes, set_train_mode
from hookfit.tensors.rng import devices_in_use
from hookfit.values.errors import PluginError, UsageError, noting_inexact
from hookfit.values.record import Record
from hookfit.values.restore import Restore
from hookfit.values.state import State
from hookfit.values.types import Batches, Data, NamedSets, OptimizerLike


def set_up(model: nn.Module, data: Data | None, options: Options) -> State:
    """Read the arguments, build the Run, and call the hooks up to `on_fit_start`."""
    check_model(model)
    original_parameters = list(model.parameters())
    if not original_parameters:
        raise UsageError(
            f"model, a {type(model).__name__}, has no parameters to train. Assign its layers as "
            "attributes, and keep lists of them in nn.ModuleList."
        )
    if options["loss"] is None and options["forward"] is None:
        refuse_ignored_step(model, is_training=True)
    batcher = Batcher(options["batch_size"], original_parameters, options["collate_fn"])
    batches, val = _read_data(batcher, data, options)
    objective = Objective(model, options["loss"], options["forward"], options["weight"])
    scorer = Scorer(objective, options["metrics"], options["val_metrics"], options["val_predict"])
    if not val:
        scorer.refuse_whole_set_metrics()
    scorer.check_sets(val)

    resume, inexact = options["resume"], list[str]()
    with noting_inexact(inexact):
        saved = snapshot_to_resume(resume)
    if options["run_dir"] is None and isinstance(resume, State):
        options["run_dir"] = resume.run_dir

    settings = settings_among(options) | {"validates": bool(val)}
    with open_session(model, objective, scorer, options, "train", settings) as (session, state):
        link, advance = link_of(state), session.life.advance
        link.inexact += inexact
        state = advance(state, val_indices=batcher.held_out)
        state = advance(state, modules=_plugin_modules(session, state))
        modules = [model, *state.modules.values()]
        state = advance(state, devices=devices_in_use(state.device, modules + objective.modules))
        optimizers = _make_optimizers(objective, state, options["optimizer"], original_parameters)
        del original_parameters  # If a plugin has sharded the model, this frees the whole weights.
        state = advance(state, optimizers=optimizers)
        set_train_mode([model, session.model, *state.modules.values()])

        updater = Updater(optimizers, hooked="run_optimizer" in session.dispatch.implemented)
        session.dispatch.set_own_work(
            run_backward=lambda state, loss: loss.backward(),
            run_optimizer=lambda state, closure: updater.step(closure),
        )
        plan = _make_plan(options)
        feed = None if batches is None else new_feed(session, state, batches, is_borrowed=False)
        link.run = run = Run(
            **vars(session),
            plan=plan,
            updater=updater,
            val=transform_sets(session, replace(state, split="val"), val),
            cursor=Cursor(feed, state.world, may_replay=plan.restore.replay),
            step_values=link.step_values,
            keys=_record_keys(session, objective, scorer, val),
            keeps_predictions=scorer.needs_predictions
            or "on_batch_end" in session.dispatch.implemented,
            as_batches=partial(batcher.batches, name="data", shuffle=True),
        )
        _refuse_empty_data(run, state)
        state = advance(state, **plan.totals(run.cursor, default_epochs=1))
        with noting_inexact(link.inexact):
            return start(run, state, saved)


def new_feed(session: Session, state: State, batches: Batches, *, is_borrowed: bool) -> Feed:
    transformed = session.call.transform_data(state, batches)
    plain = Feed(batches, transformed, state.devices, is_borrowed)
    feed = session.call.transform_feed(state, plain)
    if not isinstance(feed, Feed):
        raise PluginError(
            f"A transform_feed hook returned a {type(feed).__name__}. Return a hookfit.Feed, or "
            "None to keep the feed."
        )
    return feed


def _read_data(
    batcher: Batcher, data: object, options: Options
) -> tuple[Batches | None, NamedSets]:
    val: object = options["val"]
    if isinstance(val, numbers.Real):
        data, val = batcher.hold_out(data, val)
    batches = None if data is None else batcher.batches(data, "data", shuffle=True)
    sets = {} if val is None else batcher.named_sets(val, "val")
    if data is not None:
        batcher.check_used()
    if is_one_shot(batches) and options["steps"] is None and (options["epochs"] or 1) > 1:
        raise one_shot_error("data")
    if any(map(is_one_shot, sets.values())) and options["val_batches"] is None:
        raise one_shot_error("val")
    if not sets:
        refuse_options_for_val(options)
    return batches, sets


def _refuse_empty_data(run: Run, state: State) -> None:
    if run.cursor.batches_per_epoch == 0:
        raise empty_error("data")
    for name, data in run.val.items():
        if set(state.world.gather(length(data))) == {0}:
            raise empty_error("val" if name is None else f"val[{name!r}]")


def _make_plan(options: Mapping[str, Any]) -> Plan:
    values = {field.name: options[field.name] for field in fields(Plan)}
    values["restore"] = options["restore"] or Restore()
    return Plan(**values)


def _record_keys(
    session: Session, objective: Objective, scorer: Scorer, val: NamedSets
) -> RecordKeys:
    dispatch = session.dispatch
    logged_in = {split for hook in dispatch.implemented for split in dispatch.specs[hook].logs_in}
    # A module that is a plugin too can keep the State, and log from its forward pass.
    has_module = any(isinstance(plugin, nn.Module) for plugin in dispatch.plugins.values())
    if objective.has_own_forward or has_module:
        logged_in = {"train", "val"}
    return RecordKeys(scorer.names, val, logged_in, "transform_record" in dispatch.implemented)


def _plugin_modules(session: Session, state: State) -> Mapping[str, nn.Module]:
    modules: dict[str, nn.Module] = {}
    for answer in session.call.get_modules(state):
        named = answer if isinstance(answer, Mapping) else {None: answer}
        for name, module in named.items():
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
        if is_lightning_module(state.model):
            note = (
                "Training with Adam(lr=1e-3), not configure_optimizers. Pass optimizer= for that."
            )
            state.print(note, file=sys.stderr)
    optimizers = optim.build_optimizers(given, state.model)
    optim.check_optimizers(optimizers, modules, objective.modules, original_parameters)
    state.add_cleanup(optim.add_plugin_parameters(optimizers, state.modules))
    for optimizer in optimizers:
        move_state_to_parameters(optimizer)
    return optimizers
