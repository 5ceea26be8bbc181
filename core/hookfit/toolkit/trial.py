"""Trying something on a model, and putting everything back."""

import copy
import functools
import random
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from hookfit.inspection.buffers import buffers_kept
from hookfit.inspection.generators import generator_kinds
from hookfit.inspection.insides import OF_EVERY_MODULE
from hookfit.inspection.loaders import forget_workers
from hookfit.inspection.variables import OuterVariables
from hookfit.tensors.modes import eval_mode, remember_modes, written_tensors
from hookfit.tensors.rng import Generators
from hookfit.tensors.trees import leaves
from hookfit.values.state import State

_DEPTH = 6
_MOST_FOLLOWED = 64  # A longer container holds data. Its items are put back, but not their insides.
_MOST_COPIED = 2**16
_LARGEST_COPIED = 2**24  # In bytes. A larger tensor that is no weight or optimizer state is data.
_LEFT_ALONE = (bool, int, float, str, bytes, type(None), type, ModuleType, State)
_MISSING = object()


class Trial(ExitStack):
    """A context that afterwards puts the given objects, and every generator, back as they were.

    For a module that means its weights, gradients, buffers, modes and attributes, and for an
    optimizer its state and groups. For a function it is the outer variables that it names, and for
    any other object its attributes, six levels deep. All is put back in place, so references stay
    valid. Inside the context, parameters start without gradients.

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
        self._seen: dict[int, object] = {}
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
        for root in objects:
            self._keep(root, _DEPTH)

    def eval(self, *modules: nn.Module) -> None:
        """Put modules in eval mode for the rest of the trial, as validation does."""
        self.enter_context(eval_mode(modules))

    def _keep(self, value: Any, depth: int) -> None:
        if isinstance(value, _LEFT_ALONE) or id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            return self._keep_tensor(value, is_weight=isinstance(value, nn.Parameter))
        if not depth:
            return
        self._seen[id(value)] = value
        inside: Sequence[object] = ()
        if isinstance(value, nn.Module):
            inside = self._keep_module(value)
        elif isinstance(value, generator_kinds()):
            if not isinstance(value, random.SystemRandom):
                self.enter_context(Generators({"": value}).kept())
        elif isinstance(value, (list, dict, set, deque, tuple)):
            if len(value) <= _MOST_COPIED and not isinstance(value, tuple):
                self._keep_items(value)
            if len(value) <= _MOST_FOLLOWED:
                inside = list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, FunctionType):
            if not _is_library(value.__module__):
                variables = OuterVariables(value)
                self.callback(_restore_variables, value, dict(variables))
                inside = list(variables.values())
        elif isinstance(value, MethodType):
            inside = [value.__self__]
        elif isinstance(value, functools.partial):
            inside = [value.func, *value.args, *value.keywords.values()]
        elif hasattr(type(value), "__array_interface__") and getattr(value, "shape", None):
            if value.nbytes <= _LARGEST_COPIED and value.flags.writeable:
                self.callback(value.__setitem__, ..., value.copy())
        elif isinstance(getattr(value, "__dict__", None), dict) and not _is_shared(value):
            inside = self._keep_object(value)
        for inner in inside:
            self._keep(inner, depth - 1)

    def _keep_object(self, value: object) -> list[object]:
        self._keep_items(vars(value))
        if isinstance(value, DataLoader):
            forget_workers(value)  # Persistent ones would go on from where the trial left them.
        if isinstance(value, Optimizer):
            groups = [group["params"] for group in value.param_groups]
            for leaf in leaves([groups, value.state]):
                if isinstance(leaf, Tensor):
                    self._keep_tensor(leaf, is_weight=True)
            for holder in (*value.param_groups, *value.state.values()):
                self._keep(holder, _DEPTH)
        return list(vars(value).values())

    def _keep_module(self, root: nn.Module) -> list[object]:
        """Return the values of the attributes that are not torch's own."""
        modules = [
            module for module in root.modules() if module is root or id(module) not in self._seen
        ]
        others: list[object] = []
        for module in modules:
            self._seen[id(module)] = module
            attributes = vars(module)
            for table in (attributes, module._parameters, module._buffers, module._modules):
                if isinstance(table, dict):  # TorchScript has its own kind.
                    self._keep_items(table)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            others += [attributes[name] for name in attributes.keys() - OF_EVERY_MODULE]
            for parameter in module._parameters.values():
                if parameter is not None:
                    self._keep_tensor(parameter, is_weight=True)
        # BatchNorm's kernels do not declare that they write, so buffers are always copied.
        self.enter_context(buffers_kept([module for module in modules if len(module._buffers)]))
        self.callback(remember_modes([root]))
        return others

    def _keep_items(self, container: Any) -> None:
        items = dict(container) if isinstance(container, dict) else list(container)
        self.callback(_restore_items, container, items)

    def _keep_tensor(self, tensor: Tensor, is_weight: bool) -> None:
        if id(tensor) in self._seen or is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        self._seen[id(tensor)] = tensor
        is_dense = tensor.layout == torch.strided
        if not tensor.is_leaf or tensor.is_nested or not (is_dense or is_weight):
            return
        if not tensor.is_cpu and tensor.device not in self._devices:
            self._devices.add(tensor.device)
            self.enter_context(Generators(devices=[tensor.device]).kept())
        data, values = tensor.data, None
        if is_weight and not self._copies_weights:
            pass
        elif self._writes is not None and type(data) is Tensor and is_dense:
            self._writes.watched.add(data.untyped_storage().data_ptr())
        elif is_weight or (data.nbytes <= _LARGEST_COPIED and 0 not in data.stride()):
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


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy")


def _is_shared(value: object) -> bool:
    """Whether this is a queue, a thread, a logger or the like, which others may be using."""
    package = type(value).__module__.partition(".")[0]
    return package in sys.stdlib_module_names and package not in ("types", "argparse")


def _restore_items(container: Any, items: Any) -> None:
    """Write only if something has changed: the container may be read-only."""
    is_dict = isinstance(container, dict)
    if len(container) == len(items):
        if is_dict and all(container.get(key, _MISSING) is item for key, item in items.items()):
            return
        if not is_dict and all(a is b for a, b in zip(container, items, strict=True)):
            return
    container.clear()
    if is_dict:
        for key, item in items.items():  # A Counter's update() would add.
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _restore_variables(function: FunctionType, values: Mapping[str, object]) -> None:
    variables = OuterVariables(function)
    for name, value in values.items():
        if variables.get(name, _MISSING) is not value:
            variables[name] = value


def _restore_tensor(
    tensor: Tensor, data: Tensor, values: Tensor | None, gradient: Tensor | None, learns: bool
) -> None:
    tensor.grad = None
    if values is not None:
        data = data.copy_(values) if data.layout == torch.strided else values.to(data.device)
    tensor.data = data
    tensor.requires_grad, tensor.grad = learns, gradient
