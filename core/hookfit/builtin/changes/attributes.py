"""Values that a run changes and that no `state_dict` holds, such as a dropout's `p`."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

from torch import Tensor, nn

from hookfit.builtin.changes.holders import assign, holders_in_hooks, holders_in_modules, values_of
from hookfit.builtin.changes.storable import as_saved, can_be_saved, is_scalar, signature
from hookfit.toolkit import is_a, is_dense, leaves, overwrite

_MISSING = object()
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_MAX_LOG_BYTES = 2**24  # The most to save of a log or of a kept activation.


class SavedAttributes(TypedDict):
    """Plain attributes and non-persistent buffers that the run has changed."""

    values: dict[str, dict[str, Any]]  # By the path of the object, and then by name.
    lost: list[str]  # Those that changed and cannot be saved.
    edited: list[str]  # Those that were changed in place, and so may be shared with other objects.
    buffers: list[str]  # Those that the run has registered as buffers.


class Attributes:
    """Finds what has changed since the run began, saves it, and sets it again after a resume.

    Only changed values are restored, so that the caller may still build the resumed model with
    other settings.

    Args:
        watched: The model, the plugins' modules and the loss, by name. Every plain attribute and
            non-persistent buffer of theirs is watched.
        plugins, data: By name. These also keep logs and caches, so only the values that
            `on_epoch_start` has assigned are saved: a resumed epoch does not call it.
    """

    def __init__(
        self,
        watched: Mapping[str, object],
        plugins: Mapping[str, object],
        data: Mapping[str, object],
    ) -> None:
        self._watched, self._per_epoch, self._data = watched, {**plugins, **data}, data
        self._at_start: dict[str, _AtStart] = {}
        self._changed: set[tuple[str, str]] = set()  # As (holder, attribute).
        # Set along with an object that cannot be saved, as in `if stage != self.stage: ...`.
        # Restoring one would keep the hook from building that object again.
        self._markers: set[tuple[str, str]] = set()

    def start(self, saved: SavedAttributes | None) -> None:
        """Note every value, and then set those that the saved run had changed."""
        holders = holders_in_modules(self._watched)
        self._at_start = {path: _AtStart(holder) for path, holder in holders.items()}
        if saved is None:
            return
        holders |= holders_in_hooks(self._per_epoch)
        for path, values in saved["values"].items():
            if path in holders:
                for name, value in values.items():
                    _restore(holders[path], name, value, f"{path}.{name}", saved)
                    self._changed.add((path, name))

    def see_first_step(self) -> None:
        """Call this after the run's first forward passes."""
        for path, holder in holders_in_modules(self._watched).items():
            if path in self._at_start:
                self._at_start[path].see_first_step(holder)

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        before = {
            path: values_of(holder) for path, holder in holders_in_hooks(self._per_epoch).items()
        }
        yield
        assigned = {
            (path, name): value
            for path, holder in holders_in_hooks(self._per_epoch).items()
            for name, value in values_of(holder).items()
            if _is_new(value, before.get(path, {}).get(name, _MISSING))
        }
        builders = {path for (path, _), value in assigned.items() if not can_be_saved(value)}
        for (path, name), value in assigned.items():
            # A plugin cannot run without a private attribute, so its lack is not silent.
            if name in before.get(path, ()) or not name.startswith("_"):
                self._changed.add((path, name))
            if type(value) in (bool, int, str) and builders & {path, *self._data}:
                self._markers.add((path, name))

    def state_dict(self, in_epoch: bool) -> SavedAttributes:
        saved = SavedAttributes(values={}, lost=[], edited=[], buffers=[])
        for path, holder in holders_in_modules(self._watched).items():
            if path in self._at_start:  # Or else the module was added in mid-run.
                self._add_watched(saved, path, holder)
        holders = holders_in_hooks(self._per_epoch) if self._changed else {}
        for path, name in sorted(path for path in self._changed if path[0] in holders):
            value = values_of(holders[path]).get(name, _MISSING)
            is_marker = (path, name) in self._markers and (type(value) is bool or not in_epoch)
            if _is_small_enough(value) and not is_marker:
                saved["values"].setdefault(path, {})[name] = as_saved(value)
        return saved

    def _add_watched(self, saved: SavedAttributes, path: str, holder: object) -> None:
        first = self._at_start[path]
        changed = {
            name: value
            for name, value in values_of(holder).items()
            if (path, name) in self._changed or first.differs(name, value)
            if not _is_rebuilt(holder, name, value, first)
        }
        kept = {name: value for name, value in changed.items() if can_be_saved(value)}
        lost = [name for name in changed if name not in kept and not first.was_unset(name)]
        if len(kept) + len(lost) < len(changed):
            # An object that cannot be saved was built on first use. Do not restore what was set
            # along with it, such as `self.ready = True`, or the model would never build it again.
            lost += [k for k, v in kept.items() if type(v) is int and not first.set_once(k, v)]
            kept = {
                name: value
                for name, value in kept.items()
                if type(value) not in (bool, int)
                if (path, name) in self._changed or not first.set_once(name, value)
            }
        saved["lost"] += [f"{path}.{name}" for name in lost if not name.startswith("_")]
        for name, value in kept.items():
            saved["values"].setdefault(path, {})[name] = as_saved(value)
            if name in first.values:
                if value is first.values[name] and not is_scalar(value):
                    saved["edited"].append(f"{path}.{name}")
            elif is_a(holder, nn.Module) and name in dict(holder.named_buffers(recurse=False)):
                saved["buffers"].append(f"{path}.{name}")


