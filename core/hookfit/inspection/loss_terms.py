"""Reading from the autograd graph what a loss is a mean over.

The walk starts at the loss and follows sums, means and scaling. It stops at the first other
operation. It only collects numbers: nothing here waits for the device.
"""

import math
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from hookfit.inspection import nodes
from hookfit.inspection.nodes import Node, Unreadable, input_shapes, inputs_of, operation, shape_of
from hookfit.values.types import Number

_MOST_NODES = 2000
_SUM, _MEAN = 2, 1  # What `nodes.reduction_of` gives.
_INNER_PRODUCTS = {"Dot", "Trace", "Mm", "Mv", "Bmm"}
_KEEPS_SCALE = {
    *("Alias", "Clone", "Neg", "ToCopy", "NanToNum", "MaskedFill", "Expand", "Select", "Unbind"),
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute"),
}


class LossTerm(NamedTuple):
    """One of the terms that add up to the loss.

    Attributes:
        kind: A "mean" over so many `items`; a "sum" over the items; "nonlinear" in the items, as
            the square root of a mean is; a "constant" for any batch, as weight decay is; or
            "hidden" in a compiled or custom backward function or in weights for each item.
        items: For a sum, how many values it adds up. For a hidden term, a number that may be its
            count of items. It is 0 where that is not known.
        factor: What the term is multiplied by.
        by_sample: Whether it is averaged, last of all, over as many values as there are samples.
        coefficients: A checksum of the numbers that multiply totals over the batch, such as a
            weight for each class or task. They must be the same in every batch.
    """

    kind: Literal["mean", "sum", "nonlinear", "constant", "hidden"]
    items: Number = 1
    factor: Number = 1
    by_sample: bool = False
    coefficients: Number = 0


class _Path(NamedTuple):
    """What lies between the loss and a node.

    Attributes:
        items: The product of all divisors, or None if there was none.
        summed: Whether the node's values are added up.
        values: How many values the latest sum added up, or 0 if that is not known.
        weights: A tensor that multiplies the node's values, one by one.
    """

    samples: int
    items: Number | None = None
    factor: Number = 1
    summed: bool = False
    values: int = 0
    by_sample: bool = False
    weights: Tensor | None = None
    coefficients: Number = 0

    def divided(self, count: Number) -> "_Path":
        items = count if self.items is None else self.items * count
        by_sample = self.by_sample or (not isinstance(items, Tensor) and items == self.samples)
        return self._replace(items=items, by_sample=by_sample)

    def at_totals(self) -> "_Path":
        """The node's values are totals over the batch, so `weights` are not for each item."""
        if self.weights is None:
            return self
        weights = self.weights.detach().flatten().float()
        places = torch.arange(len(weights), device=weights.device)
        checksum = _number((weights * (places + 1.0).sqrt()).sum())
        return self._replace(weights=None, coefficients=self.coefficients + checksum)

    def ending(self) -> LossTerm:
        if not self.summed:
            return self.term("nonlinear")
        if self.items is not None:
            return self.term("mean", self.items)
        # Weights for each item may already have been divided by their total. A mask has not.
        is_sum = self.weights is None or _is_mask(self.weights)
        return self.term("sum", self.values) if is_sum else self.term("hidden", 0)

    def hidden(self, count: Number = 0) -> LossTerm:
        """The term that ends at a node which cannot be read, such as compiled code.

        If the values of that node have been summed and divided, the term is a mean all the same.
        """
        is_mean = self.summed and self.items is not None
        return self.ending() if is_mean else self.term("hidden", count)

    def term(
        self, kind: Literal["mean", "sum", "nonlinear", "hidden"], items: Number = 1
    ) -> LossTerm:
        return LossTerm(kind, items, self.factor, self.by_sample, self.coefficients)


def read_terms(loss: Tensor, samples: int) -> list[LossTerm]:
    """The terms of a scalar loss, for a batch of so many samples."""
    terms: list[LossTerm] = []
    from_batch: dict[Node, bool] = {}
    pending = [(loss.grad_fn, _Path(samples))] if loss.grad_fn else []
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node, path = pending.pop()
        inputs = every_input = inputs_of(node)
        if len(inputs) > 1:
            inputs = [
                source for source in inputs if nodes.depends_on_batch(source, from_batch)
            ] or inputs
        if len(inputs) < len(every_input) and operation(node) in nodes.ADDS and not path.summed:
            terms.append(LossTerm("constant", factor=path.factor))
        try:
            step = _follow(node, inputs, path)
        except (Unreadable, NotImplementedError):  # Sparse weights lack most operations.
            step = path.hidden()
        if isinstance(step, LossTerm):
            terms.append(step)
        else:
            pending += [(source, step) for source in reversed(inputs)]
    return terms or [LossTerm("hidden", 0)]


