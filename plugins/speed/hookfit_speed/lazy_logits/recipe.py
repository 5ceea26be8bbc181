"""How the values of lazy logits are computed: a head's product, and then some steps on each row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit_speed.lazy_logits.weights import Weights

LOGITS = object()  # Stands for the logits among the arguments of a step.


class Step(NamedTuple):
    """An operator that treats each row by itself, such as a scaling, a cast or a softmax."""

    operator: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.operator(
            *(logits if arg is LOGITS else arg for arg in self.args), **self.kwargs
        )


@dataclass(eq=False)
class Call:
    """One call of a head.

    Attributes:
        is_watched: Whether anyone has asked for the gradient of its logits.
        best: The steps that a loss has seen, and after them each row's best class, or else -1.
    """

    weights: Weights
    is_watched: bool = False
    best: tuple[tuple[Step, ...], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Recipe:
    """Logits whose classes are the last dimension.

    Attributes:
        source: A copy of the head's input, with its graph, and with two dimensions.
        rows: For each position, its row of `source`.
        classes: The size of the last dimension, after all steps. Likewise `dtype`.
    """

    call: Call
    source: Tensor
    rows: Tensor
    classes: int
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Recipe":
        """This recipe with one more step. It raises if torch refuses the step."""
        no_rows = torch.empty(0, self.classes, dtype=self.dtype, device=self.rows.device)
        with self.without_autocast():
            result = step(no_rows)
        steps = (*self.steps, step)
        return replace(self, steps=steps, classes=result.shape[-1], dtype=result.dtype)

    def hidden(self) -> Tensor:
        """The head's input at each position, flattened."""
        return self.source.index_select(0, self.rows.flatten())

    def finish(self, product: Tensor) -> Tensor:
        """Apply the steps to some rows of the head's product."""
        with self.without_autocast():
            for step in self.steps:
                product = step(product)
        return product

    def compute(self, hidden: Tensor | None = None, with_graph: bool = False) -> Tensor:
        """The logits, with a row for each position or else for each row of `hidden`."""
        weights = self.call.weights
        weight, bias = weights.values(), weights.bias_values
        with torch.set_grad_enabled(with_graph), self.without_autocast():
            hidden = self.hidden() if hidden is None else hidden
            weights.count(len(hidden))
            if with_graph:
                weight, bias = _linked(weight, weights.weight), _linked(bias, weights.bias)
            return self.finish(F.linear(hidden, weight, bias))

    def without_autocast(self) -> torch.autocast:
        """Autocast had its say when each step was noted, and its casts are among the steps."""
        return torch.autocast(self.rows.device.type, enabled=False)


def _linked(values: Any, source: Tensor | None) -> Any:
    """`values`, with a gradient that goes to `source`."""
    return values if source is None else values + (source - source.detach()).to(values.dtype)
