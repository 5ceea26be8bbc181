"""Trying something on a model, and putting everything back."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from hookfit.inspection.holders import Holder
from hookfit.inspection.journal import Journal
from hookfit.inspection.loaders import forget_workers
from hookfit.inspection.walk import Walk
from hookfit.tensors.modes import eval_mode, remember_modes, written_tensors
from hookfit.tensors.rng import Generators
from hookfit.tensors.trees import leaves


class Trial(ExitStack):
    """A context that afterwards puts the given objects, and every generator, back as they were.

    For a module that means its weights, gradients, buffers, modes and attributes, and for an
    optimizer its state and groups. For a function it is the outer variables that it names, and for
    any other object its attributes, as a `Journal` does. All is put back in place, so references
    stay valid. Inside the context, parameters start without gradients.

    It cannot undo what was written to a file, the position of an iterator, the first call of a
    lazy module, the sharding of a model, or in-place edits to more than 16 MiB of data.

    Args:
        *objects: Models, optimizers, loaders, plugins, functions or tensors.
        device: An accelerator whose generator is kept too, besides those that the modules are on.
        copy_on_write: Copy a parameter only just before an operation writes to it. That saves the
            copy of the weights and slows each operation, so it suits a few forward passes.
        copy_weights: With False, the values of parameters and of optimizers' state are neither
            copied nor put back. That suits repeated trials inside one that keeps the weights.

    Example:
        with Trial(model, optimizer, loader):
            loss = fit(model, loader, optimizer=optimizer, epochs=1).history[-1]["train/loss"]
    """

    def __init__(
        self,
        *objects: object,
        device: torch.device | str = "cpu",
        copy_on_write: bool = False,
        copy_weights: bool = True,
    ) -> None:
        super().__init__()
        self._objects, self._device = objects, torch.device(device)
        self._writes = _CopyOnWrite() if copy_on_write else None
        self._copies_weights = copy_weights
        self._seen: list[object] = []
        self._devices: set[torch.device] = set()

    def __enter__(self) -> "Trial":
        try:
            self._devices = {self._device}
            self.enter_context(Generators(devices=[self._device]).kept())
            self.keep(*self._objects)
            if self._writes is not None:
                self.callback(self._writes.undo)
                self.enter_context(self._writes)
        except BaseException:
            self.close()
            raise
        self.callback(self._seen.clear)
        return self

    def keep(self, *objects: object) -> None:
        """Also put these back, as they are now. It is for objects that the trial itself finds."""
        roots = {str(index): root for index, root in enumerate(objects)}
        walk = Walk(roots, skip=self._seen, parameters=True)
        weights = list(walk.find(nn.Parameter).values())
        for optimizer in walk.find(Optimizer).values():
            tensors = leaves(
                [[group["params"] for group in optimizer.param_groups], optimizer.state]
            )
            weights += [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        modules = list(walk.find(nn.Module).values())
        for module in modules:
            self._keep_module(module)
        self.enter_context(Journal(roots, skip=[*self._seen, *weights]))
        self.callback(remember_modes(modules))
        is_weight = {id(tensor): True for tensor in weights}
        for tensor in {
            id(found): found for found in (*weights, *walk.find(Tensor).values())
        }.values():
            self._keep_tensor(tensor, is_weight.get(id(tensor), False))
        for loader in walk.find(DataLoader).values():
            forget_workers(loader)  # Persistent ones would go on from where the trial left them.
        self._seen += [place.value for place in walk.places]

    def eval(self, *modules: nn.Module) -> None:
        """Put modules in eval mode for the rest of the trial, as validation does."""
        self.enter_context(eval_mode(modules))

    def _keep_module(self, module: nn.Module) -> None:
        """A journal sees a module's values by name, and not which of these tables holds each."""
        for table in (vars(module), module._parameters, module._buffers, module._modules):
            if isinstance(table, dict):  # TorchScript has its own kind.
                self.callback(Holder(table).write, dict(table))
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))

    def _keep_tensor(self, tensor: Tensor, is_weight: bool) -> None:
        """Its memory and gradient. The journal has the values of all but the weights."""
        if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        is_dense = tensor.layout == torch.strided
        if not tensor.is_leaf or tensor.is_nested or not (is_dense or is_weight):
            return
        if not tensor.is_cpu and tensor.device not in self._devices:
            self._devices.add(tensor.device)
            self.enter_context(Generators(devices=[tensor.device]).kept())
        data, values = tensor.data, None
        if is_weight and self._copies_weights:
            if self._writes is not None and type(data) is Tensor and is_dense:
                self._writes.watched.add(data.untyped_storage().data_ptr())
            else:
                values = data.to("cpu", copy=True)
        self.callback(_restore_tensor, tensor, data, values, tensor.grad, tensor.requires_grad)
        tensor.grad = None


class _CopyOnWrite(TorchDispatchMode):
    """Copies the part of a watched storage that an operation is about to write to."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.watched: set[int] = set()
        self._copies: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        for target in written_tensors(operator, args, kwargs):
            is_plain = type(target) in (Tensor, nn.Parameter) and target.layout == torch.strided
            if is_plain and target.untyped_storage().data_ptr() in self.watched:
                self._copies.append((target.detach(), target.detach().clone()))
        return operator(*args, **kwargs)

    def undo(self) -> None:
        while self._copies:
            target, values = self._copies.pop()
            target.data.copy_(values)


def _restore_tensor(
    tensor: Tensor, data: Tensor, values: Tensor | None, gradient: Tensor | None, learns: bool
) -> None:
    tensor.grad = None
    if values is not None:
        data = data.copy_(values) if data.layout == torch.strided else values.to(data.device)
    tensor.data = data
    tensor.requires_grad, tensor.grad = learns, gradient
