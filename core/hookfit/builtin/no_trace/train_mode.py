"""Going back to train mode after a hook has called `model.eval()`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class TrainMode:
    """A hook that switches the whole model to eval mode wants to use it, and not to freeze it."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, list(model.modules())
        self._frozen = [module for module in self._modules if not module.training]

    def guard(self, plugin: str, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """For `state.hooks.intercept`. A wrapper may switch the mode for the work that it wraps."""
        if inspect.isgeneratorfunction(function) or hook == "on_fit_end":
            return function
        model = self._model

        def guarded(*arguments: object) -> object:
            if not model.training:
                return function(*arguments)
            self._frozen = [module for module in self._modules if not module.training]
            try:
                return function(*arguments)
            finally:
                if not model.training:
                    self.restore()

        return guarded

    def restore(self) -> None:
        if not self._model.training:
            frozen = set(map(id, self._frozen))
            for module in self._model.modules():  # Parents come before their children.
                if module.training == (id(module) in frozen):
                    module.train(not module.training)
