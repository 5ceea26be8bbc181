"""What a forward pass gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True, init=False, eq=False)
class Output:
    """The result of `forward(model, batch)`.

    Attributes:
        loss: What to minimise. None for a batch without a target.
        prediction: The model's answer, for metrics, `predict` and plugins.
        target: What the prediction is compared with.
        logs: Named parts of the loss, reduced as the loss is. They appear as `train/<name>`.
        reduction: "mean", or "sum" for a loss that is summed over the batch. A sum keeps its
            gradient and is reported per item.
        class_dim: The dimension of `prediction` that holds the classes, where it is known.
        weight: How many items the loss stands for. The engine sets it, for `on_batch_end`.

    Example:
        def forward(model, batch):
            rebuilt, kl = model(batch)
            error = F.mse_loss(rebuilt, batch, reduction="sum")
            return Output(error + kl, logs={"error": error, "kl": kl}, reduction="sum")
    """

    loss: Tensor | None
    prediction: Any
    target: Any
    logs: Mapping[str, Any]
    reduction: Literal["mean", "sum"]
    class_dim: int | None
    weight: Tensor | float | None

    def __init__(
        self,
        loss: Tensor | None = None,
        prediction: Any = None,
        target: Any = None,
        logs: Mapping[str, Any] | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        class_dim: int | None = None,
        weight: Tensor | float | None = None,
    ) -> None:
        # This runs for every batch, and is faster than a frozen dataclass's generated __init__.
        fields = self.__dict__
        fields["loss"] = loss
        fields["prediction"] = prediction
        fields["target"] = target
        fields["logs"] = logs or {}
        fields["reduction"] = reduction
        fields["class_dim"] = class_dim
        fields["weight"] = weight

    def replace(self, **changes: Any) -> "Output":
        """A copy with some fields changed: `output.replace(loss=output.loss + penalty)`."""
        return Output(**{**self.__dict__, **changes})


class Share(NamedTuple):
    """How much a batch counts in a step that has several batches. `on_split_loss` gets it.

    A count is a tensor where reading it would make the host wait for the device.

    Attributes:
        place: The batch's place among this process's batches of the step, from 0.
        samples: Its samples. A batch that only keeps the processes in step has none.
        weight: How many items its loss is taken to be a mean over.
        scored: How many of its targets count. Unlike `weight`, this ignores class weights.
        is_guess: Whether batches are weighed by their samples, for want of anything better.
        ends_epoch: Whether the step is known to be its epoch's last.
    """

    place: int
    samples: int
    weight: Tensor | float
    scored: Tensor | float
    is_guess: bool
    ends_epoch: bool
