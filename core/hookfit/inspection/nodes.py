"""Questions about the nodes of an autograd graph. None of them waits for the device.

All of the nodes' private attributes are read here. `graph.py` checks that they still work.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

Node = Any  # Its `_saved_*` attributes hold what the backward pass needs.
Shape = tuple[int, ...]

ADDS = {"Add", "Sub", "Rsub", "Stack", "Cat", "Where"}
REDUCES = {
    *("Sum", "Nansum", "Mean", "Var", "Std", "Max", "Min", "Amax", "Median", "Topk"),
    *("Logsumexp", "LinalgVectorNorm"),
}
_LOOKS_UP = {"Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather"}
_COMPARES_ROWS = {"Mm", "Bmm", "Cdist", "EuclideanDist"}
_BROADCASTS = {"Add", "Sub", "Mul", "Expand"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "NativeLayerNorm", "NativeBatchNorm"}


class Unreadable(Exception):
    """The node does not show what was asked for."""


def operation(node: Node) -> str:
    """A node's name without its suffix: "Mean" for a `MeanBackward0`."""
    return re.sub(r"Backward\d*$", "", type(node).__name__)


def is_opaque(node: Node) -> bool:
    """Whether the node stands for compiled code or a custom autograd function."""
    return isinstance(node, BackwardCFunction)


def inputs_of(node: Node) -> list[Node]:
    """The nodes of those inputs that need a gradient."""
    return [source for source, _ in node.next_functions if source is not None]


def shape_of(node: Node, output: int = 0) -> Shape:
    """The shape of the operation's result. A nested tensor has none."""
    found = node._input_metadata[output]
    return () if found.is_nested_tensor else tuple(found.shape)


def input_shapes(node: Node) -> list[Shape]:
    """The shapes that go with `inputs_of`."""
    return [
        shape_of(source, output) for source, output in node.next_functions if source is not None
    ]


def saved(node: Node, name: str) -> Any:
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and raw.unpack_hook is not None:
        raise Unreadable  # Under activation checkpointing, reading it would run the model again.
    try:
        return getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError) as error:
        raise Unreadable from error


def saved_scalars(node: Node) -> list[Tensor]:
    """The single numbers that an opaque node has kept for its backward pass."""
    if any(raw.unpack_hook is not None for raw in node._raw_saved_tensors):
        return []
    return [tensor for tensor in node.saved_tensors if tensor is not None and not tensor.ndim]


def reduction_of(node: Node) -> int | None:
    """For one of torch's losses, its `reduction` as a number. None for any other node."""
    return getattr(node, "_saved_reduction", None)


def reduced_dims(node: Node) -> list[int]:
    """The dimensions of its input that a reduction runs over."""
    rank = len(input_shapes(node)[0])
    given = getattr(node, "_saved_dim", None)
    given = (given,) if isinstance(given, int) else given or range(rank)
    # A negative dimension is stored as an unsigned 64-bit number.
    return [(dim - 2**64 if dim >= 2**63 else dim) % rank for dim in given if rank]


def reduces_samples(node: Node, samples: int) -> bool:
    """Whether this is a reduction over the samples, which are taken to be in dimension 0."""
    if operation(node) not in REDUCES or 0 not in (dims := reduced_dims(node)):
        return False
    shape = input_shapes(node)[0]
    kept = [size for dim, size in enumerate(shape) if dim not in dims]
    return shape[0] % samples == 0 and samples not in kept


def down_to_layers(start: Node, also: Collection[str] = ()) -> Iterator[Node]:
    """`start` and the nodes below it, down to the model's last layers or those named in `also`."""
    seen, pending = {start}, [start]
    while pending:
        yield (node := pending.pop())
        name = operation(node)
        if not (name in _LAYERS or name in also or is_opaque(node)):
            new = set(inputs_of(node)) - seen
            seen |= new
            pending += new


def rows_compared(loss: Node, samples: int) -> int:
    """How many rows the loss compares with each other, as a contrastive loss does, or else 0.

    The sign is a square table with a row for each sample, or for each of its two views.
    """
    squares = {(rows, rows) for rows in (samples, 2 * samples) if samples > 1}
    for node in down_to_layers(loss):
        name = operation(node)
        shape = shape_of(node) if name in _COMPARES_ROWS | _BROADCASTS else ()
        if name in _COMPARES_ROWS and shape[-2:] in squares and set(shape[:-2]) <= {1}:
            operands = inputs_of(node)
            if len(operands) == 2 and all(depends_on_batch(operand, {}) for operand in operands):
                return shape[-1]
        elif name in _BROADCASTS and shape[:2] in squares:
            for source, before in zip(inputs_of(node), input_shapes(node), strict=True):
                # As in `z[:, None] - z[None]`, the samples have moved to dimension 1.
                is_row = ((1,) * (len(shape) - len(before)) + before)[:2] == (1, shape[0])
                if is_row and depends_on_batch(source, {}):
                    return shape[0]
    return 0


def depends_on_batch(start: Node, known: dict[Node, bool]) -> bool:
    """Whether data enters below `start`. `known` keeps the answers for later calls."""
    seen, pending = {start}, [start]
    while pending:
        node = pending.pop()
        if known.get(node) or _takes_data(node):
            known[start] = True
            return True
        if node not in known:
            new = [source for source in inputs_of(node) if source not in seen]
            seen.update(new)
            pending += new
    known.update(dict.fromkeys(seen, False))
    return False


def _takes_data(node: Node) -> bool:
    """Data enters by a lookup, or as an input that needs no gradient."""
    name = operation(node)
    if name in _LOOKS_UP or is_opaque(node):
        return True
    if all(source is not None for source, _ in node.next_functions):
        return False
    # Regularisers also combine parameters with constants, but those have the parameter's shape.
    if reduction_of(node) is not None:
        return name.startswith("NllLoss") or operation(inputs_of(node)[0]) == "Expand"
    if name in (*ADDS, "Mul", "Div"):
        return name not in ("Stack", "Cat") and shape_of(node) not in input_shapes(node)
    return True
