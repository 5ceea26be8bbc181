"""Recording what one forward pass does, by the torch functions that it calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookfit import Batch, Output
from hookfit_doctor.batches import tensors

LossKind = Literal["logits", "log_probabilities", "binary_logits", "binary", "distance"]

_LOSSES: dict[str, LossKind] = {
    "cross_entropy": "logits",
    "nll_loss": "log_probabilities",
    "binary_cross_entropy_with_logits": "binary_logits",
    "binary_cross_entropy": "binary",
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "distance"),
}
# For each activation function, where its slope is nearly 0.
_FLAT: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: x <= 0,
    "relu6": lambda x: (x <= 0) | (x >= 6),
    "gelu": lambda x: x < -4,
    "silu": lambda x: x < -8,
    "elu": lambda x: x < -5,
    "tanh": lambda x: x.abs() > 2.65,
    "sigmoid": lambda x: x.abs() > 5.3,
}
_CHOICES = {
    *("topk", "argmax", "argmin", "nonzero", "multinomial", "argsort", "sort"),
    *("item", "tolist", "bool", "int", "index"),
}
_DRAWS = {"rand", "rand_like", "bernoulli", "uniform"}
_MASK_MAKERS = {"gt", "ge", "lt", "le", "float", "to", "type", "type_as", "div", "truediv"}


@dataclass
class LossCall:
    """A call of one of torch's loss functions."""

    name: str
    kind: LossKind
    prediction: Tensor
    target: Tensor
    ignore_index: int = -100


@dataclass
class Activation:
    """A call of an activation function, and how much of its input lies where it is flat."""

    name: str
    after: str  # The latest layer with weights.
    layers_before: int
    units: int
    flat_values: float
    flat_units: float  # The share of units that are flat for every sample.


@dataclass
class Pass:
    """What one forward pass did.

    Attributes:
        batch: The copy of the batch that it got.
        output: What it gave.
        losses: Its calls of torch's loss functions.
        model_inputs: The tensors that the model was first called with.
        prediction: The model's first answer: its logits, or else its first float tensor.
        layers: The names of the modules with weight matrices, once for each call.
        lookups: The indices and the result of each embedding lookup.
    """

    batch: Batch
    output: Output = field(default_factory=Output)
    losses: list[LossCall] = field(default_factory=list)
    model_inputs: list[Tensor] = field(default_factory=list)
    prediction: Tensor | None = None
    layers: list[str] = field(default_factory=list)
    lookups: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    called: set[str] = field(default_factory=set)  # Modules that were given any data.
    data_entries: list[tuple[str, Tensor]] = field(default_factory=list)  # Layers and raw inputs.
    offered: list[tuple[str, list[Tensor]]] = field(default_factory=list)  # Fields of records.
    activations: list[Activation] = field(default_factory=list)
    log_softmax_inputs: list[Tensor] = field(default_factory=list)
    picks: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # By `gather`.
    outer_products: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    dropouts: list[tuple[str, int]] = field(default_factory=list)  # Where, and the layers before.
    chooses: bool = False  # Whether it made a choice by the values of a tensor, as a router does.


