"""Looking at an object without running any of its code, which might load data or raise."""

from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")


def is_a(value: object, kind: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """`isinstance` that does not ask the object for its `__class__`.

    Example:
        modules = [value for value in vars(plugin).values() if is_a(value, nn.Module)]
    """
    return issubclass(type(value), kind)


def own_attributes(value: object) -> dict[str, Any]:
    """The object's `__dict__`, or an empty one if it has none. Its `__getattr__` is not asked."""
    if not type(value).__dictoffset__:
        return {}
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if is_a(found, dict) else {}


def has_method(value: object, name: str) -> bool:
    """Whether the object's class has this method, or the object itself holds such a function."""
    return callable(getattr(type(value), name, None) or own_attributes(value).get(name))
