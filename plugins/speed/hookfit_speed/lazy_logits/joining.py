"""One lazy tensor from those that a head has given for several groups of rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hookfit_speed.lazy_logits.recipe import Recipe, Step
from hookfit_speed.lazy_logits.tensor import Lazy, lazy_product


def join_lazily(parts: Sequence[Tensor], join: Callable[[list[Tensor]], Tensor]) -> Tensor | None:
    """Lazy logits of the joined hidden states, or None unless all parts are lazy in the same way.

    Args:
        join: Pads and joins tensors that are shaped as the parts are, but for the last dimension.
    """
    found = [part.rows(-1) if isinstance(part, Lazy) else None for part in parts]
    groups = [rows for rows in found if rows is not None]
    if len(groups) < len(parts) or len({rows.has_graph for rows in groups}) != 1:
        return None
    first = groups[0].recipe
    if not all(_are_alike(first, rows.recipe) for rows in groups[1:]):
        return None
    with torch.set_grad_enabled(groups[0].has_graph):
        hidden = join(
            [rows.recipe.hidden().unflatten(0, rows.recipe.rows.shape) for rows in groups]
        )
        return first.finish(lazy_product(hidden, first.call.weights))


def _are_alike(first: Recipe, second: Recipe) -> bool:
    if first.call.weights is not second.call.weights or len(first.steps) != len(second.steps):
        return False
    return all(map(_is_same_step, first.steps, second.steps))


def _is_same_step(first: Step, second: Step) -> bool:
    if (first.operator, first.kwargs) != (second.operator, second.kwargs):
        return False
    return len(first.args) == len(second.args) and all(map(_is_equal, first.args, second.args))


def _is_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.is_cpu and second.is_cpu and torch.equal(first, second)  # Never a wait.
    return type(first) is type(second) and first == second
