"""Passes without training: validation, and the work of `evaluate` and `predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from time import perf_counter
from typing import Any

import torch

from hookfit.engine.records import emit
from hookfit.engine.run import Run
from hookfit.parts import rng
from hookfit.parts.batches import checked_output, detached
from hookfit.parts.data import empty, length
from hookfit.parts.means import Means, measure
from hookfit.parts.modes import remember_modes
from hookfit.parts.sizes import Size
from hookfit.parts.trees import to_device
from hookfit.parts.windows import Window
from hookfit.values.output import Output
from hookfit.values.state import State, evolve

Sets = Mapping[str | None, Iterable[Any]]


def validate(state: State, kind: str, values: Mapping[str, float]) -> State:
    """Score every validation set, and emit one record of that and of `values`."""
    run: Run = state._run

    def work(validating: State) -> None:
        scores = {f"val/{key}": value for key, value in score(validating, run.val, "val").items()}
        emit(state, kind, {**values, **scores})

    began = perf_counter()
    shared = [] if run.feed is None else [run.feed.given, run.feed.data]
    with rng.forked(
        state.device, rng.data_generators([*shared, *run.val_given, *run.val.values()])
    ):
        without_training(evolve(state, split="val"), work)
    run.validating_s += perf_counter() - began
    return run.state


def without_training(state: State, work: Callable[[State], None]) -> None:
    """Do `work` inside `run_validation`, in eval mode and without gradients."""
    run: Run = state._run
    roots = [run.model, state.model, *state.modules.values(), *run.objective.modules]
    restore_modes = remember_modes(roots)
    run.inside_validation = work
    try:
        for root in roots:
            root.eval()
        # Not inference_mode: what a model caches under it cannot be trained with afterwards.
        with torch.no_grad():
            run.call.run_validation(state)
    finally:
        del run.inside_validation
        restore_modes()


def transformed(state: State, sets: Sets) -> dict[str | None, Iterable[Any]]:
    transform = state._run.call.transform_data
    return {
        name: transform(evolve(state, val_set=name), data) if transform else data
        for name, data in sets.items()
    }


def score(state: State, sets: Sets, argument: str) -> dict[str, float]:
    run: Run = state._run
    scores = {}
    for name, data in sets.items():
        run.val_means = means = Means()
        run.metrics.reset(run.world, state.device)
        label = argument if name is None else f"{argument}[{name!r}]"
        for output, size in outputs(evolve(state, val_set=name), iter(data), length(data), label):
            means.add(measure(output, size, run.metrics))
            run.metrics.update(output)
        run.val_means = None
        for key, value in (means.read(run.world) | run.metrics.compute()).items():
            scores[key if name is None else f"{name}/{key}"] = value
    return scores


def outputs(
    state: State, batches: Iterator[Any], total: int | None, argument: str
) -> Iterator[tuple[Output, Size]]:
    """Send each batch through the model. `argument` names the data in errors."""
    run: Run = state._run
    call, predicting = run.call, state.split == "predict"
    title = "Predicting" if predicting else f"Validating {state.val_set or ''}".strip()
    done = 0
    spare: list[Any] = []
    with run.progress.aside(title, total):
        while True:
            window = Window(list(islice(batches, 1)), run.objective)
            if run.world.size > 1:
                run.lockstep.share(window, spare)
            if not window.batches:
                break
            if window.real:
                spare = window.batches
            else:
                batches = iter(())
            state = evolve(state, batch_index=done)
            batch = to_device(window.batches[0], state.device)
            if call.transform_batch:
                batch = call.transform_batch(state, batch)
            output = call.run_forward(state, run.model, batch)
            output = output if predicting else checked_output(output, batch)
            if window.real:
                yield output, window.sizes[0]
                if call.on_batch_end:
                    call.on_batch_end(state, batch, detached(output, window.sizes[0][1]))
            done += 1
            if perf_counter() > run.progress.due:
                run.progress.show(done, run.val_means)
    if not done:
        raise empty(argument)