class _AtStart:
    """What one object held as the run began."""

    def __init__(self, holder: object) -> None:
        self.values = values_of(holder)
        self._unset = {name for name, value in self.values.items() if _is_unset(value)}
        self._after_one_step: dict[str, object] = {}
        self._signatures = {name: signature(value) for name, value in self.values.items()}
        # Only the modules that may have a flag to flip are worth the walk.
        has_flag = any(value is False for value in self.values.values())
        self.parts = _count_parts(holder) if has_flag else None

    def see_first_step(self, holder: object) -> None:
        for name, value in values_of(holder).items():
            if value is not self.values.get(name) and (type(value) is Tensor or is_scalar(value)):
                self._after_one_step[name] = value if is_scalar(value) else weakref.ref(value)

    def was_unset(self, name: str) -> bool:
        return name in self._unset or name not in self.values

    def set_once(self, name: str, value: object) -> bool:
        """Whether the value looks like set-up: it has not changed since it was first assigned."""
        if name not in self._after_one_step:
            return self.was_unset(name)
        then = self._after_one_step[name]
        return not _is_new(value, then() if isinstance(then, weakref.ref) else then)

    def differs(self, name: str, value: object) -> bool:
        return name not in self._signatures or signature(value) != self._signatures[name]


def _restore(holder: object, name: str, value: Any, place: str, saved: SavedAttributes) -> None:
    old = values_of(holder).get(name)
    if place in saved["buffers"] and is_a(holder, nn.Module):
        holder.register_buffer(name, value, persistent=False)
    elif not (place in saved["edited"] and _set_in_place(old, value)):
        if is_a(old, Tensor) and type(value) is Tensor:
            value = value.to(old.device)
        assign(holder, name, value)


def _is_rebuilt(holder: object, name: str, value: object, first: _AtStart) -> bool:
    """Whether the resumed run makes this value again by itself, or has no need of it."""
    if type(value) is bool:  # A flag may mark one-off set-up that no snapshot holds.
        was_set_up = first.parts is not None and _count_parts(holder) > first.parts
        return name not in first.values or (first.was_unset(name) and was_set_up)
    if type(value) is list and type(first.values.get(name)) is list and first.was_unset(name):
        return not _is_small_enough(value)  # A log, such as every loss or output so far.
    if not is_a(value, Tensor) or not is_a(holder, nn.Module):
        return False
    # Pruning and weight norm compute `weight` from `weight_orig` or `weight_v` before each call.
    sources = (f"{name}_{ending}" for ending in ("orig", "v", "raw"))
    if not dict(holder.named_parameters(recurse=False)).keys().isdisjoint(sources):
        return True
    return value.grad_fn is not None and not _is_small_enough(value)


def _count_parts(holder: object) -> int:
    """How many hooks and submodules a module has, at any depth."""
    if not is_a(holder, nn.Module):
        return 0
    count = 0
    for module in holder.modules():
        # torch keeps each kind of hook in a dict of its own, and has no public way to list them.
        tables = (table for name, table in vars(module).items() if name in _HOOK_TABLES)
        count += 1 + sum(map(len, tables))
    return count


def _is_unset(value: Any) -> bool:
    """Whether this is what a cache, a log or a flag holds before its first use."""
    return value is None or value is False or (type(value) in (list, dict) and not value)


def _is_new(value: object, old: object) -> bool:
    return value is not old and not (is_scalar(value) and is_scalar(old) and value == old)


def _is_small_enough(value: Any) -> bool:
    tensors = (leaf for leaf in leaves(value) if type(leaf) is Tensor)
    return can_be_saved(value) and sum(tensor.nbytes for tensor in tensors) <= _MAX_LOG_BYTES


def _set_in_place(old: Any, value: Any) -> bool:
    """Change `old` itself, which a hook or an optimizer may hold too. False if it cannot be."""
    if type(old) is not type(value):
        return False
    if type(old) is Tensor and is_dense(old):
        overwrite(old, value)
    elif type(old) is list:
        value = [*value]
        for index, item in enumerate(old[: len(value)]):
            value[index] = item if _keeps_its_place(item, value[index]) else value[index]
        old[:] = value
    elif type(old) is dict:
        value = {k: old[k] if _keeps_its_place(old.get(k), v) else v for k, v in value.items()}
        old.clear()
        old.update(value)
    else:
        return False
    return True


def _keeps_its_place(old: Any, value: Any) -> bool:
    """Inner tensors may have been replaced or may be one another, so only trained ones stay."""
    return (type(old) is not Tensor or old.requires_grad) and _set_in_place(old, value)
