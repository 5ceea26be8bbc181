"""Reading and setting the plain values that modules, objects and functions hold."""

from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from hookfit.builtin.changes.storable import MOST_ITEMS
from hookfit.toolkit import OuterVariables, is_a, own_attributes, plain_name

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def holders_in_modules(roots: Mapping[str, object]) -> dict[str, object]:
    """Every submodule of the roots that are modules, and the roots that are plain objects."""
    holders: dict[str, object] = {}
    for owner, root in roots.items():
        if is_a(root, nn.Module):
            # A torch.compile wrapper comes first, and is overwritten by the module inside it.
            for name, module in root.named_modules():
                holders[plain_name(f"{owner}.{name}").rstrip(".")] = module
        elif _is_plain_object(root):
            holders[owner] = root
    return holders


def holders_in_hooks(roots: Mapping[str, object]) -> dict[str, object]:
    """The roots that are objects. For a function, its outer variables and the objects in them."""
    holders: dict[str, object] = {}
    for owner, root in roots.items():
        if is_a(root, FunctionType):
            holders[owner] = variables = OuterVariables(root)
            for name, value in variables.items():
                if (type(value) is dict and len(value) <= MOST_ITEMS) or _is_plain_object(value):
                    holders[f"{owner}.{name}"] = value
        elif _is_plain_object(root):
            holders[owner] = root
    return holders


def values_of(holder: object) -> dict[str, Any]:
    """A copy of a holder's attributes. A module's include its non-persistent buffers."""
    found = _namespace(holder)
    if not is_a(holder, nn.Module):
        return {name: value for name, value in list(found.items()) if type(name) is str}
    values = {name: value for name, value in found.items() if name not in _OF_EVERY_MODULE}
    unsaved = sorted(holder._non_persistent_buffers_set)
    return values | {name: holder._buffers[name] for name in unsaved if name in holder._buffers}


def assign(holder: object, name: str, value: object) -> None:
    if is_a(holder, nn.Module):
        setattr(holder, name, value)
    else:
        _namespace(holder)[name] = value


def _namespace(holder: object) -> dict[str, Any]:
    return holder if is_a(holder, dict) else own_attributes(holder) or vars(holder)


def _is_plain_object(value: object) -> bool:
    is_other = is_a(value, (type, ModuleType, Tensor, FunctionType, MethodType))
    return not is_other and own_attributes(value) is not None