class Tracer(TorchFunctionMode):
    """Fills a `Pass`.

    Args:
        independent: Normalize by fixed statistics in `batch_norm`, so that samples stay apart.
        follow_inputs: Make each lookup's result need a gradient, even that of a frozen embedding.
        activations: Measure the inputs of activation functions.
    """

    def __init__(self, seen: Pass, independent: bool, follow_inputs: bool, activations: bool):
        TorchFunctionMode.__init__(self)
        self._seen, self._independent = seen, independent
        self._follow_inputs, self._activations = follow_inputs, activations
        # A library may have put a function of another name in the place of torch's.
        self._loss_names = {id(getattr(nn.functional, name)): name for name in _LOSSES}
        self._inside: list[str] = []
        self._drawn: dict[int, Tensor] = {}  # Uniform draws, and masks that were made of them.

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    weighted = any(each.ndim > 1 for each in module.parameters(recurse=False))
                    enter, leave = partial(self._enter, name, weighted), partial(self._leave, name)
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(leave))
            with self:
                yield

    def _enter(self, name: str, weighted: bool, _: nn.Module, args: Any, kwargs: Any) -> None:
        seen = self._seen
        self._inside.append(name)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        with torch._C.DisableTorchFunction():
            if first is None or first.numel():
                seen.called.add(name)
            if not name and not seen.model_inputs:
                seen.model_inputs = list(tensors([args, kwargs]).values())
            if weighted:
                seen.layers.append(name)
                if first is not None and first.is_floating_point() and not first.requires_grad:
                    seen.data_entries += [(name, first)] if len(seen.data_entries) < 4 else []

    def _leave(self, name: str, _: nn.Module, args: object, result: Any) -> None:
        self._inside.pop()
        if isinstance(result, Mapping) and type(result) is not dict:
            self._seen.offered.append((name, list(tensors(result).values())))
        if not name and self._seen.prediction is None:
            logits = result.get("logits") if isinstance(result, Mapping) else None
            self._seen.prediction = first_floats([logits, result])

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        kwargs, seen = kwargs or {}, self._seen
        name = self._loss_names.get(id(func)) or getattr(func, "__name__", "").strip("_")
        first = args[0] if args else kwargs.get("input")
        if name in _FLAT and self._activations and seen.layers and self._inside:
            self._see_activation(name, first)
        elif name in _LOSSES:
            target = args[1] if len(args) > 1 else kwargs["target"]
            ignored = kwargs.get("ignore_index", -100)
            seen.losses.append(LossCall(name, _LOSSES[name], first, target, ignored))
        elif name == "batch_norm" and self._independent and "training" in kwargs:
            if args[1] is None:
                args = first, first.new_zeros(first.shape[1]), first.new_ones(first.shape[1])
            kwargs = {**kwargs, "training": False}
        elif name == "log_softmax":
            seen.log_softmax_inputs.append(first)
        elif name in ("sub", "rsub", "mul") and len(args) > 1:
            self._see_pair(name, first, args[1])
        elif name == "gather" and first.requires_grad and len(args) == 3:
            seen.picks.append((first, args[2]))
        # Before the model is called, dropout corrupts the input on purpose.
        elif (self._inside or seen.layers) and _drops_out(name, args, kwargs):
            seen.dropouts.append((self._inside[-1] if self._inside else "", -1))
        result = func(*args, **kwargs)
        if name in ("embedding", "one_hot") and not first.is_floating_point():
            if self._follow_inputs and not result.requires_grad:
                result = result if result.is_floating_point() else result.float()
                result = result.requires_grad_().clone()
            seen.lookups.append((first, result))
            return result.clone() if self._follow_inputs else result  # It may be edited in place.
        if name in _DRAWS or (name in _MASK_MAKERS and id(first) in self._drawn):
            self._drawn[id(result)] = result
        seen.chooses |= name in _CHOICES or (
            name in ("max", "min", "where") and isinstance(result, tuple)
        )
        return result

    def _see_activation(self, name: str, values: Tensor) -> None:
        if not values.requires_grad or values.ndim < 2 or values.is_complex():
            return
        # With three dimensions, the units are the second for a convolution and else the last.
        shares, flat = [], _FLAT[name](values.detach())
        for dim in {1, values.ndim - 1}:
            units = values.shape[dim]
            if units >= 8 and values.numel() >= 8 * units:
                others = tuple(each for each in range(values.ndim) if each != dim)
                shares.append(flat.all(others).sum().item() / units)
        if shares:
            share, layers = flat.count_nonzero().item() / flat.numel(), self._seen.layers
            width = values.shape[1 if values.ndim > 3 else -1]
            units_share = (
                max(shares) if values.ndim != 3 else min(shares) if share < 0.99 else share
            )
            self._seen.activations.append(
                Activation(name, layers[-1], len(layers), width, share, units_share)
            )

    def _see_pair(self, name: str, one: object, other: object) -> None:
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            return
        if one.requires_grad == other.requires_grad:
            return
        learned, fixed = (one, other) if one.requires_grad else (other, one)
        if one.ndim != other.ndim and one.numel() == other.numel() > 1:
            self._seen.outer_products.append((learned, fixed))
        is_mask = name == "mul" and id(fixed) in self._drawn and fixed.shape == learned.shape
        if is_mask and self._inside and len(fixed.unique()) == 2:
            self._seen.dropouts.append((self._inside[-1], len(self._seen.layers)))


def _drops_out(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a call of one of torch's functions with its dropout switched on."""
    if "dropout" in name:
        rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        is_on = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train"))
        return bool(rate and is_on)
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(args[10] and kwargs.get("training"))
    return False


def is_target(values: Tensor, seen: Pass) -> bool:
    """Whether the pass scored its predictions against these values."""
    targets = tensors([seen.output.target, [each.target for each in seen.losses]]).values()
    return any(torch.equal(each.flatten().float(), values.flatten().float()) for each in targets)


def first_floats(value: object) -> Tensor | None:
    """The first floating-point tensor inside `value` that is not a scalar."""
    with torch._C.DisableTorchFunction():
        found = tensors(value).values()
        return next((each for each in found if each.is_floating_point() and each.ndim), None)


def graph_leaves(*roots: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `roots` would give a gradient."""
    pending: list[Any] = [each.grad_fn for each in roots if each.grad_fn is not None]
    visited = set(pending)
    for node in pending:
        for child, _ in node.next_functions:
            if child is not None and child not in visited:
                visited.add(child)
                pending.append(child)
    return [node.variable for node in pending if hasattr(node, "variable")]
