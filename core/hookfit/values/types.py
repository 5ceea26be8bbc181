"""Names for the types that hookfit's functions take."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookfit.values.output import Output

# Tensors and other values in any nesting of tuples, lists, mappings and dataclasses.
Tree: TypeAlias = Any
Batch: TypeAlias = Any
"""Whatever the data yields. Only the model, `forward=` and hooks know its structure."""
# A scalar. It stays a tensor where reading it would make the host wait for the device.
Number: TypeAlias = float | Tensor
# What a `state_dict()` method returns.
StateDict: TypeAlias = dict[str, Any]


class Indexable(Protocol):
    """A map-style dataset."""

    def __getitem__(self, index: Any, /) -> object: ...


class Stateful(Protocol):
    """A plugin, loss or loader whose state goes into the snapshot."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, saved: StateDict, /) -> object: ...


class SetMetric(Protocol):
    """A metric over a whole validation set, as torchmetrics has them."""

    update: Callable[..., object]

    def compute(self) -> object: ...

    def reset(self) -> None: ...


Batches: TypeAlias = Iterable[Batch]
Data: TypeAlias = Batches | Indexable
"""Batches; or, together with `batch_size=`, a dataset or a tuple of tensors or arrays."""
# Validation sets by name. A single set has the name None.
NamedSets: TypeAlias = Mapping[str | None, Batches]
Split: TypeAlias = Literal["train", "val", "predict"]

LossFunction: TypeAlias = Callable[[Tree, Tree], Tensor]
ForwardFunction: TypeAlias = Callable[[Any, Batch], Tensor | Output]
WeightFunction: TypeAlias = Callable[[Batch], Number]
# `val_predict(model, batch)`, which returns a prediction and its target.
PredictFunction: TypeAlias = Callable[[Any, Batch], tuple[Tree, Tree]]
# Cuts a batch into pieces.
SplitFunction: TypeAlias = Callable[[Batch], Sequence[Batch]]
Compute: TypeAlias = Callable[[SplitFunction], torch.OutOfMemoryError | None]
"""What `run_gradients` and `run_inference` are given."""
BatchMetric: TypeAlias = Callable[[Tree, Tree], object]
MetricsLike: TypeAlias = Mapping[str, BatchMetric | SetMetric] | SetMetric
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]
OptimizerLike: TypeAlias = Optimizers | Callable[[Any], Optimizers]
DeviceLike: TypeAlias = torch.device | str | int
PathLike: TypeAlias = str | os.PathLike[str]
PluginLike: TypeAlias = str | Callable[..., object] | object
"""An installed plugin's name, a `@hookimpl` function, or any object or module with such members."""
Plugins: TypeAlias = Iterable[PluginLike] | PluginLike


def has_state(value: object) -> TypeGuard[Stateful]:
    """Whether `value` has both `state_dict` and `load_state_dict`.

    Example:
        saved = loader.state_dict() if has_state(loader) else None
    """
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
