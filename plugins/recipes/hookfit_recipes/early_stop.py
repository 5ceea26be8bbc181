"""Stopping when a score no longer improves."""

import copy
import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor, nn

from hookfit import (
    Monitor,
    Record,
    ResumeWarning,
    State,
    UsageError,
    get_weights,
    hookimpl,
    set_weights,
)


class EarlyStop:
    """Stop after `patience` validations in a row that do not improve on the best.

    Args:
        monitor: The record key to watch. A key of training, such as "train/loss", counts epochs.
        patience: How many of them end the run.
        min_delta: By how much a value must beat the best to be an improvement.
        mode: "min" or "max". It may be left out only for a key that ends in "loss".
        restore_best: Leave the model with the weights that scored best, if the run ends without
            an error. Its last checkpoint still holds those of the last step.

    Attributes:
        best: The best value so far, or None.
        best_step: The step that it was measured at.

    Example:
        fit(model, data, val=val, epochs=100, plugins=[EarlyStop(patience=5, restore_best=True)])
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = False,
    ) -> None:
        self.monitor = Monitor(monitor, mode)
        if not (hasattr(patience, "__index__") and patience >= 1):
            raise UsageError(
                f"EarlyStop has patience={patience!r}. Pass a whole number from 1, which stops "
                "at the first validation that does not improve."
            )
        if not (isinstance(min_delta, (float, Real)) and 0 <= min_delta < math.inf):
            raise UsageError(
                f"EarlyStop has min_delta={min_delta!r}. Pass 0 or more; mode= gives the direction."
            )
        self.patience, self.min_delta, self.restore_best = patience, min_delta, restore_best
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self._waited = 0
        self._weights: dict[str, Any] | None = None

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self.monitor.check(state)
        self._reset()

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if (value := self.monitor.read(state, record)) is None:
            return
        if self.monitor.improves(value, self.best, self.min_delta):
            self.best, self.best_step, self._waited = value, state.step, 0
            if self.restore_best:  # Still inside run_validation, so these are what was scored.
                self._weights = _copy_weights(state.model)
        else:
            self._waited += 1

    @hookimpl
    def get_stop_reason(self) -> str | None:
        if self._waited < self.patience:
            return None
        if self.best is None:
            return f"{self.monitor.key} has never been finite"
        return f"{self.monitor.key} has not improved on {self.best:.4g} of step {self.best_step}"

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        weights = self._weights
        if error is None and weights is not None:
            # Cleanups follow every on_fit_end, so a last checkpoint holds the last step's weights.
            state.add_cleanup(lambda: _restore(state.model, weights))

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": self.monitor.key,
            "mode": self.monitor.mode,
            "best": self.best,
            "best_step": self.best_step,
            "waited": self._waited,
            "weights": self._weights,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if Monitor(saved["monitor"], saved["mode"]) != self.monitor:
            cause = f"watched the {saved['mode']} of {saved['monitor']!r}"
        elif self.restore_best and saved["best"] is not None and saved["weights"] is None:
            cause = "kept no weights for restore_best"
        else:
            self.best, self.best_step = saved["best"], saved["best_step"]
            self._waited = saved["waited"]
            self._weights = saved["weights"] if self.restore_best else None
            return
        message = f"EarlyStop starts afresh: in the saved run it {cause}."
        warnings.warn(message, ResumeWarning, stacklevel=2)


def _restore(model: nn.Module, weights: Mapping[str, Any]) -> None:
    # The model may have more than was kept: a lazy layer can get its shape late.
    set_weights(model, {**get_weights(model), **weights})


def _copy_weights(model: nn.Module) -> dict[str, Any]:
    """The model's weights on the CPU, with one copy for those that are tied."""
    copies: dict[Any, Tensor] = {}

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        place = id(value) if value.is_sparse else (value.data_ptr(), value.shape, value.stride())
        if (place, value.dtype) not in copies:
            copies[place, value.dtype] = value.to("cpu", copy=True)
        return copies[place, value.dtype]

    return {name: copied(value) for name, value in get_weights(model).items()}
