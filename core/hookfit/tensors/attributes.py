"""Values that a run changes and that no `state_dict` holds, such as a dropout's `p`."""

import inspect
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit.tensors.fingerprint import fingerprint
from hookfit.tensors.placement import back_to_devices, devices_of
from hookfit.tensors.weights import plain_name
from hookfit.values.snapshot import SavedAttributes
from hookfit.values.types import Tree

_MISSING = object()
_SCALARS = (bool, int, float, str, type(None))
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_ITEMS = 256
_LARGEST_CHECKSUMMED = 2**20  # In bytes. A larger tensor is watched by its version counter.
_LARGEST_ACTIVATION = 2**24


class Attributes:
    """Finds what has changed since the run began, saves it, and sets it again after a resume.

    Only changed values are restored, so that the caller may still build the resumed model with
    other settings.

    Args:
        watched: The model, the plugins' modules and the loss, by name. Every plain attribute and
            non-persistent buffer of theirs is watched.
        per_epoch: Plugins and data, by name. These also keep logs and caches, so only the plain
            values that `on_epoch_start` has changed are saved: a resumed epoch does not call it.
    """

    def __init__(self, watched: Mapping[str, object], per_epoch: Mapping[str, object]) -> None:
        self._watched, self._per_epoch = watched, per_epoch
        self._at_start: dict[str, dict[str, object]] = {}
        self._changed: set[tuple[str, str]] = set()  # As (holder, attribute).
        self._loaded: SavedAttributes | None = None

    def load(self, saved: SavedAttributes) -> None:
        """Take the values of a snapshot. They are set in `start`."""
        self._loaded = saved

    def start(self, device: torch.device) -> None:
        """Call this after `on_fit_start`: note every value, and then set the loaded ones."""
        holders = self._watched_holders()
        self._at_start = {path: _signatures(holder) for path, holder in holders.items()}
        saved, self._loaded = self._loaded, None
        if saved is None:
            return
        holders |= self._per_epoch_holders()
        for path, values in back_to_devices(saved["values"], saved["devices"], device).items():
            for name, value in values.items() if path in holders else ():
                _set(holders[path], name, value)
                self._changed.add((path, name))

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        before = {path: dict(_values(each)) for path, each in self._per_epoch_holders().items()}
        yield
        for path, holder in self._per_epoch_holders().items():
            for name, value in _values(holder).items():
                old = before.get(path, {}).get(name, _MISSING)
                if old is _MISSING and name.startswith("_"):
                    continue  # The plugin cannot run without it, so its lack is not silent.
                if _is_scalar(value) and not (_is_scalar(old) and old == value):
                    self._changed.add((path, name))

    def state_dict(self) -> SavedAttributes:
        if self._loaded is not None:
            return self._loaded
        values: dict[str, dict[str, Tree]] = {}
        lost: list[str] = []
        for path, holder in self._watched_holders().items():
            changed = self._changes(path, holder)
            if all(map(_can_be_saved, changed.values())):
                values[path] = changed
            else:  # Restore none of them: a flag may say that an object has been built.
                lost += [f"{path}.{name}" for name in changed if self._is_state(path, name)]
        holders = self._per_epoch_holders() if self._changed else {}
        for path, name in sorted(self._changed):
            if path in holders and _is_scalar(value := _values(holders[path]).get(name, _MISSING)):
                values.setdefault(path, {})[name] = value
        plain = {path: {k: _plain(v) for k, v in each.items()} for path, each in values.items()}
        plain = {path: each for path, each in plain.items() if each}
        return {"values": plain, "devices": devices_of(plain), "lost": lost}

    def _changes(self, path: str, holder: object) -> dict[str, Tree]:
        first = self._at_start.get(path)
        if first is None:  # A module that was added in mid-run.
            return {}
        return {
            name: value
            for name, value in _values(holder).items()
            if (path, name) in self._changed or _signature(value) != first.get(name, _MISSING)
            if not _is_rebuilt(holder, name, value, is_new=name not in first)
        }

    def _is_state(self, path: str, name: str) -> bool:
        """False for what looks like a cache, which starts as None and is built on first use."""
        return not name.startswith("_") and self._at_start[path].get(name) not in (None, False)

    def _watched_holders(self) -> dict[str, object]:
        holders: dict[str, object] = {}
        for owner, root in self._watched.items():
            if isinstance(root, nn.Module):
                # A torch.compile wrapper comes first, and is overwritten by the module inside it.
                holders |= {
                    plain_name(f"{owner}.{name}").rstrip("."): module
                    for name, module in root.named_modules()
                }
            elif _has_own_attributes(root):
                holders[owner] = root
        return holders

    def _per_epoch_holders(self) -> dict[str, object]:
        holders: dict[str, object] = {}
        for owner, root in self._per_epoch.items():
            if isinstance(root, FunctionType):
                holders[owner] = variables = Variables(root)
                for name, value in variables.items():
                    if type(value) is dict or _has_own_attributes(value):
                        holders[f"{owner}.{name}"] = value
            elif _has_own_attributes(root):
                holders[owner] = root
        return holders


