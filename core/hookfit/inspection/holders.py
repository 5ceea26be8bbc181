"""Reading and setting the values that modules, objects, dicts and functions hold by name.

Nothing here calls a property, `__getattr__`, `__setattr__` or a method of a dict's subclass.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import lru_cache
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from torch import nn

from hookfit.values.attributes import is_a, own_attributes

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "MISSING"})()
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # The attributes that torch itself sets.


class Holder:
    """The items of a dict, or some of them. `MISSING` stands for an item that is not there."""

    def __init__(self, table: Any, names: Collection[str] | None = None) -> None:
        self._table, self._names = table, names

    def read(self) -> dict[Any, Any]:
        if self._names is None:
            return dict(_plain_class(self._table).items(self._table))
        return {name: self._table[name] for name in self._names if name in self._table}

    def set(self, key: Any, value: object) -> None:
        _set_item(self._table, key, value)

    def write(self, values: dict[Any, Any]) -> None:
        """Hold just these values, which `read` once gave."""
        now = self.read()
        for key in values | now:
            if values.get(key, MISSING) is not now.get(key, MISSING):
                self.set(key, values.get(key, MISSING))

    def address(self, key: Any) -> Hashable:
        """The same for every holder that has this very variable."""
        return id(self._table), key


class Attributes(Holder):
    """An object's attributes and slots."""

    def __init__(self, owner: object) -> None:
        super().__init__(own_attributes(owner))
        self._owner, self._slots = owner, slots_of(type(owner))  # type: ignore[arg-type]

    def read(self) -> dict[Any, Any]:
        values = super().read()
        for name, slot in self._slots.items():
            with suppress(AttributeError):  # The slot is empty.
                values[name] = slot.__get__(self._owner)
        return values

    def set(self, key: Any, value: object) -> None:
        if key not in self._slots:
            super().set(key, value)
        elif value is MISSING:
            self._slots[key].__delete__(self._owner)
        else:
            self._slots[key].__set__(self._owner, value)


class ClassAttributes(Holder):
    """A class's own attributes and methods."""

    def read(self) -> dict[Any, Any]:
        items = vars(self._table).items()
        return {k: v for k, v in items if type(v) is FunctionType or not k.startswith("__")}

    def set(self, key: Any, value: object) -> None:
        if value is MISSING:
            type.__delattr__(self._table, key)
        else:
            type.__setattr__(self._table, key, value)


class ModuleAttributes(Holder):
    """A module's submodules, buffers and attributes, without those that every module has.

    Args:
        parameters, saved_buffers: Whether to include these two parts of its `state_dict`.
    """

    def __init__(self, module: nn.Module, parameters: bool, saved_buffers: bool) -> None:
        super().__init__(vars(module))
        self._parameters, self._saved_buffers = parameters, saved_buffers

    def read(self) -> dict[Any, Any]:
        own = self._table
        values = dict(own["_modules"].items())
        if self._parameters:
            values.update(own["_parameters"].items())
        for name, buffer in own["_buffers"].items():
            if self._saved_buffers or name in own["_non_persistent_buffers_set"]:
                values[name] = buffer
        for name in own:
            if name not in _OF_EVERY_MODULE:
                values[name] = own[name]
        return values

    def set(self, key: Any, value: object) -> None:
        tables = (self._table[name] for name in ("_buffers", "_modules", "_parameters"))
        _set_item(next((table for table in tables if key in table), self._table), key, value)


class Variables(Holder):
    """A function's enclosing variables, and these of its globals."""

    def __init__(self, function: FunctionType, names: Collection[str]) -> None:
        super().__init__(function.__globals__, names)
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))

    def read(self) -> dict[Any, Any]:
        values = super().read()
        for name, cell in self._cells.items():
            if cell != CellType():  # A variable that has not been assigned yet has an empty cell.
                values[name] = cell.cell_contents
        return values

    def set(self, key: Any, value: object) -> None:
        if key not in self._cells:
            super().set(key, value)
        elif value is MISSING:
            del self._cells[key].cell_contents
        else:
            self._cells[key].cell_contents = value

    def address(self, key: Any) -> Hashable:
        return id(self._cells[key]) if key in self._cells else super().address(key)


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    with_slots = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for table in with_slots for item in table.items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}


def _plain_class(table: object) -> Any:
    """The class whose methods are safe to call. TorchScript's tables are no dicts."""
    return next((kind for kind in (OrderedDict, dict) if is_a(table, kind)), type(table))


def _set_item(table: Any, key: Any, value: object) -> None:
    if value is MISSING:
        _plain_class(table).pop(table, key, None)
    else:
        _plain_class(table).__setitem__(table, key, value)
