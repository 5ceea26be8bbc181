"""Finding a model's output heads by their shapes, and making their calls return lazy logits."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from hookfit import Output, State, UsageError
from hookfit.toolkit import Walk, is_sharded, map_children
from hookfit_speed.lazy_logits.tensor import Lazy, call_behind, can_defer, lazy_product
from hookfit_speed.lazy_logits.weights import Weights, Work

MIN_SIZE, CHUNK_ROWS = 2**18, 512
_MATRIX_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class LazyHeads:
    """The heads of some models. It is false if there are none.

    A head is a product with a matrix that has more rows than columns, and whose result no linear
    layer takes. To take another layer for a head costs a little time, and changes no result.

    Args:
        others: Further models that a forward pass may call, such as a teacher.
        has_own_forward: Whether the caller's code runs between the model and the loss. It may
            change the weights there, so they are copied at each call.

    Attributes:
        widths: The numbers of classes.
        modules: The heads that are linear layers.
        work: The count of multiply-adds.
    """

    stateless = True

    def __init__(
        self,
        model: nn.Module,
        others: Iterable[nn.Module] = (),
        *,
        min_size: int = MIN_SIZE,
        chunk_rows: int = CHUNK_ROWS,
        may_wait: bool = False,
        has_own_forward: bool = False,
    ) -> None:
        own = list(model.modules())
        self.widths = _widths_of_heads(own)
        every = dict.fromkeys([*own, *(part for other in others for part in other.modules())])
        self.modules = [part for part in every if _is_head(part, self.widths)]
        self.work = Work(chunk_rows, may_wait)
        self._min_size, self._has_own_forward = min_size, has_own_forward
        # A tied head is often no module, but `F.linear(hidden, self.embedding.weight)`.
        self._watches_all = bool(self.widths) and set(own).isdisjoint(self.modules)
        self._has_fast_path = any(isinstance(part, nn.TransformerEncoder) for part in own)
        self._mode = _Products(self._product)
        self._passes: list[list[weakref.ref[Weights]]] = [[]]  # The latest is last.

    @classmethod
    def of_run(cls, state: State, **options: Any) -> "LazyHeads":
        """The heads of a run's model, and of the models that its `forward` and plugins hold."""
        if any(map(is_sharded, state.model.parameters())):
            raise UsageError(
                "LazyLogits cannot serve a sharded model: FSDP frees the head's weight before the "
                "logits are read. Leave LazyLogits out, or use DDP."
            )
        forward = state.arguments["forward"]
        roots = {"forward": forward, "plugins": list(state.hooks.plugins.values())}
        others = Walk(roots, skip=[state.model]).find(nn.Module).values()
        return cls(state.model, others, has_own_forward=forward is not None, **options)

    def __bool__(self) -> bool:
        return bool(self.widths)

    @contextmanager
    def lazy(self) -> Iterator[None]:
        """Make the heads lazy for one forward pass. Call `finish` after it."""
        # The engine holds a batch's output until the next one is made. Older logits were kept.
        self._settle(self._passes[:-1])
        for weights in self._latest():
            weights.protect()  # Its step may have been skipped.
        self._passes = [self._passes[-1], []]
        with ExitStack() as stack:
            # Any mode turns off the encoder's fast path, which gives other values for padding.
            if self._watches_all and (torch.is_grad_enabled() or not self._has_fast_path):
                stack.enter_context(self._mode)
            for module in () if self._watches_all else self.modules:
                stack.enter_context(_watching(module, self._mode))
            yield

    def finish(self, output: Output, split: str) -> Output:
        """The output of the pass, as the rest of the run may use it."""
        if not isinstance(output, Output):
            return output
        waiting = {weights for weights in self._latest() if weights.has_graph}
        for weights in _not_behind(output.loss if split == "train" else None, waiting):
            weights.protect()
        return (
            output.replace(prediction=_computed(output.prediction))
            if split == "predict"
            else output
        )

    def settle(self) -> None:
        """Compute the logits that anyone has kept, so that they can be saved like any tensor."""
        self._settle(self._passes)
        self._passes = [[]]

    def _settle(self, passes: list[list[weakref.ref[Weights]]]) -> None:
        for weights in [found for references in passes for found in _alive(references)]:
            kept = list(weights.tensors.values())
            weights.tensors.clear()
            for logits in kept:
                assert isinstance(logits, Lazy)
                logits.become_plain()

    def _latest(self) -> list[Weights]:
        return _alive(self._passes[-1])

    def _product(self, hidden: Any, weight: Any, bias: Any) -> Tensor | None:
        """Lazy logits, if this product is a head's."""
        dtype = self._dtype_if_head(hidden, weight, bias)
        if dtype is None or not can_defer():
            return None
        inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        trust = has_graph and not self._has_own_forward
        shared = (found for found in self._latest() if found.serves(weight, bias, dtype, trust))
        if (weights := next(shared, None)) is None:
            weights = Weights(weight, bias, dtype, self.work)
            self._passes[-1].append(weakref.ref(weights))
        if not trust:
            weights.copy()
        products = 1 + has_graph * (hidden.requires_grad + weight.requires_grad)
        self.work.plain += products * hidden.numel() * len(weight)
        return lazy_product(hidden, weights)

    def _dtype_if_head(self, hidden: Any, weight: Any, bias: Any) -> torch.dtype | None:
        """The dtype of the logits. None also for quantized weights, and for what torch refuses."""
        inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
        if not all(map(_is_ordinary, inputs)) or weight.ndim != 2 or hidden.ndim < 2:
            return None
        classes, features = weight.shape
        if classes not in self.widths or not classes > features == hidden.shape[-1]:
            return None
        if hidden.shape[:-1].numel() * classes < max(self._min_size, 1):
            return None
        if len({tensor.device for tensor in inputs}) > 1:
            return None
        if bias is not None and bias.shape != (classes,):
            return None
        dtypes, kind = {tensor.dtype for tensor in inputs}, hidden.device.type
        if torch.is_autocast_enabled(kind) and torch.float64 not in dtypes:
            return torch.get_autocast_dtype(kind)
        return dtypes.pop() if len(dtypes) == 1 else None


