"""Logging the learning rate of every parameter group."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hookfit import Record, State, hookimpl


class LogRates:
    """Add each parameter group's learning rate to the records.

    The record's own `lr` is that of the first group. This adds `lr/0`, `lr/1` and so on, counted
    over all optimizers, with the values that the latest step used. A group that has a `"name"` is
    logged as `lr/<name>`.

    Example:
        groups = [{"params": body, "name": "body"}, {"params": head, "name": "head", "lr": 1e-2}]
        fit(model, data, optimizer=torch.optim.Adam(groups), plugins=["log-rates", "csv"])
    """

    reports_only = True

    def __init__(self) -> None:
        self._rates: dict[str, float | Tensor] = {}

    @hookimpl
    def on_fit_setup(self) -> None:
        self._rates = {}

    # First, before any hook steps a scheduler.
    @hookimpl(tryfirst=True)
    def on_step_end(self, state: State) -> None:
        self._rates = {}
        groups = (group for optimizer in state.optimizers for group in optimizer.param_groups)
        for index, group in enumerate(groups):
            key, rate = f"lr/{group.get('name', index)}", group.get("lr")
            if key in self._rates:
                key += f"#{index}"
            # A scheduler changes a tensor in place. Reading it now would wait for the device.
            copied = rate.clone() if isinstance(rate, Tensor) else rate
            self._rates[key] = math.nan if copied is None else copied

    @hookimpl
    def transform_record(self, record: Record) -> Mapping[str, Any] | None:
        return {**record, **self.state_dict()} if "lr" in record else None

    def state_dict(self) -> dict[str, float]:
        return {key: float(rate) for key, rate in self._rates.items()}

    def load_state_dict(self, saved: Mapping[str, float]) -> None:
        self._rates = dict(saved)