def _follow(node: Node, inputs: list[Node], path: _Path) -> _Path | LossTerm:
    """The path on to the node's inputs, or the term that ends at this node."""
    name = operation(node)
    if nodes.is_opaque(node):
        if path.summed:
            return path.ending()
        scalars = nodes.saved_scalars(node)  # A compiled cross-entropy keeps its count of targets.
        return path.hidden(_number(scalars[0]) if len(scalars) == 1 else 0)
    if _is_list_of_losses(node) or nodes.reduces_samples(node, path.samples):
        path = path.at_totals()
    if name in nodes.ADDS or name in _KEEPS_SCALE:
        return path
    if name in ("Sum", "Nansum", "Dot") and any(map(_weighs_list_of_losses, inputs)):
        return path
    if name in ("Sum", "Nansum"):
        return path._replace(summed=True, values=math.prod(input_shapes(node)[0]))
    if name == "Mean":
        return _follow_mean(node, inputs[0], path)
    if name in ("Mul", "Div") and len(inputs) == 1:
        return _follow_scaling(node, inputs[0], path)
    if nodes.reduction_of(node) is not None:
        return _end_at_torch_loss(node, path)
    if name in _INNER_PRODUCTS or (name == "Pow" and "Norm" in operation(inputs[0])):
        return path._replace(summed=True).ending()
    return _end_at_function(node, path)


def _is_list_of_losses(node: Node) -> bool:
    return operation(node) == "Stack" and len(shape_of(node)) == 1


def _weighs_list_of_losses(node: Node) -> bool:
    """Whether the values are those of `torch.stack(losses)`, perhaps scaled and shifted."""
    if operation(node) in ("Mul", "Div", "Add") and len(shape_of(node)) == 1:
        return any(map(_is_list_of_losses, nodes.down_to_layers(node, {"Stack", *nodes.REDUCES})))
    return _is_list_of_losses(node)


def _follow_mean(node: Node, source: Node, path: _Path) -> _Path:
    shape, dims = input_shapes(node)[0], nodes.reduced_dims(node)
    count = math.prod(shape[dim] for dim in dims)
    if not shape or (0 not in dims and path.items is None):
        return path  # A mean within each sample.
    if _weighs_list_of_losses(source):
        by_sample = path.by_sample or count == path.samples
        return path._replace(factor=path.factor / count, by_sample=by_sample)
    return path.divided(count)._replace(summed=True)


def _follow_scaling(node: Node, source: Node, path: _Path) -> _Path | LossTerm:
    """Follow a product or a quotient, one of whose operands is `source`."""
    first, *rest = (operand for operand, _ in node.next_functions)
    is_division = operation(node) == "Div"
    if source is not first and is_division:
        return _end_at_function(node, path)
    if any(operand not in (None, source) for operand in (first, *rest)):
        return path  # The other operand is a parameter, which is the same for every batch.
    scale = nodes.saved(node, "other" if source is first else "self")
    if isinstance(scale, Tensor) and scale.ndim and (path.summed or scale.numel() > 1):
        is_new = path.weights is None or _is_mask(path.weights)
        return path._replace(weights=scale) if is_new else path
    if is_division:
        return path.divided(_number(scale))
    return path._replace(factor=path.factor * _number(scale))


def _end_at_torch_loss(node: Node, path: _Path) -> LossTerm:
    reduction, name, shape = nodes.reduction_of(node), operation(node), input_shapes(node)[0]
    if reduction == _MEAN and name.startswith("NllLoss"):
        path = path.divided(_number(nodes.saved(node, "total_weight")))
    elif reduction == _MEAN:
        is_for_rows = name in ("MultiMarginLoss", "MultilabelMarginLoss")
        path = path.divided(math.prod(shape[:-1] if is_for_rows else shape))
    if reduction in (_MEAN, _SUM):
        return path._replace(summed=True, values=math.prod(shape)).ending()
    return path.ending() if path.summed else _end_at_function(node, path)


def _end_at_function(node: Node, path: _Path) -> LossTerm:
    """The term ends at a nonlinear function. That is fine if it is applied to each item."""
    if path.summed and (path.by_sample or shape_of(node)[:1] == (path.samples,)):
        return path.ending()
    below = nodes.down_to_layers(node, {"Stack", "Cat"})
    if any(nodes.reduces_samples(low, path.samples) or _is_reduced_loss(low) for low in below):
        return path.term("nonlinear")
    if path.samples == 1 and not path.summed:  # One sample's loss needs no reduction.
        return path._replace(by_sample=True).term("mean")
    return path.ending()


def _is_reduced_loss(node: Node) -> bool:
    return nodes.reduction_of(node) in (_MEAN, _SUM)


def _is_mask(weights: Tensor) -> bool:
    if weights.dtype == torch.bool:
        return True
    return weights.is_cpu and bool(((weights == 0) | (weights == 1)).all() and weights.sum() > 1)


def _number(value: Number) -> Number:
    if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
        raise Unreadable
    if not isinstance(value, Tensor):
        return value
    if not value.is_cpu:
        return value.detach().reshape(()).float()
    # Under a dispatch mode, such as FlopCounterMode, item() fails for a saved Python number.
    return value.item() if value.ndim else cast(float, value.tolist())
