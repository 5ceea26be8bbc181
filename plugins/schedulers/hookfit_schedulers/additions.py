"""Noticing a parameter group that is added just before an update."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class AdditionWatch:
    """After `optimizer.add_param_group`, calls `before_update` as each update begins, until `rest`.

    No hook of a schedule comes between two calls of `train_step`, or inside a step. A permanent
    hook on the optimizer would do, but it would slow down every step.
    """

    def __init__(self, optimizer: Optimizer, before_update: Callable[[], None]) -> None:
        self._optimizer, self._before_update = optimizer, before_update
        self._handle: RemovableHandle | None = None
        self._add = optimizer.add_param_group
        self._was_patched = "add_param_group" in vars(optimizer)
        vars(optimizer)["add_param_group"] = self._add_and_watch

    def _add_and_watch(self, param_group: dict[str, Any]) -> None:
        self._add(param_group)
        self.rest()
        with suppress(AttributeError):  # A wrapper that skips Optimizer.__init__ takes no hooks.
            self._handle = self._optimizer.register_step_pre_hook(lambda *_: self._before_update())

    def rest(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def close(self) -> None:
        """Leave the optimizer as it was found."""
        self.rest()
        if self._was_patched:
            vars(self._optimizer)["add_param_group"] = self._add
        else:
            vars(self._optimizer).pop("add_param_group", None)
