"""Passes without training: validation, and the work of `evaluate` and `predict`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import torch

from hookfit.data.iterables import empty_error, iterate, length
from hookfit.engine.batch import Inferred, detached, infer_batch
from hookfit.engine.peers import Lockstep
from hookfit.engine.pieces import infer_in_pieces
from hookfit.engine.records import Kind, emit_record
from hookfit.engine.run import Run, Session
from hookfit.engine.shared_failure import SharedFailure
from hookfit.engine.window import Window, make_window
from hookfit.tensors.modes import HasModes, eval_mode
from hookfit.values.state import State, evolve
from hookfit.values.types import Batch, Batches, NamedSets, Tree
from hookfit.values.world import World

_SUSPICIOUSLY_MANY = 10_000


def validate(run: Run, state: State, kind: Kind, values: Mapping[str, float]) -> State:
    """Score every validation set, and emit one record with those scores and `values`.

    From the outside in: `run_pause` hooks, eval mode, `run_validation` hooks, scores and record.
    """
    validating = replace(state, split="val")
    scores: dict[str, float] = {}
    failure = SharedFailure(state.world)
    world, session = state.world, run
    if world.size > 1:
        world = failure.world
        session = replace(run, peers=Lockstep(world, state.device))

    def score_and_record() -> None:
        found = score(session, validating, run.val, "val", world)
        failure.check_others()
        scores.update({key: value for key, value in found.items() if type(value) is float})
        emit_record(run, state, kind, {**values, **{f"val/{k}": v for k, v in scores.items()}})

    def in_eval_mode() -> None:
        without_training(run, validating, score_and_record, run.updater.with_modes)

    try:
        with run.meter.validating():
            run.dispatch.around("run_pause", validating, in_eval_mode)
    except BaseException as error:
        if not scores:  # Scoring failed. No plugin has seen the record, so a resume can make it.
            last_good = replace(state, in_epoch=True) if kind == "epoch" else state
            run.life.fall_back_to(last_good, owes_validation=kind == "val")
            failure.tell_others(error)
            run.life.all_have_failed = failure.is_known_to_all
        raise
    return run.life.latest


def without_training(
    session: Session, state: State, work: Callable[[], None], optimizers: Sequence[HasModes] = ()
) -> None:
    """Do `work` inside the `run_validation` hooks, in eval mode and without gradients."""
    modules = [session.model, state.model, *state.modules.values(), *session.objective.modules]
    # Not inference_mode: tensors that a model caches under it cannot be used in training.
    with eval_mode(modules, optimizers), torch.no_grad():
        session.dispatch.around("run_validation", state, work)


def transform_sets(session: Session, state: State, sets: NamedSets) -> NamedSets:
    transform = session.call.transform_data
    return {name: transform(replace(state, val_set=name), data) for name, data in sets.items()}


def score(
    session: Session, state: State, sets: NamedSets, argument: str, world: World | None = None
) -> dict[str, Tree]:
    """The loss and metrics of each set.

    Args:
        argument: The name of the data in error messages.
        world: Joins the processes' scores, in place of `state.world`.
    """
    scores = {}
    for name, data in sets.items():
        label = argument if name is None else f"{argument}[{name!r}]"
        of_set = replace(state, val_set=name)
        for key, value in _score_set(session, of_set, data, label, world or state.world).items():
            scores[key if name is None else f"{name}/{key}"] = value
    return scores


def _score_set(
    session: Session, state: State, data: Batches, argument: str, world: World
) -> dict[str, Tree]:
    scorer, for_scorer = session.scorer, replace(state, world=world)
    limit = None
    if session.val_batches is not None:  # They are dealt out to the processes in turn.
        limit = len(range(world.rank, session.val_batches, world.size))
    total = min((count for count in (limit, length(data)) if count is not None), default=None)
    scorer.start_set(for_scorer)
    with session.meter.scoring_set() as means:
        for done in infer(session, state, islice(iterate(data), limit), total, argument):
            means.add(scorer.score(done.output, done.for_metrics, done.size))
    return scorer.end_set(for_scorer, means.joined(world).means())


def infer(
    session: Session, state: State, batches: Iterator[Batch], total: int | None, argument: str
) -> Iterator[Inferred]:
    """Send each batch through the model, whole or in the pieces that a plugin cuts."""
    progress, predicting = session.progress, state.split == "predict"
    title = "Predicting" if predicting else f"Validating {state.val_set or ''}".strip()
    count = 0
    with progress.aside(title, total):
        for count, window in enumerate(_windows(session, batches), 1):
            state = evolve(state, {"batch_index": count - 1})
            for done in _infer_window(session, state, window):
                yield done
                if "on_batch_end" in session.dispatch.implemented:
                    output = detached(done.output, done.size.weight)
                    session.call.on_batch_end(done.state, done.batch, output)
            if count == _SUSPICIOUSLY_MANY and total is None and state.optimizers:
                hint = f"{argument} has given {count:,} batches."
                state.print(f"{hint} If it has no end, pass val_batches=.", file=sys.stderr)
            if progress.is_due():
                progress.show(count, session.meter.loss_to_show())
    if not count:
        raise empty_error(argument)


def _windows(session: Session, batches: Iterator[Batch]) -> Iterator[Window]:
    """A window for each batch. A process that has run out gets padding until all others have."""
    for_padding: list[Batch] = []
    while True:
        window = make_window(list(islice(batches, 1)), session.objective.size_of)
        if not session.peers.total_and_pad(window, for_padding).batches:
            return
        if window.real:
            for_padding = window.batches
        else:
            batches = iter(())  # A loader may start again if it is asked once more.
        yield window


def _infer_window(session: Session, state: State, window: Window) -> Iterator[Inferred]:
    if "run_inference" in session.dispatch.replaced:
        yield from infer_in_pieces(session, state, window)
        return
    done = infer_batch(session, state, window)
    if window.real:
        yield done
