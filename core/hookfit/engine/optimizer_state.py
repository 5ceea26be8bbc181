"""Reading an optimizer's settings, and loading its state."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit.tensors.trees import leaves, map_tensors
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
    if any(
        _is_left_behind(parameter, key, value)
        for parameter, values in optimizer.state.items()
        for key, value in values.items()
    ):
        load_optimizer(optimizer, optimizer.state_dict())
    for group in optimizer.param_groups:
        _place_settings(group, _settings_on_device(group))


def _is_left_behind(parameter: Tensor, key: str, value: object) -> bool:
    """torch keeps the step on the CPU on purpose, and other scalars beside a larger parameter."""
    if not isinstance(value, Tensor) or value.device == parameter.device:
        return False
    return bool(value.ndim) or (not parameter.ndim and key != "step")


def load_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    """`load_state_dict`, keeping each tensor's dtype and giving it its parameter's layout."""
    on_device = [_settings_on_device(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    for group, names in zip(optimizer.param_groups, on_device, strict=False):
        _place_settings(group, names)
    if not has_torchs_layout(saved):
        return
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of([optimizer]), strict=True):
        values, live = saved["state"].get(number), optimizer.state.get(parameter, {})
        for key, value in values.items() if isinstance(values, dict) else ():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if is_dense and key != "step" and key in live:
                live[key] = _laid_out_like(parameter, value)


def remember_setting_tensors(optimizers: Iterable[Optimizer]) -> Callable[[], None]:
    """A function that gives the groups their own tensors back, where those have the loaded value.

    Loading puts a copy in the place of an `lr` that is a tensor. A hook that holds the tensor, and
    changes it in place, would no longer reach the optimizer.
    """
    given = [
        (optimizer, index, key, value)
        for optimizer in optimizers
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if isinstance(value, Tensor)
    ]

    def put_back() -> None:
        for optimizer, index, key, tensor in given:
            group = optimizer.param_groups[index]
            if isinstance(group.get(key), Tensor) and torch.equal(group[key].cpu(), tensor.cpu()):
                group[key] = tensor

    return put_back


def _settings_on_device(group: StateDict) -> set[str]:
    """The settings that belong on the parameters' device, if they are tensors as `lr` may be."""
    names = {
        key
        for key, value in group.items()
        if key != "params"
        and any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in leaves(value))
    }
    if "lr" in names or group.get("capturable"):
        names |= {"lr", "initial_lr"}  # A scheduler adds the second, and computes `lr` from it.
    return names


def _place_settings(group: StateDict, names: set[str]) -> None:
    if group["params"]:
        device = group["params"][0].device
        for key in names & group.keys():
            group[key] = map_tensors(group[key], lambda tensor: tensor.to(device))


def has_torchs_layout(saved: StateDict) -> bool:
    """An optimizer that wraps another may lay out its `state_dict` in any way."""
    groups = saved.get("param_groups")
    has_groups = isinstance(groups, list) and all("params" in group for group in groups)
    return has_groups and isinstance(saved.get("state"), dict)


def saved_groups(saved: object) -> list[StateDict]:
    """The first parameter groups in a `state_dict`, however deep they lie."""
    if isinstance(saved, dict) and isinstance(saved.get("param_groups"), list):
        return list(saved["param_groups"])
    inner = saved.values() if isinstance(saved, dict) else ()
    return next(filter(None, map(saved_groups, inner)), [])


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    is_compressed = type(value) is not Tensor and not is_sharded(value)  # Such as 8-bit state.
    if is_compressed or is_lazy(parameter) or not value.ndim or value.shape != parameter.shape:
        return value.to(parameter.device)
    fitted: Tensor = sharded_like(parameter, value)
    if fitted is value and is_sharded(value):  # Shards that fit are never held twice.
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=fitted.dtype).copy_(fitted)
