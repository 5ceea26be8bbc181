"""Which scheduler objects can be used, and how each is stepped."""

import copy
import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookfit import UsageError
from hookfit_schedulers import groups


def takes_count(scheduler: object) -> bool:
    """Whether it has timm's interface, `step(epochs_done)` and `step_update(steps_done)`."""
    return hasattr(scheduler, "step_update") and _step_needs_arguments(scheduler)


def step_by_count(scheduler: Any, interval: str, done: int) -> None:
    if interval == "step":
        scheduler.step_update(done)
    else:
        scheduler.step(done)


def copy_for_trial(value: Any, optimizer: Optimizer) -> Any:
    """A copy of a scheduler that can be stepped without moving the original.

    Schedulers inside it are copied too. The optimizer and any functions are shared, which
    `copy.deepcopy` would not do.
    """
    if type(value) in (list, tuple):
        return type(value)(copy_for_trial(item, optimizer) for item in value)
    if not (hasattr(value, "step") and any(each is optimizer for each in _attributes(value))):
        return value
    new = copy.copy(value)
    vars(new).update({key: copy_for_trial(item, optimizer) for key, item in vars(value).items()})
    return new


def check_scheduler(scheduler: object, optimizer: Optimizer, interval: str) -> None:
    kind, counted = type(scheduler).__name__, takes_count(scheduler)
    parts = _attributes(scheduler) if counted else [scheduler]
    if any(isinstance(each, ReduceLROnPlateau) for each in parts):
        raise UsageError(f"Schedule cannot step {kind}, which needs a score. Use Plateau(monitor).")
    if not callable(getattr(scheduler, "step", None)):
        raise UsageError(
            f"Schedule's factory returned a {kind}, which has no step(). Return a scheduler. For "
            "a function of the step, use Schedule(LambdaLR, lr_lambda=function)."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError(
            f"Schedule's factory returned a {kind} for another optimizer than the one it was "
            "given. Build it on the factory's first argument."
        )
    if counted:
        by_epoch = interval == "epoch"
        if bool(getattr(scheduler, "t_in_epochs", by_epoch)) != by_epoch:
            raise UsageError(
                f"{kind} has t_in_epochs={not by_epoch}, so it would ignore a Schedule with "
                f"interval={interval!r}. Pass interval='epoch' with t_in_epochs=True, or "
                "interval='step' with t_in_epochs=False."
            )
    elif _step_needs_arguments(scheduler):
        raise UsageError(
            f"Schedule cannot step {kind}, whose step() needs arguments. Step it in an "
            "on_step_end or on_epoch_end hook of your own."
        )
    else:
        _check_no_lr_scale(kind, optimizer)


def _check_no_lr_scale(kind: str, optimizer: Optimizer) -> None:
    """timm's layer decay leaves an `lr_scale` in each group, which only its schedulers apply."""
    param_groups = optimizer.param_groups
    scales = {group.get("lr_scale", 1) for group in param_groups}
    if len(scales) == 1 or "lr_scale" in getattr(optimizer, "defaults", ()):
        return
    initial = {float(group.get("initial_lr", 0)) for group in param_groups}
    if len(initial) == len(set(groups.rates(optimizer))) == 1:
        raise UsageError(
            f"The parameter groups have different lr_scale values, which {kind} ignores: all "
            "would train at the same rate. Use one of timm's schedulers, or apply the scales "
            "first: for group in optimizer.param_groups: group['lr'] *= group.pop('lr_scale', 1)"
        )


def _step_needs_arguments(scheduler: Any) -> bool:
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return True
    return False


def _attributes(value: object) -> list[object]:
    return list(getattr(value, "__dict__", {}).values())
