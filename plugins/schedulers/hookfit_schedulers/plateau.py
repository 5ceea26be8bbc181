"""Lowering the learning rate when a score stops improving."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookfit import Monitor, Record, ResumeWarning, State, UsageError, hookimpl
from hookfit_schedulers import groups

# The rest of its state is its arguments, which a resumed run may change.
_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Plateau:
    """Step torch's `ReduceLROnPlateau` once for each validation.

    Args:
        monitor: The record key to watch.
        mode: "min" or "max". It may be left out only for a key that ends in "loss".
        factor: What the rate is multiplied by.
        patience: How many validations without improvement pass. The next one lowers the rate.
        optimizer: The place of the one optimizer to schedule, from 0. The default is all of them.
        **kwargs: For `ReduceLROnPlateau`: `threshold`, `cooldown`, `min_lr` and so on.

    Attributes:
        schedulers: Those of the current or latest run, one for each optimizer.

    Example:
        fit(model, data, val=val, epochs=50, plugins=[Plateau(factor=0.5, patience=2)])
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: str | None = None,
        *,
        factor: float = 0.1,
        patience: int = 10,
        optimizer: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.monitor = Monitor(monitor, mode)
        groups.check_choice("Plateau", optimizer)
        if not (isinstance(factor, (int, float)) and 0 < factor < 1):
            raise UsageError(f"Plateau has factor={factor!r}. Pass a number between 0 and 1.")
        if not (hasattr(patience, "__index__") and patience >= 0):
            raise UsageError(f"Plateau has patience={patience!r}. Pass a whole number from 0.")
        known = list(inspect.signature(ReduceLROnPlateau).parameters)
        if unknown := [key for key in kwargs if key not in known]:
            raise UsageError(f"Plateau has no argument {unknown[0]!r}. It has {', '.join(known)}.")
        self.optimizer = optimizer
        self.kwargs = {"mode": self.monitor.mode, "factor": factor, "patience": patience, **kwargs}
        self.schedulers: list[ReduceLROnPlateau] = []
        self._loaded = False

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self.monitor.check(state)
        optimizers = groups.chosen("Plateau", self.optimizer, state)
        self.schedulers = [ReduceLROnPlateau(each, **self.kwargs) for each in optimizers]
        for optimizer in optimizers:
            groups.rewind(optimizer, state)
        self._loaded = False

    @hookimpl
    def on_fit_start(self, state: State) -> None:
        # The snapshot may hold the spent rate of a schedule that is gone.
        if state.resumed and not self._loaded:
            others = [each for each in state.hooks.plugins.values() if each is not self]
            if not any(hasattr(each, "schedulers") for each in others):
                for scheduler in self.schedulers:
                    groups.rewind(scheduler.optimizer, state)

    @hookimpl(trylast=True)
    def on_record(self, state: State, record: Record) -> None:
        if (value := self.monitor.read(state, record)) is not None:
            for scheduler in self.schedulers:
                # Torch would take an infinity for a best that nothing can beat.
                scheduler.step(value if math.isfinite(value) else math.nan)

    def state_dict(self) -> dict[str, Any]:
        progress = {key: getattr(each, key) for each in self.schedulers[:1] for key in _PROGRESS}
        return {"monitor": self.monitor.key, "mode": self.monitor.mode, "progress": progress}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._loaded = True
        if Monitor(saved["monitor"], saved["mode"]) == self.monitor:
            for scheduler in self.schedulers:
                vars(scheduler).update(saved["progress"])
        else:
            warnings.warn(
                f"Plateau watched the {saved['mode']} of {saved['monitor']!r} and now watches the "
                f"{self.monitor.mode} of {self.monitor.key!r}, so its patience starts afresh.",
                ResumeWarning,
                stacklevel=2,
            )
