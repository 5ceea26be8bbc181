"""Using a model without training it."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from hookfit.compute.objective import Objective
from hookfit.compute.peers import gather_in_order
from hookfit.data.batching import Batcher, iterate, length
from hookfit.engine.arguments import check_callables, optional_count
from hookfit.engine.options import Options
from hookfit.engine.session import close, open_session
from hookfit.engine.validation import outputs, score, transform_sets, without_training
from hookfit.report.predictions import concatenate
from hookfit.tensors import rng
from hookfit.tensors.trees import map_tensors
from hookfit.values.state import State
from hookfit.values.types import (
    Data,
    DeviceLike,
    ForwardFunction,
    LossFunction,
    MetricsLike,
    Plugins,
    Tree,
    WeightFunction,
)


def evaluate(
    model: nn.Module,
    data: Data | Mapping[str, Data],
    *,
    loss: LossFunction | None = None,
    forward: ForwardFunction | None = None,
    weight: WeightFunction | None = None,
    metrics: MetricsLike | None = None,
    batch_size: int | None = None,
    plugins: Plugins = (),
    device: DeviceLike | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Score a model as validation does. The arguments are those of `fit`, and `data` is like `val`.

    The model's modes and the random number generators are left as they were.

    Example:
        evaluate(model, test_loader, metrics={"acc": accuracy})  # {"loss": 0.08, "acc": 0.98}
    """
    check_callables(model, loss, forward, weight)
    batcher = Batcher(optional_count("batch_size", batch_size), model.parameters())
    given = batcher.named_sets(data, "data")
    batcher.check_used()
    objective = Objective(model, loss, forward, weight)
    options = Options(metrics=metrics, plugins=plugins, device=device, progress=progress)
    settings = {"batch_size": batch_size}
    scores: dict[str, float] = {}
    with open_session(model, objective, options, "val", settings) as (session, state):
        sets = transform_sets(session, state, given)
        devices = rng.devices_of(state.device, [model])
        generators = rng.data_generators([*given.values(), *sets.values()])
        with rng.forked(devices, generators):
            without_training(
                session, state, lambda state: scores.update(score(session, state, sets, "data"))
            )
    close(session.life, None)
    return scores


def predict(
    model: nn.Module,
    data: Data,
    *,
    forward: Callable[..., object] | None = None,
    batch_size: int | None = None,
    plugins: Plugins = (),
    device: DeviceLike | None = None,
    progress: bool = True,
    pad_value: float = -100,
) -> Tree:
    """The model's predictions for all of `data`, concatenated, on the CPU.

    Batches may be `x` or `(x,)` as well as those that `fit` reads. `forward` returns the
    prediction, or an `Output` that holds it. Tuples and mappings are concatenated part by part.
    Tensors of unequal length are padded at the end with `pad_value`, or with 0 if their dtype
    cannot hold that.

    Example:
        classes = predict(model, images, batch_size=256).argmax(1)
    """
    check_callables(model, None, forward, None)
    batcher = Batcher(optional_count("batch_size", batch_size), model.parameters())
    given = batcher.batches(data, "data")
    batcher.check_used()
    objective = Objective(model, None, forward, None, predicting=True)
    options = Options(metrics=None, plugins=plugins, device=device, progress=progress)
    settings = {"batch_size": batch_size}
    parts: list[list[tuple[Tree, int]]] = []  # For each batch, its pieces and their samples.

    def collect(state: State) -> None:
        # Undo the seed that a loader draws as it starts, but not the model's own draws: a model
        # that samples should give other samples in the next call.
        with rng.forked((state.device,)):
            batches = iterate(prepared)
        for each in outputs(session, state, batches, length(prepared), "data"):
            if not each.state.piece_index:
                parts.append([])
            parts[-1].append((map_tensors(each.output.prediction, _copy_to_cpu), each.size.samples))

    with open_session(model, objective, options, "predict", settings) as (session, state):
        prepared = session.call.transform_data(state, given)
        without_training(session, state, collect)
        in_order = [piece for batch in gather_in_order(state.world, parts) for piece in batch]
        by_piece, samples = zip(*in_order, strict=True)
        predictions = concatenate(list(by_piece), list(samples), pad_value)
    close(session.life, None)
    return predictions


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """Always a copy, because a model may write each batch's result into the same tensor."""
    return tensor.detach().to("cpu", copy=True)
