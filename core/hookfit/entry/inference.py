"""Using a model without training it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hookfit.engine.lifecycle import finish, opening
from hookfit.engine.validation import outputs, score, transformed, without_training
from hookfit.parts import rng
from hookfit.parts.arguments import check_callables, whole_number
from hookfit.parts.batches import Objective
from hookfit.parts.data import Batcher, length
from hookfit.parts.predictions import concatenate
from hookfit.parts.trees import map_tensors
from hookfit.parts.windows import gather_in_order
from hookfit.values.state import State


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    loss: Callable[..., Any] | None = None,
    forward: Callable[..., Any] | None = None,
    weight: Callable[[Any], Any] | None = None,
    metrics: Any = None,
    batch_size: int | None = None,
    plugins: Any = (),
    device: Any = None,
    progress: bool = True,
) -> dict[str, float]:
    """Score a model as validation does. The arguments are those of `fit`, and `data` is like `val`.

    The model's modes and the random number generators are left as they were.

    Example:
        evaluate(model, test_loader, metrics={"acc": accuracy})  # {"loss": 0.08, "acc": 0.98}
    """
    check_callables(model, loss, forward, weight)
    batcher = Batcher(whole_number("batch_size", batch_size), model)
    given = batcher.named_sets(data, "data")
    batcher.check_used()
    scores: dict[str, float] = {}
    with opening(
        model,
        Objective(model, loss, forward, weight),
        batcher,
        metrics=metrics,
        plugins=plugins,
        device=device,
        progress=progress,
        split="val",
        settings={"batch_size": batch_size},
    ) as state:
        sets = transformed(state, given)
        with rng.forked(state.device, rng.data_generators([*given.values(), *sets.values()])):
            without_training(state, lambda state: scores.update(score(state, sets, "data")))
    finish(state)
    return scores


def predict(
    model: nn.Module,
    data: Any,
    *,
    forward: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    plugins: Any = (),
    device: Any = None,
    progress: bool = True,
) -> Any:
    """The model's predictions for all of `data`, concatenated, on the CPU.

    Batches may be `x` or `(x,)` as well as those that `fit` reads. `forward` returns the
    prediction, or an `Output` that holds it. Tuples and mappings are concatenated part by part.

    Example:
        classes = predict(model, images, batch_size=256).argmax(1)
    """
    check_callables(model, None, forward, None)
    batcher = Batcher(whole_number("batch_size", batch_size), model)
    given = batcher.batches(data, "data")
    batcher.check_used()
    parts: list[Any] = []

    def work(state: State) -> None:
        # A loader draws a seed as it starts. The model's own draws stay random from call to call.
        with rng.forked(state.device):
            batches = iter(prepared)
        for output, _ in outputs(state, batches, length(prepared), "data"):
            parts.append(map_tensors(output.prediction, _kept))

    with opening(
        model,
        Objective(model, None, forward, None, predicting=True),
        batcher,
        metrics=None,
        plugins=plugins,
        device=device,
        progress=progress,
        split="predict",
        settings={"batch_size": batch_size},
    ) as state:
        prepared = transformed(state, {None: given})[None]
        without_training(state, work)
        predictions = concatenate(gather_in_order(state.world, parts))
    finish(state)
    return predictions


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)  # A model may write into one buffer every time.
