"""Walking nested containers without changing their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_children(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type with `change` applied to its items. Anything else, as it is."""
    if isinstance(value, (list, tuple)):
        items = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = {key: change(item) for key, item in value.items()}
        if not isinstance(value, dict):
            return _rebuild_mapping(value, changed)
        new = copy.copy(value)
        dict.update(new, changed)
        if getattr(new, "__dict__", None):
            # Attribute dicts keep a second reference to each item.
            vars(new).update({key: changed[key] for key in vars(new).keys() & changed.keys()})
        return new
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, change(getattr(value, field.name)))
        return instance
    return value


def _rebuild_mapping(value: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    # A shallow copy of a class that wraps a dict shares that dict, unless the class sees to it.
    if isinstance(value, MutableMapping) and hasattr(value, "__copy__"):
        new = copy.copy(value)
        new.update(items)
        return new
    return type(value)(items)  # type: ignore[call-arg]


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """`value` in new containers of the same types, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    return map_children(value, lambda item: map_tensors(item, change))


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is not itself a container, in order."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch, keeping its types at any depth. An object's own `.to` is preferred.

    Example:
        batch = to_device({"image": image, "names": ["a", "b"]}, state.device)
    """
    kind = type(batch)
    if kind is tuple or kind is list:
        for item in batch:
            if type(item) is not Tensor or item.device != device:
                return kind([to_device(item, device) for item in batch])
        return batch
    if isinstance(batch, Tensor):
        # A copy to the CPU that does not block could be read before it has arrived.
        return batch.to(device, non_blocking=device.type != "cpu")
    if callable(getattr(kind, "to", None)):
        moved = batch.to(device)
        return batch if moved is None else moved
    return map_children(batch, lambda item: to_device(item, device))
