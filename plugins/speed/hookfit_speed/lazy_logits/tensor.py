"""A tensor that stands for logits which have not been computed.

It has a real place in the autograd graph, and real strides into a `Memory` that is still empty. So
views, writes in place, hooks and custom autograd functions all work as for any tensor. Whatever
operator needs the values fills that memory, and from then on runs on it.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # The public one would import the compiler now.
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from hookfit_speed.lazy_logits import readers
from hookfit_speed.lazy_logits.chunks import Rows
from hookfit_speed.lazy_logits.deferred import aten, deferred
from hookfit_speed.lazy_logits.recipe import LOGITS, Call, Recipe, Step
from hookfit_speed.lazy_logits.weights import Weights

_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default),
    *(aten.alias, aten.detach, aten.expand, aten.squeeze, aten.unsqueeze, aten.as_strided),
    *(aten.t, aten.transpose, aten.permute),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
}
_FACTORIES = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
# These read a tensor's memory without an operator.
_NEED_MEMORY = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__, Tensor.data_ptr),
    *(Tensor.untyped_storage, Tensor.storage, Tensor.apply_, Tensor.map_),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
}
_ASK_FOR_GRADIENTS = {
    *(Tensor.register_hook, Tensor.retain_grad, Tensor.backward),
    *(torch.autograd.grad, torch.autograd.backward),
}


class Memory:
    """What some lazy logits and all their views share. It holds a recipe, and later the values."""

    def __init__(self, recipe: Recipe | None, values: Tensor | None = None) -> None:
        self.recipe, self._values = recipe, values

    def values(self) -> Tensor:
        if self.recipe is not None:
            with torch.inference_mode(False):
                self._values, self.recipe = self.recipe.compute().contiguous(), None
        assert self._values is not None
        return self._values


class Lazy(Tensor):
    """Logits that are computed when, and as far as, they are read."""

    memory: Memory
    weights: weakref.ref[Weights]

    @staticmethod
    def __new__(cls, memory: Memory, layout: Tensor, device: torch.device, weights: Any) -> "Lazy":
        """`layout` is a meta tensor with the shape, strides and dtype."""
        self = Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=layout.dtype,
            device=device,
        )
        self.memory, self.weights = memory, weights
        if (alive := weights()) is not None:
            alive.tensors[id(self)] = self
        return self

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def of(cls, recipe: Recipe) -> "Lazy":
        layout = torch.empty(*recipe.rows.shape, recipe.classes, dtype=recipe.dtype, device="meta")
        return cls(Memory(recipe), layout, recipe.rows.device, weakref.ref(recipe.call.weights))

    def sum_over_rows(
        self, function: Callable[..., Tensor], shares: Tensor, *others: Tensor
    ) -> Tensor | None:
        """`function(self, shares, *others)` in chunks, or None if the caller must compute it.

        The function must be a sum of one term for each row, which is 0 where `shares` is 0.
        Only these logits get a gradient. `Distill` looks for this method.
        """
        with torch._C.DisableTorchFunctionSubclass():
            rows = self.rows(-1)
            if rows is None:
                return None
            return rows.total(function, (shares, *others), needed=shares.squeeze(-1) != 0)

    def plain(self) -> Tensor:
        """The values as an ordinary tensor in the same memory, without a graph."""
        return self.memory.values().as_strided(self.shape, self.stride(), self.storage_offset())

    def recipe(self) -> Recipe | None:
        """The recipe of this view, if it is still lazy and its last dimension runs over classes."""
        whole = self.memory.recipe
        if whole is None or self.ndim < 2 or not self.numel() or self.stride(-1) != 1:
            return None
        first_row, first_class = divmod(int(self.storage_offset()), whole.classes)
        *positions, classes = self.shape
        strides = [0 if size == 1 else self.stride(dim) for dim, size in enumerate(positions)]
        if first_class + classes > whole.classes or any(step % whole.classes for step in strides):
            return None
        row_strides = [step // whole.classes for step in strides]
        rows = whole.rows.flatten().clone().as_strided(positions, row_strides, first_row)
        recipe = replace(whole, rows=rows)
        if classes == whole.classes:
            return recipe
        return recipe.then(Step(torch.narrow, (LOGITS, -1, first_class, classes), {}))

    def rows(self, class_dim: int) -> Rows | None:
        """These logits for a reader that bypasses their autograd nodes, if that changes nothing."""
        if self.memory.recipe is None or not -self.ndim <= class_dim < self.ndim:
            return None
        logits: Any = self if class_dim in (-1, self.ndim - 1) else self.movedim(class_dim, -1)
        recipe = logits.recipe()
        if recipe is None or not can_defer():
            return None
        has_graph = torch.is_grad_enabled() and self.requires_grad
        if has_graph and (recipe.call.is_watched or not _follows_recipe(self.grad_fn)):
            return None
        return Rows(logits, recipe, has_graph)

    def become_plain(self) -> None:
        """Compute the values. Turn this very object into an ordinary tensor, if torch allows it."""
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            plain = _Computed.apply(self)  # type: ignore[no-untyped-call,unused-ignore]
            if not (self.retains_grad or (self.requires_grad and self.is_leaf)):
                with contextlib.suppress(RuntimeError):  # A graph or a weak reference holds it.
                    torch.utils.swap_tensors(self, plain)

    # The compiler takes a subclass without these two for an object that is no tensor, and would
    # answer `torch.is_tensor` with False. With them, it leaves the code that uses it uncompiled.
    def __tensor_flatten__(self, *_: object) -> NoReturn:
        raise torch._dynamo.exc.Unsupported(
            "The logits of LazyLogits cannot be compiled. Leave out fullgraph=True, or LazyLogits."
        )

    __tensor_unflatten__ = __tensor_flatten__

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in readers.READERS and args and isinstance(args[0], Lazy):
                result = readers.read(function, args[0].rows, args, kwargs)
                if result is not None:
                    return result
            elif function in _NEED_MEMORY and isinstance(args[0], Lazy):
                args = [args[0].plain().requires_grad_(args[0].requires_grad), *args[1:]]
            elif function in _ASK_FOR_GRADIENTS:
                for logits in _lazy_among(args, kwargs):
                    _watch(logits.grad_fn)
            elif function == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _set_data(*args)
            return function(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            logits, *others = _lazy_among(args, kwargs)
            if operator.overloadpacket is aten.set_ and args[0] is logits:
                _set_data(logits, operator(*tree_map_only(Lazy, Lazy.plain, args), **kwargs))
                return logits
            if torch.Tag.inplace_view in operator.tags and args[0] is logits:
                with torch._C._DisableTorchDispatch():  # It changes only the shape and strides.
                    return operator(*args, **kwargs)
            if logits.memory.recipe is not None and all(other is logits for other in others):
                result = _without_computing(operator, logits, args, kwargs)
                if result is not None:
                    return result
            args, kwargs = tree_map_only(Lazy, Lazy.plain, (args, kwargs))
            return operator(*args, **kwargs)


def _without_computing(
    operator: Any, logits: Lazy, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    if operator in _VIEWS or operator.overloadpacket in _VIEWS:
        anywhere = torch.empty(2**48, dtype=logits.dtype, device="meta")
        layout = anywhere.as_strided(logits.shape, logits.stride(), logits.storage_offset())
        return tree_map_only(
            Tensor,
            lambda view: Lazy(logits.memory, view, logits.device, logits.weights),
            operator(layout, *args[1:], **kwargs),
        )
    if operator.overloadpacket in _FACTORIES:
        empty = torch.empty(0, dtype=logits.dtype, device=logits.device)
        return operator(empty, *args[1:], **kwargs)
    recipe = logits.recipe()
    recipe = recipe and deferred(operator, logits, recipe, args, kwargs)
    return recipe and Lazy.of(recipe)


def _lazy_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Lazy]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Lazy)]


def _set_data(logits: Lazy, source: Tensor) -> None:
    """`logits.data = source`, which would otherwise keep the old recipe."""
    values = source.plain() if isinstance(source, Lazy) else source.detach()
    logits.data = Lazy(logits.memory, values, values.device, logits.weights)
    logits.memory = Memory(None, values)


class _Computed(torch.autograd.Function):
    """An ordinary tensor with the values of a lazy one, and with its place in the graph."""

    @staticmethod
    def forward(ctx: Any, logits: Lazy) -> Tensor:
        return logits.plain().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Head(torch.autograd.Function):
    """A head's node in the graph. Readers bypass it, so it usually gets no gradient."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.call = recipe.call
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        return Lazy.of(recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        weights = ctx.call.weights
        weights.protect()
        if gradient is None:
            return None, None, None, None
        (hidden,) = ctx.saved_tensors
        _, for_hidden, for_weight, for_bias = ctx.needs_input_grad
        gradient = gradient.reshape(len(hidden), -1)
        weights.count(len(hidden) * (for_hidden + for_weight))
        # For a second derivative, the gradient must depend on the weight itself.
        weight = weights.weight.to(weights.dtype) if torch.is_grad_enabled() else weights.as_saved()
        return (
            None,
            gradient @ weight if for_hidden else None,
            gradient.T @ hidden if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def lazy_product(hidden: Tensor, weights: Weights) -> Tensor:
    """`F.linear(hidden, weights.weight, weights.bias)`, not yet computed."""
    positions = hidden.shape[:-1]
    # A copy, because the model is free to change its hidden states in place afterwards.
    source = hidden.to(weights.dtype, copy=True).flatten(0, -2)
    rows = torch.arange(positions.numel(), device=hidden.device).view(positions)
    recipe = Recipe(Call(weights), source, rows, len(weights.weight), weights.dtype)
    logits: Tensor = _Head.apply(recipe, source, weights.weight, weights.bias)  # type: ignore[no-untyped-call,unused-ignore]
    return logits


def can_defer() -> bool:
    """Not where torch records operations, nor under `checkpoint`, whose repeat must be the same."""
    if torch.jit.is_tracing() or torch.is_inference_mode_enabled():  # type: ignore[attr-defined,no-untyped-call]
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # It raises if there are any.
            return True
    except RuntimeError:
        return False


def call_behind(node: Any) -> Call | None:
    """The call whose logits this autograd node stands for, if it is a head's."""
    call = getattr(node, "call", None)
    return call if isinstance(call, Call) else None


def _follows_recipe(node: Any) -> bool:
    """Whether the way back to the head has only torch's own nodes, whose gradients the steps give.

    A custom function may pass the values on and change the gradient, as gradient reversal does.
    """
    while node is not None and not isinstance(node, BackwardCFunction):
        node = _source_of(node)
    return call_behind(node) is not None


def _watch(node: Any) -> None:
    while node is not None and call_behind(node) is None:
        node = _source_of(node)
    if call := call_behind(node):
        call.is_watched = True


def _source_of(node: Any) -> Any:
    return next((source for source, _ in node.next_functions if source is not None), None)
