"""What the loop needs to know about a model's batches, loss and metrics.

The loop knows nothing else of them. `hookfit/conventions/` builds these from `fit`'s arguments.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from hookfit.report.terms import Term
from hookfit.values.output import Output
from hookfit.values.state import State
from hookfit.values.types import Batch, Number, Tree


class Size(NamedTuple):
    """How much a batch counts."""

    samples: int
    weight: Number  # How many items the loss is a mean over.
    scored: Number  # How many items a metric is a mean over. Class weights do not change this.
    is_guess: bool = False  # Whether `weight` is the samples, for want of anything better.


class Labels(Protocol):
    """How a model that computes its own loss uses its labels. That decides how many count.

    A causal language model shifts them, so that the first of each row is never scored. Only a
    forward pass shows whether it does. So the first window is weighed by a guess, and weighed again
    once a pass has been seen. A snapshot holds the finding as "label_use".
    """

    to_settle: bool  # Whether a pass has been seen that the other processes have not been told of.

    @property
    def finding(self) -> str | None:
        """What has been seen, such as "shifted", or None."""

    def adopt(self, findings: Sequence[str | None]) -> None:
        """Take the first finding of any process, or a snapshot's."""


class Objective(Protocol):
    """The arguments `loss`, `forward` and `weight`. The forward pass itself is `state.forward`."""

    given: dict[str, object]  # The caller's own function, under "loss=" or "forward=".
    modules: list[nn.Module]  # That function, if it is a module.
    size_of: Callable[[Batch], Size]
    has_own_weights: bool  # Whether the caller gave `weight=`.
    must_probe: bool  # Whether `probe` must be called before the next forward pass.
    # The engine sets this to ask a training pass for `Output.weight`, the number of items that its
    # loss is seen to be a mean over. Other passes always give that if they can.
    must_count: bool

    @property
    def labels(self) -> Labels: ...

    def probe(self, model: nn.Module, batch: Batch) -> None:
        """Find out about `labels` by an extra forward pass, which leaves no trace.

        It is needed under `loss=`, where the ordinary passes give the model no labels.
        """

    def with_scalar_loss(self, result: Tree, batch: Batch) -> Output:
        """What `run_forward` gave, with its loss reduced. It is an error if there is no loss."""

    def zeroed_backward(
        self, loss: Tensor, weight: Number, is_wrapped: bool
    ) -> AbstractContextManager[None]:
        """A context in which `loss` gives gradients of 0, and never NaN, if `weight` is 0.

        Args:
            is_wrapped: Whether a plugin wraps `run_forward`, and so may have changed the loss.
        """


class Scorer(Protocol):
    """The arguments `metrics`, `val_metrics` and `val_predict`."""

    needs_predictions: bool  # Whether `measure` reads a training batch's prediction.

    def without_prediction(self, output: Output) -> Output:
        """Let go of the logits, which may be large, before the backward pass needs the memory."""

    def measure(self, output: Output, size: Size) -> list[Term]:
        """What a training batch adds to the running means: its loss, its logs and its metrics."""

    def review(self) -> None:
        """Warn if the batches so far cast doubt on how a metric has read them."""

    def start_set(self, state: State) -> None:
        """Begin to score a validation set."""

    def output_for_metrics(self, model: nn.Module, batch: Batch, output: Output) -> Output:
        """The output that `val_metrics` get. With `val_predict`, this runs the model again."""

    def score(self, output: Output, for_metrics: Output, size: Size) -> list[Term]:
        """What a validation batch adds to the set's means."""

    def end_set(self, state: State, means: dict[str, float]) -> dict[str, object]:
        """The set's means, with what is computed over the whole set. Every process must call this.

        A matrix or a curve is among them as it is.
        """
