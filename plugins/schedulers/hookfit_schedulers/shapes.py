"""The two schedules that most runs want, fitted to the run's length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from hookfit import State, UsageError
from hookfit.toolkit import check_number
from hookfit_schedulers.groups import Settings, rates
from hookfit_schedulers.schedule import Schedule


class WarmupCosine(Schedule):
    """Rise linearly to the optimizer's learning rate, then fall along half a cosine.

    Args:
        warmup: How long the rise takes: a whole number of steps, or a share of the run below 1.
        min_factor: The share of the optimizer's rate that the fall ends at.
        total_steps: The length of the curve, if it is not that of the run.
        optimizer: The index of the optimizer to schedule. The default is all of them.

    Example:
        fit(model, data, epochs=10, plugins=[WarmupCosine(warmup=100, min_factor=0.1)])
    """

    def __init__(
        self,
        warmup: float = 0.05,
        min_factor: float = 0.0,
        *,
        total_steps: int | None = None,
        optimizer: int | None = None,
    ) -> None:
        if not (isinstance(warmup, (float, Real)) and 0 <= warmup < 1) and not _is_count(warmup):
            raise UsageError(
                f"WarmupCosine has warmup={warmup!r}. Pass a whole number of steps, such as 100, "
                "or a share of the run below 1, such as 0.05."
            )
        min_factor = check_number(
            "min_factor", min_factor, at_least=0, at_most=1, owner="WarmupCosine"
        )
        options: dict[str, Any] = {"warmup": float(warmup), "min_factor": min_factor}
        if total_steps is not None:
            options["total_steps"] = check_number(
                "total_steps", total_steps, whole=True, at_least=1, owner="WarmupCosine"
            )
        super().__init__(_warmup_cosine, optimizer=optimizer, **options)

    def _build(self, state: State, starts: Sequence[Settings]) -> None:
        super()._build(state, starts)
        warmup, total = self.kwargs["warmup"], self._total or self.kwargs["total_steps"]
        # A run of one or two steps only tries the program out, and no warm-up fits into it.
        if 2 < total < warmup:
            self._watch.warn(
                "warm-up",
                f"has a warm-up of {warmup:.0f} steps, but the whole curve has only {total}. The "
                f"learning rate reaches only {total / warmup:.0%} of the optimizer's, and never "
                "decays. Pass a smaller warmup=, or a share of the run such as 0.05.",
            )


class OneCycle(Schedule):
    """Torch's `OneCycleLR` over the whole run.

    Args:
        max_lr: The peak, or one for each parameter group. The default is the optimizer's rate.
        optimizer: The index of the optimizer to schedule. The default is all of them.
        **kwargs: For `OneCycleLR`. Momentum is cycled only if the optimizer has it.

    Example:
        fit(model, data, epochs=10, plugins=[OneCycle(3e-3, pct_start=0.25)])
    """

    def __init__(
        self,
        max_lr: float | Sequence[float] | None = None,
        *,
        optimizer: int | None = None,
        **kwargs: Any,
    ) -> None:
        if max_lr is not None:
            for peak in max_lr if isinstance(max_lr, (list, tuple)) else [max_lr]:
                check_number("max_lr", peak, above=0, owner="OneCycle")
        super().__init__(OneCycleLR, "step", optimizer=optimizer, max_lr=max_lr, **kwargs)
        # OneCycleLR was passed above only so that the arguments are checked against its signature.
        self.factory = _one_cycle


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


@dataclass
class _Curve:
    """The factor of the learning rate after `done` steps. The fields' names are in checkpoints."""

    rise: int
    total: int
    floor: float

    def __call__(self, done: int) -> float:
        if done < self.rise:
            return (done + 1) / self.rise  # The first step has a rate above 0.
        progress = min((done - self.rise) / max(self.total - self.rise, 1), 1.0)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


def _warmup_cosine(
    optimizer: Optimizer, total_steps: int, warmup: float, min_factor: float
) -> LambdaLR:
    rise = round(warmup * total_steps if warmup < 1 else warmup)
    return LambdaLR(optimizer, _Curve(rise, total_steps, min_factor))


def _one_cycle(
    optimizer: Optimizer, max_lr: float | list[float] | None, **options: Any
) -> OneCycleLR:
    options.setdefault("cycle_momentum", bool({"momentum", "betas"} & optimizer.defaults.keys()))
    if options.get("pct_start", 0.3) * options.get("total_steps", 0) == 1:
        options["pct_start"] *= 1 - 1e-12  # Torch divides by zero for a rise of exactly one step.
    return OneCycleLR(optimizer, rates(optimizer) if max_lr is None else max_lr, **options)
