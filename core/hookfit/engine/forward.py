"""A batch's forward pass. The first one also shows how the model uses its labels."""

from typing import NamedTuple

from hookfit.compute.counting import Size
from hookfit.compute.window import Window
from hookfit.engine.run import Session
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch


class Inferred(NamedTuple):
    """A batch, or a piece of one, that has gone through the model outside training."""

    state: State
    batch: Batch
    output: Output
    size: Size
    for_metrics: Output  # The output that `val_metrics` get.


def forward(session: Session, state: State, batch: Batch, window: Window) -> Output:
    """Call the `run_forward` hooks. In a run's first step, `window` may get other weights."""
    output = probe_and_forward(session, state, batch)
    if session.objective.labels.to_settle:
        settle_labels(session, state, window)
    return output


def probe_and_forward(session: Session, state: State, batch: Batch) -> Output:
    """The part of `forward` that needs no other process."""
    if session.objective.must_probe:
        session.objective.probe(session.model, batch)
    return session.call.run_forward(state, session.model, batch)


def settle_labels(session: Session, state: State, window: Window) -> None:
    """Agree with the other processes on how labels are used, and weigh the window again."""
    objective = session.objective
    objective.labels.adopt(state.world.gather(objective.labels.finding))
    if not objective.has_own_weights:
        real = window.batches[: window.real]
        again = session.peers.share(Window(real, objective.counter), window.batches)
        window.sizes, window.weight = again.sizes, again.weight
