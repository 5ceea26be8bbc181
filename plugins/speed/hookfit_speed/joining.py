"""Joining what a module has given for the pieces of a batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from hookfit.toolkit import leaves, map_children


class CannotJoin(Exception):
    """The outputs differ in more than their rows."""


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def join_outputs(outputs: list[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """One output of the same types. `join` gets each tensor's parts, in the order of `leaves`."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return join(outputs)
    if _is_cache(first):
        return None
    columns: list[list[Any]] = [[] for _ in outputs]
    for output, children in zip(outputs, columns, strict=True):
        map_children(output, partial(_collect, children))
    is_container = isinstance(first, (list, tuple, Mapping)) or bool(columns[0])
    is_shared = is_container or all(output is first for output in outputs)
    if len(set(map(len, columns))) > 1 or not is_shared:
        raise CannotJoin
    by_place = zip(*columns, strict=True)
    return map_children(first, lambda _: join_outputs(list(next(by_place)), join))


def _is_cache(value: object) -> bool:
    """Transformers' models return their keys and values by default, and no loss reads those."""
    return hasattr(type(value), "get_seq_length")


def _collect(children: list[Any], child: Any) -> Any:
    children.append(child)
    return child
