"""Reading from the autograd graph what a loss is a mean over.

The walk starts at the loss and follows sums, means and scaling. It stops at the first other
operation. It only collects numbers: nothing here waits for the device.
"""

import math
import re
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hookfit.values.types import Number

Node = Any  # An autograd node. Its `_saved_*` attributes hold what the backward pass needs.

_MOST_NODES = 2000
_SUM, _MEAN = 2, 1  # The values of a loss node's `_saved_reduction`.
_ADDS = {"Add", "Sub", "Rsub", "Stack", "Cat", "Where"}
_SUMS = {"Sum", "Nansum"}
_INNER_PRODUCTS = {"Dot", "Trace", "Mm", "Mv", "Bmm"}
_KEEPS_SCALE = {
    *("Alias", "Clone", "Neg", "ToCopy", "NanToNum", "MaskedFill", "Expand", "Select", "Unbind"),
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute"),
}
_REDUCES = {*_SUMS, "Mean", "Var", "Std", "Max", "Min", "Amax", "Median", "LinalgVectorNorm"}
_LOOKS_UP = {"Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather"}


class Part(NamedTuple):
    """One of the terms that add up to the loss.

    Attributes:
        kind: A "mean" over so many `items`; a "sum" over the items; "nonlinear" in the items, as
            the square root of a mean is; a "constant" for any batch, as weight decay is; or
            "hidden" in a compiled or custom backward function or in weights for each item.
        factor: What the term is multiplied by.
        by_sample: Whether it is averaged, last of all, over as many values as there are samples.
    """

    kind: Literal["mean", "sum", "nonlinear", "constant", "hidden"]
    items: Number = 1
    factor: Number = 1
    by_sample: bool = False


class _Path(NamedTuple):
    """What lies between the loss and a node."""

    samples: int
    items: Number | None = None
    factor: Number = 1
    summed: bool = False
    by_sample: bool = False

    def divided(self, count: Number) -> "_Path":
        items = count if self.items is None else self.items * count
        by_sample = self.by_sample or (not isinstance(items, Tensor) and items == self.samples)
        return self._replace(items=items, by_sample=by_sample)

    def ending(self) -> Part:
        if not self.summed:
            return Part("nonlinear", by_sample=self.by_sample)
        if self.items is None:
            return Part("sum", 1, self.factor, self.by_sample)
        return Part("mean", self.items, self.factor, self.by_sample)

    def hidden(self) -> Part:
        """The term if it is not known what comes next. A mean is a mean of anything."""
        is_mean = self.summed and self.items is not None
        return self.ending() if is_mean else Part("hidden", by_sample=self.by_sample)


def read_parts(loss: Tensor, samples: int) -> list[Part]:
    """The terms of a scalar loss, for a batch of so many samples."""
    parts: list[Part] = []
    from_batch: dict[Node, bool] = {}
    pending = [(loss.grad_fn, _Path(samples))]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node, path = pending.pop()
        inputs = every_input = _inputs(node)
        if len(inputs) > 1:
            inputs = [each for each in inputs if _depends_on_batch(each, from_batch)] or inputs
        if len(inputs) < len(every_input) and operation(node) in _ADDS and not path.summed:
            parts.append(Part("constant"))
        try:
            step = _follow(node, inputs, path)
        except _Unreadable:
            step = path.hidden()
        if isinstance(step, Part):
            parts.append(step)
        else:
            pending += [(each, step) for each in reversed(inputs)]
    return parts or [Part("hidden")]


def operation(node: Node) -> str:
    """A node's name without its suffix: "Mean" for a `MeanBackward0`."""
    return re.sub(r"Backward\d*$", "", type(node).__name__)


