"""A batch's forward pass. The first one also shows how the model uses its labels."""

from hookfit.compute.window import Window
from hookfit.engine.run import Session
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch


def forward(session: Session, state: State, batch: Batch, window: Window) -> Output:
    """Call the `run_forward` hooks. In a run's first step, `window` may get other weights."""
    objective = session.objective
    if objective.must_probe:
        objective.probe(session.model, batch)
    output = session.call.run_forward(state, session.model, batch)
    if objective.labels.to_settle:
        objective.labels.adopt(state.world.gather(objective.labels.finding))
        if not objective.has_own_weights:
            real = window.batches[: window.real]
            again = session.peers.share(Window(real, objective.counter), window.batches)
            window.sizes, window.weight = again.sizes, again.weight
    return output