class _Products(TorchFunctionMode):
    """Offers each product with a matrix to `lazy_product(hidden, weight, bias)`."""

    stateless = True

    def __init__(self, lazy_product: Callable[[Any, Any, Any], Tensor | None]) -> None:
        super().__init__()
        self._lazy_product = lazy_product

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, logits = kwargs or {}, None
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function is F.linear and len(args) > 1:
            logits = self._lazy_product(*args[:2], args[2] if args[2:] else kwargs.get("bias"))
        elif function in _MATRIX_PRODUCTS and len(args) == 2 and not kwargs:
            logits = self._lazy_product(args[0], _parameter_transposed_in(args[1]), None)
        return function(*args, **kwargs) if logits is None else logits


def _parameter_transposed_in(matrix: Any) -> Tensor | None:
    """`weight`, if this is `weight.T`, with the gradient that a plain transposition gives."""
    weight = getattr(matrix, "_base", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim != 2:
        return None
    is_transposed = (matrix.shape, matrix.stride()) == (weight.shape[::-1], weight.stride()[::-1])
    if matrix.grad_fn is None:
        is_plain = not (weight.requires_grad and torch.is_grad_enabled())
    else:
        is_plain = getattr(matrix.grad_fn.next_functions[0][0], "variable", None) is weight
        is_plain &= matrix.grad_fn.name().startswith(("TBackward", "Transpose", "Permute"))
    return weight if is_transposed and is_plain else None


@contextmanager
def _watching(module: nn.Module, mode: TorchFunctionMode) -> Iterator[None]:
    """Have the mode on only inside the module, so that no other layer pays for it."""

    def enter(*_: object) -> None:
        if not torch.compiler.is_compiling():
            mode.__enter__()  # type: ignore[no-untyped-call]

    def leave(*_: object) -> None:
        if (
            not torch.compiler.is_compiling()
            and torch.overrides._get_current_function_mode() is mode
        ):
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    with (
        module.register_forward_pre_hook(enter),
        module.register_forward_hook(leave, prepend=True, always_call=True),
    ):
        try:
            yield
        finally:
            leave()  # torch calls no hook after a KeyboardInterrupt.


def _widths_of_heads(modules: list[nn.Module]) -> set[int]:
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    shapes = [(layer.out_features, layer.in_features) for layer in linear]
    shapes += [(m.num_embeddings, m.embedding_dim) for m in modules if isinstance(m, nn.Embedding)]
    # One layer may give two or three inputs side by side: a gate, or queries, keys and values.
    taken = {layer.in_features * parts for layer in linear for parts in (1, 2, 3)}
    return {width for width, features in shapes if width > features and width not in taken}


def _is_head(module: nn.Module, widths: set[int]) -> bool:
    return isinstance(module, nn.Linear) and module.out_features in widths


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in _DTYPES:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return not tensor.is_inference() and unpack_dual(tensor).tangent is None


def _alive(references: list[weakref.ref[Weights]]) -> list[Weights]:
    return [weights for reference in references if (weights := reference()) is not None]


def _not_behind(loss: object, weights: set[Weights]) -> set[Weights]:
    """Those that the loss's backward pass will not reach. The search finds the heads early."""
    missing, nodes = set(weights), [getattr(loss, "grad_fn", None)]
    seen = set(nodes)
    for node in nodes:
        if node is None or not missing:
            break
        if call := call_behind(node):
            missing.discard(call.weights)
        sources = {source for source, _ in node.next_functions} - seen - {None}
        seen |= sources
        nodes += sources
    return missing


def _computed(value: Any) -> Any:
    if not isinstance(value, Lazy):
        return map_children(value, _computed)
    recipe = value.recipe()  # Of `logits[:, -1]`, only those rows are needed.
    return value.plain() if recipe is None else recipe.compute().view(value.shape)
