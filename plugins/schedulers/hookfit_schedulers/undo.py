"""Putting modules and optimizers back as they were, in place."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Undo(ExitStack):
    """A context that restores, on exit, the modules and optimizers that were saved in it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[int] = set()

    def save_module(self, root: nn.Module) -> None:
        self._save_tensors([*root.parameters(), *root.buffers()])
        for module in root.modules():
            # A forward pass or a device move may assign a new tensor to the buffer's name.
            for name, buffer in module.named_buffers(recurse=False):
                self.callback(setattr, module, name, buffer)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))

    def save_optimizer(self, optimizer: Optimizer) -> None:
        """Give the optimizer copies of its groups and state to work on."""
        state, groups = dict(optimizer.state), list(optimizer.param_groups)
        parameters = [each for group in groups for each in group["params"]]
        self._save_tensors(parameters)

        def install(state: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
            optimizer.state.clear()
            optimizer.state.update(state)
            optimizer.param_groups[:] = groups

        self.callback(install, state, groups)
        install(*copy.deepcopy((state, groups), {id(each): each for each in parameters}))

    def _save_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._seen and not nn.parameter.is_lazy(tensor):
                self._seen.add(id(tensor))
                data = tensor.data
                kept = data.to("cpu", copy=True)
                self.callback(_restore, tensor, data, kept, tensor.grad if tensor.is_leaf else None)
                if tensor.is_leaf:
                    tensor.grad = None


def _restore(tensor: Tensor, data: Tensor, kept: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data.copy_(kept)
    tensor.grad = gradient
