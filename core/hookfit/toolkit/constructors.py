"""Reading back the arguments that an object was built with."""

import functools
import inspect


def constructor_arguments(instance: object) -> dict[str, object]:
    """The arguments that an object keeps in attributes of the same name, or with a leading `_`."""
    stored = getattr(instance, "__dict__", {})
    stored = {**stored.get("_buffers", {}), **stored.get("_modules", {}), **stored}
    found = {}
    for name in constructor_defaults(instance):
        for attribute in (name, f"_{name}"):
            if attribute in stored:
                found[name] = stored[attribute]
                break
            is_slot = inspect.ismemberdescriptor(getattr(type(instance), attribute, None))
            if is_slot and hasattr(instance, attribute):
                found[name] = getattr(instance, attribute)
                break
    return found


def constructor_defaults(instance: object) -> dict[str, object]:
    """The constructor's parameters and defaults, with those that it may pass on to a base class."""
    kind: type = type(instance)
    return _defaults_of_class(kind)


@functools.lru_cache(maxsize=256)
def _defaults_of_class(kind: type) -> dict[str, object]:
    defaults: dict[str, object] = {}
    for base in kind.__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            defaults |= {p.name: p.default for p in parameters if p.name not in defaults}
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return defaults
