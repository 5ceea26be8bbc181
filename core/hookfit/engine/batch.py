"""The path of one batch through the model. Whole batches, pieces and closures all take it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hookfit.engine.contracts import Size
from hookfit.engine.run import Run, Session
from hookfit.engine.window import Window, make_window
from hookfit.tensors.trees import map_tensors, to_device
from hookfit.values.errors import UsageError
from hookfit.values.output import Output, Share
from hookfit.values.state import State
from hookfit.values.types import Batch, Number, Tree

# Called after the forward pass and after the work that follows it, while batches run in pieces.
# It raises if another process has run out of memory since the last call.
MeetOthers = Callable[[], None] | None


def prepare(session: Session, state: State, batch: Batch) -> Batch:
    return session.call.transform_batch(state, to_device(batch, state.device))


def train_on_batch(
    run: Run,
    state: State,
    batch: Batch,
    window: Window,
    index: int,
    is_measured: bool,
    meet_others: MeetOthers = None,
) -> Tensor:
    """Add a prepared batch's gradients, and return its share of the step's loss.

    Args:
        index: The batch's place in the window.
        is_measured: Whether the means and `on_batch_end` get the batch. They get no padding, and
            no batch for a second time.
    """
    output = _forward(run, state, batch, window, meet_others)
    if not run.keeps_predictions:
        output = run.scorer.without_prediction(output)
    loss = _backward(run, state, output, window, index)
    size = window.sizes[index]
    terms = run.scorer.measure(output, size) if is_measured else []
    if meet_others:
        meet_others()
    run.step_values.measured += terms
    if is_measured and "on_batch_end" in run.dispatch.implemented:
        output, loss = detached(output, size.weight), loss.detach()  # This frees the graph.
        run.call.on_batch_end(state, batch, output)
    return loss


class Inferred(NamedTuple):
    """A batch, or a piece of one, that has gone through the model outside training."""

    state: State
    batch: Batch
    output: Output
    size: Size
    for_metrics: Output  # The output that `val_metrics` get.


def infer_batch(
    session: Session, state: State, window: Window, meet_others: MeetOthers = None
) -> Inferred:
    """Send the window's first batch through the model."""
    batch = prepare(session, state, window.batches[0])
    output = _forward(session, state, batch, window, meet_others)
    for_metrics = session.scorer.output_for_metrics(state.model, batch, output)
    if meet_others:
        meet_others()
    return Inferred(state, batch, output, window.sizes[0], for_metrics)


def _forward(
    session: Session, state: State, batch: Batch, window: Window, meet_others: MeetOthers
) -> Output:
    objective = session.objective
    if objective.must_probe:
        objective.probe(session.model, batch)
    output: Output = session.call.run_forward(state, session.model, batch)
    if meet_others:
        meet_others()
    if objective.labels.to_settle:
        _settle_labels(session, state, window)
    return output if state.split == "predict" else objective.with_scalar_loss(output, batch)


def _settle_labels(session: Session, state: State, window: Window) -> None:
    """The first forward pass has shown which labels count, so weigh the window again."""
    objective = session.objective
    objective.labels.adopt(state.world.gather(objective.labels.finding))
    if not objective.has_own_weights:
        again = make_window(window.batches[: window.real], objective.size_of)
        again = session.peers.total_and_pad(again, window.batches)
        window.sizes, window.weight = again.sizes, again.weight


def _backward(run: Run, state: State, output: Output, window: Window, index: int) -> Tensor:
    """Scale the loss to the batch's share of the window, backpropagate it and return it."""
    loss, weight = output.loss, window.sizes[index].weight
    assert loss is not None
    if not loss.requires_grad:
        raise UsageError(
            f"The loss of step {state.step} has no gradient, so nothing would be trained. In loss= "
            "or forward=, look for .detach(), .item() or argmax; around fit, for torch.no_grad()."
        )
    if window.processes > 1 or len(window.batches) > 1:
        run.call.on_split_loss(state, output, _share(run, state, window, index))
        loss = _scaled(loss, output.reduction, weight, window)
    if type(weight) is Tensor or not weight:  # The weight is 0, or may be.
        is_wrapped = "run_forward" in run.dispatch.implemented
        with run.objective.zeroed_backward(loss, weight, is_wrapped):
            run.call.run_backward(state, loss)
    else:
        run.call.run_backward(state, loss)
    return loss


def _share(run: Run, state: State, window: Window, index: int) -> Share:
    cursor = run.cursor
    ends_epoch = state.in_epoch and cursor.position + window.fetched == cursor.batches_per_epoch
    samples, weight, scored = window.sizes[index]
    return Share(index, samples, weight, scored, run.objective.guesses_weights, ends_epoch)


def _scaled(loss: Tensor, reduction: str, weight: Number, window: Window) -> Tensor:
    if not isinstance(weight, Tensor) and not weight:
        return loss
    # Processes average their gradients, so each multiplies its share by their number.
    factor: Number = window.processes
    if reduction == "mean":
        factor = weight * window.processes / window.weight
    if isinstance(factor, Tensor):
        return loss * factor.nan_to_num().to(loss.dtype)
    return loss if factor == 1 else loss * factor


def detached(output: Output, weight: Number) -> Output:
    """The output without its autograd graph, and with its batch's weight."""

    def detach(value: Tree) -> Tree:
        return map_tensors(
            value, lambda tensor: tensor.detach() if tensor.requires_grad else tensor
        )

    loss, prediction, target = map(detach, (output.loss, output.prediction, output.target))
    logs = output.logs and detach(dict(output.logs))
    return Output(loss, prediction, target, logs, output.reduction, output.class_dim, weight)
