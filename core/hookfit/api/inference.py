"""Using a model without training it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from hookfit.api.options import read_options
from hookfit.api.session import check_model, open_session
from hookfit.conventions.batching import Batcher
from hookfit.conventions.objective import Objective
from hookfit.conventions.predictions import concatenate
from hookfit.conventions.scoring import Scorer
from hookfit.data.iterables import iterate, length
from hookfit.engine.ending import end
from hookfit.engine.peers import gather_in_order
from hookfit.engine.run import link_of
from hookfit.engine.validation import infer, score, transform_sets, without_training
from hookfit.tensors.rng import Generators
from hookfit.tensors.trees import map_tensors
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
) -> dict[str, Any]:
    """Score a model as validation does. The arguments are those of `fit`, and `data` is like `val`.

    Each value is a float, except that a metric's matrix or curve comes back whole.
    The model's modes are left as they were. So are the random generators, by `no-trace`.

    Example:
        evaluate(model, test_loader, metrics={"acc": accuracy})  # {"loss": 0.08, "acc": 0.98}
    """
    check_model(model)
    given: dict[str, object] = {
        "loss": loss,
        "forward": forward,
        "weight": weight,
        "metrics": metrics,
    }
    given |= {"batch_size": batch_size, "plugins": plugins, "device": device, "progress": progress}
    options = read_options(given, "evaluate")
    batcher = Batcher(options["batch_size"], model.parameters())
    sets = batcher.named_sets(data, "data")
    batcher.check_used()
    objective = Objective(model, loss, forward, weight)
    scorer = Scorer(objective, metrics, val_metrics=None, val_predict=None)
    settings = {"batch_size": batch_size}
    scores: dict[str, Any] = {}

    def score_sets() -> None:
        scores.update(score(session, state, sets, "data"))

    with open_session(model, objective, scorer, options, "val", settings) as (session, state):
        sets = transform_sets(session, state, sets)
        in_eval_mode = partial(without_training, session, state, score_sets)
        session.dispatch.around("run_pause", state, in_eval_mode)
    end(link_of(state), None)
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
    check_model(model)
    given: dict[str, object] = {"forward": forward, "batch_size": batch_size, "plugins": plugins}
    options = read_options(given | {"device": device, "progress": progress}, "predict")
    batcher = Batcher(options["batch_size"], model.parameters())
    loader = batcher.batches(data, "data")
    batcher.check_used()
    objective = Objective(model, None, forward, None, predicting=True)
    scorer = Scorer(objective, metrics=None, val_metrics=None, val_predict=None)
    settings = {"batch_size": batch_size}
    parts: list[list[tuple[Tree, int]]] = []  # For each batch, its pieces and their samples.

    def collect() -> None:
        # Undo the seed that a loader draws as it starts, but not the model's own draws: a model
        # that samples should give other samples in the next call.
        with Generators(devices=[state.device]).kept():
            batches = iterate(loader)
        for done in infer(session, state, batches, length(loader), "data"):
            if not done.state.piece_index:
                parts.append([])
            parts[-1].append((map_tensors(done.output.prediction, _copy_to_cpu), done.size.samples))

    with open_session(model, objective, scorer, options, "predict", settings) as (session, state):
        loader = session.call.transform_data(state, loader)
        without_training(session, state, collect)
        in_order = [piece for batch in gather_in_order(state.world, parts) for piece in batch]
        by_piece, samples = zip(*in_order, strict=True)
        predictions = concatenate(list(by_piece), list(samples), pad_value)
    end(link_of(state), None)
    return predictions


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """Always a copy, because a model may write each batch's result into the same tensor."""
    if tensor.is_cpu and not tensor.requires_grad:
        return tensor.clone()
    return tensor.detach().to("cpu", copy=True)
