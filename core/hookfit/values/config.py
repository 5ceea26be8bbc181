"""Reading `config=`: the caller's own settings, in whichever container they keep them."""

import argparse
import dataclasses
import types
from collections.abc import Mapping, MutableSequence
from typing import Any

from hookfit.values.errors import UsageError
from hookfit.values.record import Record


def read_config(given: Any) -> Record:
    """A copy in which every container is a read-only dict or a list. Other values stay as they are.

    OmegaConf's containers are a mapping and a sequence, which resolve their values when read.
    """
    if given is None:
        return Record()
    is_plain_object = not (callable(given) or isinstance(given, Mapping) or _is_dataclass(given))
    if is_plain_object and getattr(given, "__dict__", None):  # Such as a pydantic model.
        given = {name: each for name, each in vars(given).items() if not name.startswith("_")}
    config = _copy(given, ())
    if not isinstance(config, Record):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"{given!r:.60}"
        raise UsageError(
            f"config= got {what}. Pass a mapping, an instance of a dataclass, or an argparse or "
            "OmegaConf object. Read a file first, as in config=yaml.safe_load(path.read_bytes())."
        )
    return config


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _copy(value: Any, parents: tuple[int, ...]) -> object:
    if id(value) in parents:
        raise UsageError("config= holds itself. Pass settings that could be written to a file.")
    parents = (*parents, id(value))
    if _is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        value = vars(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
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
