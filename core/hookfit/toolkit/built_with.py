"""The arguments of a plugin, for the description of a run."""

import functools
import inspect
from typing import Any, TypeVar

from hookfit.toolkit.constructors import constructor_arguments
from hookfit.toolkit.plain import as_plain
from hookfit.values.traits import traits_of
from hookfit.values.types import StateDict

C = TypeVar("C", bound=type)

_RECORDED = "_recorded_arguments"


def records_arguments(plugin_class: C) -> C:
    """A class decorator: `describe` then gives the arguments just as the constructor got them.

    A plugin needs it only if it does not keep each argument in an attribute of the same name.

    Example:
        @records_arguments
        class Pause:
            def __init__(self, minutes):
                self.seconds = 60 * minutes
    """
    constructor = vars(plugin_class)["__init__"]
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def record(self: object, /, *args: object, **kwargs: object) -> None:
        constructor(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given: dict[str, Any] = {}
        for name, value in [*bound.arguments.items()][1:]:
            is_open = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            given |= value if is_open else {name: value}
        vars(self)[_RECORDED] = as_plain(given)

    vars(record)[_RECORDED] = True
    plugin_class.__init__ = record  # type: ignore[misc]
    return plugin_class


def plugin_arguments(plugin: object) -> StateDict:
    """A plugin's arguments as plain values. A function or a module has none.

    Example:
        plugin_arguments(Clip(1.0))  # {"max_norm": 1.0, "value": None, ...}
    """
    if callable(own := traits_of(plugin).describe_arguments):
        described: StateDict = as_plain(own())
    elif inspect.isroutine(plugin) or inspect.ismodule(plugin):
        described = {}
    else:
        described = getattr(plugin, "__dict__", {}).get(_RECORDED, {})
        # A subclass of a class that records its arguments may have further ones of its own.
        if not hasattr(type(plugin).__init__, _RECORDED):
            described = as_plain(constructor_arguments(plugin)) | described
    return described
