"""Passes without training: validation, and the work of `evaluate` and `predict`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from time import perf_counter

import torch
from torch import nn

from hookfit.compute.objective import checked_output, detached
from hookfit.compute.window import Window
from hookfit.data.batching import empty, iterate, length
from hookfit.data.sharing import position_kept
from hookfit.engine import pieces
from hookfit.engine.forward import Inferred, forward
from hookfit.engine.records import Kind, emit_record
from hookfit.engine.run import Run, Session
from hookfit.report.means import measure
from hookfit.tensors import rng
from hookfit.tensors.modes import HasModes, eval_mode
from hookfit.tensors.trees import to_device
from hookfit.values.state import State, evolve
from hookfit.values.types import Batch, Batches, NamedSets

_SUSPICIOUSLY_MANY = 10_000


def validate(run: Run, state: State, kind: Kind, values: Mapping[str, float]) -> State:
    """Score every validation set, and emit one record with those scores and `values`.

    Modes, generators, buffers and the training data's position are left as they were.
    """
    feed = run.cursor.feed
    training_data = [] if feed is None else [feed.given, feed.data]
    val_data = [*run.val_given, *run.val.values()]
    scores: dict[str, float] = {}

    def score_and_record(validating: State) -> None:
        with run.traces.statistics.kept_from_validation(_roots(run, state)) as end_batches:
            with position_kept(training_data, val_data):
                scores.update(score(run, validating, run.val, "val"))
            end_batches()
            emit_record(run, state, kind, {**values, **{f"val/{k}": v for k, v in scores.items()}})

    run.traces.find_generators()
    generators = rng.data_generators([*training_data, *val_data])
    try:
        with run.meter.validating(), run.traces.generators_kept(generators):
            validating = replace(state, split="val")
            without_training(run, validating, score_and_record, run.updater.with_modes)
    except BaseException:
        if not scores:  # No plugin has seen the record, so a resume can make it.
            whole = replace(state, in_epoch=True) if kind == "epoch" else state
            run.life.interrupt(whole, owes_validation=kind == "val")
        raise
    return run.life.latest


def without_training(
    session: Session,
    state: State,
    work: Callable[[State], None],
    optimizers: Sequence[HasModes] = (),
) -> None:
    """Do `work` inside the `run_validation` hooks, in eval mode and without gradients."""
    session.life.validation_work = work
    try:
        # Not inference_mode: tensors that a model caches under it cannot be used in training.
        with eval_mode(_roots(session, state), optimizers), torch.no_grad():
            session.call.run_validation(state)
    finally:
        session.life.validation_work = None


def _roots(session: Session, state: State) -> list[nn.Module]:
    return [session.model, state.model, *state.modules.values(), *session.objective.modules]


def transform_sets(session: Session, state: State, sets: NamedSets) -> NamedSets:
    transform = session.call.transform_data
    return {name: transform(replace(state, val_set=name), data) for name, data in sets.items()}


def score(session: Session, state: State, sets: NamedSets, argument: str) -> dict[str, float]:
    """The loss and metrics of each set. `argument` is the name of the data in error messages."""
    scores = {}
    for name, data in sets.items():
        label = argument if name is None else f"{argument}[{name!r}]"
        for key, value in _score_set(session, replace(state, val_set=name), data, label).items():
            scores[key if name is None else f"{name}/{key}"] = value
    return scores


def _score_set(session: Session, state: State, data: Batches, argument: str) -> dict[str, float]:
    metrics, scoring, world = session.metrics, session.scoring, state.world
    limit = scoring.share(world)
    total = min((each for each in (limit, length(data)) if each is not None), default=None)
    metrics.reset(world, state.device)
    scoring.metrics.reset(world, state.device)
    with session.meter.scoring_set() as means:
        batches = islice(iterate(data), limit)
        for _, _, output, size, own in outputs(session, state, batches, total, argument):
            means.add(measure(output, size, metrics))
            metrics.update(output)
            if scoring.metrics.of_batches:
                count = size.samples if scoring.predict else size.scored
                means.add(scoring.metrics.measure(own, count))
            scoring.metrics.update(own)
    scores = means.joined(world).means()
    for each in (metrics, scoring.metrics):
        scores |= each.compute(world)
        each.accuracy_rule.review()
    return scores


def outputs(
    session: Session, state: State, batches: Iterator[Batch], total: int | None, argument: str
) -> Iterator[Inferred]:
    """Send each batch through the model, whole or in the pieces that a plugin cuts."""
    call, progress, predicting = session.call, session.progress, state.split == "predict"
    infer = pieces.infer if "run_inference" in session.dispatch.replaced else _infer_whole
    title = "Predicting" if predicting else f"Validating {state.val_set or ''}".strip()
    done = 0
    spare: list[Batch] = []
    with progress.aside(title, total):
        while True:
            window = Window(list(islice(batches, 1)), session.objective.counter)
            if not session.peers.share(window, spare).batches:
                break
            if window.real:
                spare = window.batches
            else:  # This process has run out, and pads until the others have too.
                batches = iter(())
            state = evolve(state, {"batch_index": done})
            for each in infer(session, state, window):
                yield each
                if "on_batch_end" in session.dispatch.implemented:
                    output = detached(each.output, each.size.weight)
                    call.on_batch_end(each.state, each.batch, output)
            done += 1
            if done == _SUSPICIOUSLY_MANY and total is None and state.optimizers:
                hint = (
                    f"{argument} has given {done:,} batches. If it has no end, pass val_batches=."
                )
                state.print(hint, file=sys.stderr)
            if perf_counter() > progress.next_redraw:
                progress.show(done, session.meter.loss_to_show())
    if not done:
        raise empty(argument)


def _infer_whole(session: Session, state: State, window: Window) -> Iterator[Inferred]:
    """Send a window of one batch through the model, and yield it unless it is padding."""
    batch = session.call.transform_batch(state, to_device(window.batches[0], state.device))
    output = forward(session, state, batch, window)
    output = output if state.split == "predict" else checked_output(output, batch)
    own = session.scoring.output_for_metrics(state.model, batch, output)
    if window.real:
        yield Inferred(state, batch, output, window.sizes[0], own)
