"""The operators whose result is lazy too. These rules run below autograd, which needs none.

A rule returns the recipe of a new contiguous tensor, or None if the logits must be computed.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hookfit_speed.lazy_logits.recipe import LOGITS, Recipe, Step

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)


def deferred(
    operator: Any, logits: Tensor, recipe: Recipe, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Recipe | None:
    """The recipe for the result of an operator, of whose arguments only `logits` is lazy."""
    last = logits.ndim - 1
    if operator in _COPIES:
        return _copied(logits, recipe, kwargs)
    if operator in _SOFTMAXES and args[1] in (last, -1):
        return recipe.then(Step(operator, (LOGITS, -1, *args[2:]), {}))
    if operator is aten.index_select.default and args[1] not in (last, -1):
        return replace(recipe, rows=recipe.rows.index_select(args[1] % logits.ndim, args[2]))
    if operator is aten.index.Tensor and sum(map(_dimensions_indexed, args[1])) <= last:
        return replace(recipe, rows=operator(recipe.rows, args[1]))
    if _is_elementwise(operator) and _gives_contiguous(logits):
        return _elementwise(operator, logits, recipe, args, kwargs)
    return None


def _copied(logits: Tensor, recipe: Recipe, options: Mapping[str, Any]) -> Recipe | None:
    memory_format = options.get("memory_format") or torch.preserve_format
    is_contiguous = memory_format == torch.contiguous_format or (
        memory_format == torch.preserve_format and _gives_contiguous(logits)
    )
    stays = options.get("device") in (None, logits.device) and not options.get("pin_memory")
    dtype = options.get("dtype") or logits.dtype
    if not (is_contiguous and stays and dtype.is_floating_point):
        return None
    if dtype == logits.dtype:
        return recipe
    return recipe.then(Step(aten._to_copy.default, (LOGITS,), {"dtype": dtype}))


def _elementwise(
    operator: Any, logits: Tensor, recipe: Recipe, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Recipe | None:
    """The other operands must be constants: one number, or one for each class."""
    noted = []
    for arg in args:
        if arg is logits:
            noted.append(LOGITS)
        elif not isinstance(arg, Tensor):
            noted.append(arg)
        elif _is_same_for_each_row(arg, logits) and type(arg) is Tensor and not arg.requires_grad:
            noted.append(arg.flatten().clone() if arg.ndim else arg.clone())
        else:
            return None
    if any(isinstance(option, Tensor) for option in kwargs.values()):
        return None
    result = recipe.then(Step(operator, tuple(noted), kwargs))
    return result if result.dtype.is_floating_point else None


def _is_elementwise(operator: Any) -> bool:
    if torch.Tag.pointwise not in operator.tags:
        return False
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return not (is_random or operator._schema.is_mutable) and len(operator._schema.returns) == 1


def _is_same_for_each_row(operand: Tensor, logits: Tensor) -> bool:
    return operand.ndim <= logits.ndim and operand.shape[:-1].numel() == 1


def _gives_contiguous(logits: Tensor) -> bool:
    """torch lays a result out as its input is, which decides the views that it allows."""
    strides = [step for size, step in zip(logits.shape, logits.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def _dimensions_indexed(index: Tensor | None) -> int:
    is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
    return index.ndim if index is not None and is_mask else 1
