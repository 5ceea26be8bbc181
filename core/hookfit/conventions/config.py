"""Reading `config=`: the caller's own settings, in whichever container they keep them."""

import argparse
import dataclasses
import inspect
import types
from collections.abc import Mapping, MutableSequence
from typing import Any

from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import UsageError
from hookfit.values.record import Record


def read_config(given: Any) -> Record:
    """A copy in which every container is a read-only dict or a list. Other values stay as they are.

    OmegaConf's containers are a mapping and a sequence, which resolve their values when read.
    """
    if given is None:
        return Record()
    config = _copy(given, ())
    # The caller says that this object holds settings, whatever methods it has.
    if not isinstance(config, Record) and _may_hold_settings(given):
        config = _copy(_attributes(given) or given, ())
    if not isinstance(config, Record):
        shown = hide_secrets(repr(given))[:60]  # What is cut short may no longer be recognised.
        what = f"the class {given.__name__}" if isinstance(given, type) else shown
        raise UsageError(
            f"config= got {what}. Pass a mapping, an instance of a dataclass, or an argparse or "
            "OmegaConf object. Read a file first, as in config=yaml.safe_load(path.read_bytes())."
        )
    return config


def as_mapping(value: Any) -> Any:
    """The fields by name, if `value` is of a kind that is made to hold some. Otherwise `value`."""
    kind = type(value)
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__pydantic_fields__"):
        names = [name for name, _ in value]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        names = list(kind._fields)
    else:
        return value
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _may_hold_settings(value: object) -> bool:
    """A class may too, as in `class CFG: lr = 0.1`, unless it is meant to have instances."""
    if isinstance(value, type):
        return all("__init__" not in vars(base) for base in value.__mro__[:-1])
    return not callable(value) and hasattr(value, "__dict__")


def _has_methods(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return any(
        inspect.isroutine(member) and name not in ("__init__", "__repr__", "__str__")
        for base in kind.__mro__[:-1]
        for name, member in vars(base).items()
    )


def _attributes(value: object) -> dict[str, object]:
    """The public attributes, with those that the object's class sets, and without its methods."""
    kind = value if isinstance(value, type) else type(value)
    found = {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if not hasattr(type(member), "__get__")
    }
    if value is not kind:
        found |= vars(value)
    return {name: member for name, member in found.items() if not name.startswith("_")}


def _copy(value: Any, parents: tuple[int, ...]) -> object:
    if id(value) in parents:
        raise UsageError("config= holds itself. Pass settings that could be written to a file.")
    parents = (*parents, id(value))
    value = as_mapping(value)
    if _may_hold_settings(value) and not _has_methods(value):
        value = _attributes(value) or value
    if isinstance(value, Mapping):
        return Record({key: _copy(_read(value, key), parents) for key in value})
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return [_copy(_read(value, index), parents) for index in range(len(value))]
    return value


def _read(container: Any, key: object) -> object:
    """A config may hold a value that is never filled in, as OmegaConf's `???`, and never used."""
    try:
        return container[key]
    except Exception as error:
        return f"<unreadable: {type(error).__name__}>"