def _follow(node: Node, inputs: list[Node], path: _Path) -> _Path | Part:
    """The path on to the node's inputs, or the term that ends at this node."""
    name = operation(node)
    if isinstance(node, BackwardCFunction):
        return path.ending() if path.summed else path.hidden()
    if name in _ADDS or name in _KEEPS_SCALE:
        return path
    if name in _SUMS:
        is_vector = len(getattr(node, "_saved_self_sym_sizes", ())) == 1
        adds_losses = is_vector and operation(inputs[0]) == "Stack"
        return path if adds_losses else path._replace(summed=True)
    if name == "Mean":
        return _follow_mean(node, inputs[0], path)
    if name in ("Mul", "Div") and len(inputs) == 1:
        return _follow_scaling(node, inputs[0], path)
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _MEAN and name.startswith("NllLoss"):
        path = path.divided(_number(_saved(node, "total_weight")))
    elif reduction == _MEAN:
        path = path.divided(_saved(node, "target").numel())
    is_squared_norm = name == "Pow" and "Norm" in operation(inputs[0])
    if reduction in (_MEAN, _SUM) or name in _INNER_PRODUCTS or is_squared_norm:
        path = path._replace(summed=True)
    if path.samples == 1 and not (path.summed or _follows_reduction(node, depth=3)):
        return Part("mean", by_sample=True)  # One sample's loss needs no reduction.
    return path.ending()


def _follows_reduction(node: Node, depth: int) -> bool:
    if operation(node) in _REDUCES or getattr(node, "_saved_reduction", None) in (_MEAN, _SUM):
        return True
    return depth > 0 and any(_follows_reduction(each, depth - 1) for each in _inputs(node))


def _follow_mean(node: Node, source: Node, path: _Path) -> _Path:
    sizes = node._saved_self_sym_sizes
    # A negative dimension is stored as an unsigned 64-bit number.
    given = [
        dim - 2**64 if dim >= 2**63 else dim for dim in getattr(node, "_saved_dim", None) or ()
    ]
    dims = [dim % len(sizes) for dim in given if sizes] or range(len(sizes))
    count = math.prod(sizes[dim] for dim in dims)
    if not sizes or (0 not in dims and path.items is None):
        return path  # A mean within each sample.
    if operation(source) == "Stack" and len(sizes) == 1:  # A mean of whole losses.
        by_sample = path.by_sample or count == path.samples
        return path._replace(factor=path.factor / count, by_sample=by_sample)
    return path.divided(count)._replace(summed=True)


def _follow_scaling(node: Node, source: Node, path: _Path) -> _Path | Part:
    """Follow a product or a quotient, one of whose operands is `source`."""
    first, *rest = (each for each, _ in node.next_functions)
    is_division = operation(node) == "Div"
    if source is not first and is_division:
        return path.ending()
    if any(each not in (None, source) for each in (first, *rest)):
        return path  # The other operand is a parameter, which is the same for every batch.
    scale = _saved(node, "other" if source is first else "self")
    if isinstance(scale, Tensor) and scale.ndim and (path.summed or scale.numel() > 1):
        # Weights for each item may already have been divided by their total. A mask has not.
        is_mask = scale.is_cpu and bool(((scale == 0) | (scale == 1)).all() and scale.sum() > 1)
        return path.ending() if is_mask or scale.dtype == torch.bool else path.hidden()
    if is_division:
        return path.divided(_number(scale))
    return path._replace(factor=path.factor * _number(scale))


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _depends_on_batch(start: Node, known: dict[Node, bool]) -> bool:
    """Whether data enters below `start`: by a lookup, or as the input of a layer or a loss."""
    seen, pending = {start}, [start]
    while pending:
        node = pending.pop()
        if known.get(node) or _takes_data(node):
            known[start] = True
            return True
        if node not in known:
            new = [each for each in _inputs(node) if each not in seen]
            seen.update(new)
            pending += new
    known.update(dict.fromkeys(seen, False))
    return False


def _takes_data(node: Node) -> bool:
    name = operation(node)
    if name in _LOOKS_UP or isinstance(node, BackwardCFunction):
        return True
    # Regularisers add constants to parameters and scale them, so those operations do not count.
    has_constant_input = any(each is None for each, _ in node.next_functions)
    return has_constant_input and name not in (*_ADDS, "Mul", "Div")


class _Unreadable(Exception):
    pass


def _saved(node: Node, name: str) -> Any:
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and raw.unpack_hook is not None:
        raise _Unreadable  # Under activation checkpointing, reading it would run the model again.
    try:
        return getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError) as error:
        raise _Unreadable from error


def _number(value: Number) -> Number:
    if not isinstance(value, Tensor):
        return value
    if value.is_complex():
        raise _Unreadable
    if not value.is_cpu:
        return value.detach().reshape(()).float()
    # Under a dispatch mode, such as FlopCounterMode, item() fails for a saved Python number.
    return value.item() if value.ndim else cast(float, value.tolist())