class Variables(dict[str, object]):
    """The variables outside a function that it uses. Assigning to an item assigns to one."""

    def __init__(self, function: FunctionType) -> None:
        code, self._globals = function.__code__, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        super().__init__(outer_variables(function))

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value


def outer_variables(function: FunctionType) -> dict[str, object]:
    """The global and enclosing variables that a function names, with their values."""
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in code.co_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # A variable that has not been assigned yet has an empty cell.
            found[name] = cell.cell_contents
    return found


def _has_own_attributes(value: object) -> bool:
    if isinstance(value, (type, ModuleType, Tensor)) or inspect.isroutine(value):
        return False
    return isinstance(getattr(value, "__dict__", None), dict)


def _values(holder: object) -> Mapping[str, Any]:
    found = holder if isinstance(holder, dict) else vars(holder)
    if not isinstance(holder, nn.Module):
        return {name: value for name, value in found.items() if isinstance(name, str)}
    unsaved_buffers = sorted(holder._non_persistent_buffers_set)
    return {name: value for name, value in found.items() if name not in OF_EVERY_MODULE} | {
        name: holder._buffers[name] for name in unsaved_buffers if name in holder._buffers
    }


def _set(holder: object, name: str, value: Tree) -> None:
    old = _values(holder).get(name)
    if isinstance(old, Tensor) and isinstance(value, Tensor):
        value = value.to(old.device)
    if isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, nn.Module):
        setattr(holder, name, value)
    else:
        vars(holder)[name] = value


def _is_rebuilt(holder: object, name: str, value: object, is_new: bool) -> bool:
    """Whether the resumed run makes this value again by itself."""
    if is_new and isinstance(value, bool):  # Such a flag marks one-off set-up, like adding hooks.
        return True
    if not isinstance(value, Tensor) or not isinstance(holder, nn.Module):
        return callable(value) or _is_log(value)
    # Pruning and weight norm compute `weight` from `weight_orig` or `weight_v` before each call.
    derived = any(each.startswith(f"{name}_") for each, _ in holder.named_parameters(recurse=False))
    return derived or (value.grad_fn is not None and value.nbytes > _LARGEST_ACTIVATION)


def _is_log(value: object) -> bool:
    """Whether this is a long list of plain values, such as every loss so far."""
    return isinstance(value, list) and len(value) > _MOST_ITEMS and _is_scalar(value[-1])


def _signatures(holder: object) -> dict[str, object]:
    return {name: _signature(value) for name, value in _values(holder).items()}


def _signature(value: Tree, depth: int = 2) -> object:
    """A small value that differs once `value` has been changed or replaced."""
    if _is_scalar(value):
        return value if value == value else "nan"
    if type(value) is Tensor and _is_dense(value) and value.nbytes <= _LARGEST_CHECKSUMMED:
        return tuple(value.shape), fingerprint(value)[0][0]
    if type(value) is Tensor and not value.is_inference():
        return id(value), value._version
    if isinstance(value, (list, tuple, dict, deque)) and depth:
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_signature(each, depth - 1) for each in islice(items, _MOST_ITEMS)]
    if hasattr(type(value), "__array_interface__") and value.nbytes <= _LARGEST_CHECKSUMMED:
        return zlib.crc32(value.tobytes())
    return "object", id(value)


def _is_scalar(value: object) -> bool:
    is_numpy = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return type(value) in _SCALARS or is_numpy


def _is_dense(value: Tensor) -> bool:
    special = is_lazy(value) or value.is_meta or value.is_quantized or value.is_nested
    return value.layout == torch.strided and not special


def _can_be_saved(value: Tree) -> bool:
    if type(value) in (list, tuple, dict):
        keys = value if isinstance(value, dict) else ()
        items = value.values() if isinstance(value, dict) else value
        small = len(value) <= _MOST_ITEMS and all(type(key) in _SCALARS for key in keys)
        return small and all(map(_can_be_saved, items))
    return _is_scalar(value) or (type(value) is Tensor and _is_dense(value))


def _plain(value: Tree) -> Tree:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Tensor):
        return value.detach()
    return value if type(value) in _SCALARS else value.item()
