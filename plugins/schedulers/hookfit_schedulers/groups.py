"""The settings in an optimizer's parameter groups, which is what schedulers change."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookfit import State, UsageError

Settings = list[dict[str, Any]]

_MEMBERS = ("params", "param_names")
_LEFT_AT = "_hookfit_left_at"


def check_choice(owner: str, choice: Any) -> None:
    if choice is not None and (type(choice) is not int or choice < 0):
        raise UsageError(
            f"{owner} got a {type(choice).__name__} for optimizer=. Pass the optimizer's place in "
            "the list given to fit, from 0, or leave it out to schedule every optimizer."
        )


def chosen(owner: str, choice: int | None, state: State) -> Sequence[Optimizer]:
    if choice is None:
        return state.optimizers
    if choice >= len(state.optimizers):
        raise UsageError(
            f"{owner} has optimizer={choice}, but the run's last optimizer is number "
            f"{len(state.optimizers) - 1}. They count from 0."
        )
    return [state.optimizers[choice]]


def rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def put(group: dict[str, Any], key: str, value: Any) -> None:
    """Set a value. A tensor keeps its identity, since a compiled step may hold on to it."""
    if isinstance(group.get(key), Tensor):
        group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
    else:
        group[key] = _own(value)


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def read_settings(optimizer: Optimizer) -> Settings:
    return [
        {key: _own(value) for key, value in group.items() if key not in _MEMBERS}
        for group in optimizer.param_groups
    ]


def write_settings(optimizer: Optimizer, settings: Sequence[Mapping[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=False):
        for key in group.keys() - values.keys() - set(_MEMBERS):
            del group[key]
        for key, value in values.items():
            put(group, key, value)


def rewind(optimizer: Optimizer, state: State) -> None:
    """Take a used optimizer back to its rates before a schedule, except those set since.

    Left alone, some torch schedulers would start from the spent rate, which is often 0, and
    others from the old `initial_lr`, whatever the caller has set.
    """
    left_at = dict(enumerate(vars(optimizer).pop(_LEFT_AT, ())))
    for index, group in enumerate(optimizer.param_groups):
        if "initial_lr" in group:
            first = group.pop("max_lr", group.pop("initial_lr"))
            if index not in left_at or left_at[index] == float(group["lr"]):
                put(group, "lr", first)
    state.add_cleanup(lambda: vars(optimizer).update({_LEFT_AT: rates(optimizer)}))
