"""What validation measures beyond what training does, and on how many batches."""

from dataclasses import dataclass

from torch import nn

from hookfit.report.metrics import Metrics
from hookfit.values.errors import UsageError
from hookfit.values.output import Output
from hookfit.values.types import Batch, PredictFunction
from hookfit.values.world import World


@dataclass(frozen=True)
class Scoring:
    """The arguments `val_metrics`, `val_predict` and `val_batches`."""

    metrics: Metrics
    predict: PredictFunction | None
    batches: int | None

    def __post_init__(self) -> None:
        if self.predict is not None and not callable(self.predict):
            raise UsageError("val_predict= cannot be called. Pass a function (model, batch).")
        if self.predict is not None and not self.metrics.names:
            raise UsageError("val_predict= would be ignored: it feeds val_metrics=. Pass both.")

    def share(self, world: World) -> int | None:
        """The most batches of a set that this process reads, when they are dealt out in turn."""
        return None if self.batches is None else len(range(world.rank, self.batches, world.size))

    def output_for_metrics(self, model: nn.Module, batch: Batch, output: Output) -> Output:
        if self.predict is None:
            return output
        result = self.predict(model, batch)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                f"val_predict= returned a {type(result).__name__}. Return (prediction, target)."
            )
        return Output(output.loss, *result)
