"""Reading an optimizer's settings, and loading its state."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit.tensors.weights import is_sharded, sharded_like
from hookfit.values.types import StateDict


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]


def hyperparameters(optimizers: Iterable[Optimizer]) -> dict[str, float | tuple[float, ...]]:
    """The numbers in the parameter groups, by names such as `lr` and, for group 1, `lr[1]`."""
    found: dict[str, float | tuple[float, ...]] = {}
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for index, (optimizer, group) in enumerate(groups):
        for key in group.keys() & getattr(optimizer, "defaults", group).keys():
            value = group[key]
            numbers = value if isinstance(value, tuple) else (value,)
            if all(_is_number(number) for number in numbers):
                name = f"{key}[{index}]" if index else key
                found[name] = tuple(map(float, value)) if value is numbers else float(value)
    return dict(sorted(found.items()))


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """If the model has moved to another device, move the optimizer's existing state after it."""
    for parameter, values in optimizer.state.items():
        if any(
            isinstance(value, Tensor) and value.ndim and value.device != parameter.device
            for value in values.values()
        ):
            return load_optimizer(optimizer, optimizer.state_dict())


def load_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    """`load_state_dict`, keeping each tensor's dtype and giving it its parameter's layout."""
    optimizer.load_state_dict(saved)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of([optimizer]), strict=True):
        for key, value in saved["state"].get(number, {}).items():
            if isinstance(value, Tensor) and key != "step" and value.layout == torch.strided:
                optimizer.state[parameter][key] = _laid_out_like(parameter, value)


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    if is_lazy(parameter) or not value.ndim or value.shape != parameter.shape:
        return value.to(parameter.device)
    fitted: Tensor = sharded_like(parameter, value)
    if fitted is value and is_sharded(value):  # Shards that fit are never held twice.
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=fitted.dtype).copy_(fitted)
