"""The functions that need only some rows of the logits at a time.

Each is run as it is, on chunks of rows, so torch decides its values, dtypes and errors. A reader
returns None for arguments that it does not serve. The function then gets the whole logits.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit_speed.lazy_logits.chunks import Rows
from hookfit_speed.lazy_logits.recipe import Recipe, Step

RowsAlong = Callable[[int], Rows | None]  # Given the dimension that should hold the classes.


def read(
    function: Callable[..., Any],
    rows_along: RowsAlong,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The result of a call whose first argument is lazy, or None."""
    reader = READERS[function]
    try:
        _signature(reader).bind(function, rows_along, *args, **kwargs)
    except TypeError:  # Another form of the function, such as one with out=.
        return None
    return reader(function, rows_along, *args, **kwargs)


_signature = cache(inspect.signature)


def _class_loss(
    function: Callable[..., Tensor],
    rows_along: RowsAlong,
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    size_average: bool | None,
    reduce: bool | None,
    **options: Any,
) -> Tensor | None:
    """`cross_entropy` or `nll_loss` of class indices. torch passes on every option by name."""
    if type(target) is not Tensor or target.dtype != torch.int64 or target.device != logits.device:
        return None
    if (size_average, reduce) != (None, None) or reduction not in ("mean", "sum", "none"):
        return None
    rows = rows_along(1)
    if rows is None or rows.recipe.rows.shape != target.shape:
        return None
    if weight is not None and weight.requires_grad:
        return None
    options |= {"weight": None if weight is None else weight.clone(), "ignore_index": ignore_index}
    of_rows, scored = partial(function, reduction="none", **options), target != ignore_index
    of_block, others = _noting_best(rows.recipe, of_rows), [rows.recipe.rows, target]
    if reduction == "none":
        return rows.each(of_block, others, scored)
    loss = rows.total(of_block, others, scored)
    if reduction == "mean":
        count = (scored if weight is None else weight[target * scored] * scored).sum(
            dtype=loss.dtype
        )
        # Like torch, give NaN if nothing is scored, but gradients of 0.
        loss = (loss / count.masked_fill(count == 0, 1)).masked_fill(count == 0, torch.nan)
    no_logits = torch.empty(0, logits.shape[1], dtype=logits.dtype, device=logits.device)
    return loss.to(of_rows(no_logits, target.new_empty(0)).dtype)


def _noting_best(recipe: Recipe, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The loss of a block. While its logits are at hand, it may note what `argmax` will ask for."""
    best = None
    if recipe.call.weights.work.notes_best and recipe.rows.is_cpu:
        best = recipe.rows.new_full((len(recipe.source),), -1)
        recipe.call.best = _steps_that_rank(recipe), best

    def of_block(logits: Tensor, rows: Tensor, target: Tensor) -> Tensor:
        if best is not None:
            best[rows] = logits.argmax(-1)
        return loss(logits, target)

    return of_block


def _noted_best(recipe: Recipe) -> Tensor | None:
    if recipe.call.best is None:
        return None
    (noted, best), steps = recipe.call.best, _steps_that_rank(recipe)
    is_same = list(map(id, noted)) == list(map(id, steps))
    return best[recipe.rows] if is_same and (best[recipe.rows] >= 0).all() else None


def _steps_that_rank(recipe: Recipe) -> tuple[Step, ...]:
    """The steps without a last `.float()` of 16-bit logits, which keeps their order."""
    is_half = recipe.call.weights.dtype.itemsize == 2
    only_casts = all(step.operator is torch.ops.aten._to_copy.default for step in recipe.steps)
    is_widened = is_half and len(recipe.steps) == 1 and recipe.dtype == torch.float32
    return () if only_casts and is_widened else recipe.steps


def _over_classes(
    function: Callable[..., Tensor],
    rows_along: RowsAlong,
    logits: Tensor,
    dim: object,
    keepdim: bool = False,
) -> Tensor | None:
    """A reduction, such as `argmax` or `logsumexp`."""
    if type(dim) is not int or (rows := rows_along(dim)) is None:
        return None
    result = _noted_best(rows.recipe) if function in (torch.argmax, Tensor.argmax) else None
    if result is None:
        result = rows.each(lambda block: function(block, -1))
    return result.unsqueeze(dim) if keepdim else result


def _gather(
    function: Callable[..., Tensor], rows_along: RowsAlong, logits: Tensor, dim: int, index: Tensor
) -> Tensor | None:
    if type(dim) is not int or dim not in (-1, logits.ndim - 1) or type(index) is not Tensor:
        return None
    rows = rows_along(dim)
    if rows is None or index.shape[:-1] != logits.shape[:-1] or index.device != logits.device:
        return None
    if not (rows.recipe.steps or rows.has_graph) and index.shape[-1] == 1:
        return _picked(rows, index)
    return rows.each(lambda block, indices: block.gather(-1, indices), [index])


@torch.no_grad()
def _picked(rows: Rows, index: Tensor) -> Tensor:
    """One logit of each row needs only one row of the weight."""
    weights, classes = rows.recipe.call.weights, index.flatten()
    precise = torch.promote_types(weights.dtype, torch.float32)
    picked = weights.values().index_select(0, classes).to(precise)
    logits = (rows.recipe.hidden() * picked).sum(1)
    if weights.bias_values is not None:
        logits += weights.bias_values[classes]
    return logits.view(index.shape).to(weights.dtype)


READERS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.cross_entropy: _class_loss,
    F.nll_loss: _class_loss,
    torch.gather: _gather,
    Tensor.gather: _gather,
    **{
        getattr(owner, name): _over_classes
        for name in ("argmax", "argmin", "amax", "amin", "logsumexp", "sum", "mean")
        for owner in (torch, Tensor)
    },
}
