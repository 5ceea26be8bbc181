"""State that data keeps where no snapshot holds it: in attributes, closures and globals."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, zip_longest
from types import FunctionType, MethodType, ModuleType

from torch import Tensor
from torch.utils.data import DataLoader

from hookfit.builtin.program import remember_attributes
from hookfit.toolkit import Generators, data_parts, find_generators, kept_iterator, leaves

_SCALARS = (bool, int, float, str, type(None))
_MOST_OBJECTS = 2000
_LONGEST_LIST = 64  # A longer list holds data, and not transforms.


class HiddenState:
    """Notes the state of some data, so that a seek that fails leaves no trace for the replay."""

    def __init__(self, data: object) -> None:
        found = _reachable(data)
        self._generators = Generators(_generators_among(found))
        self._states = self._generators.capture()
        self._parts = [(vars(part), set(vars(part))) for part in _with_dict(data_parts(data))]
        self._put_back_parts = remember_attributes(_with_dict(data_parts(data)))
        self.caches = Caches(data)
        self._counters = [
            (vars(inner), {k: v for k, v in vars(inner).items() if type(v) in _SCALARS})
            for inner in _with_dict(found.values())
        ]

    def has_drawn(self) -> bool:
        """Whether any generator that the data's code can reach has moved."""
        return bool(self._generators.drawn_since(self._states))

    def put_back(self) -> None:
        self._generators.restore(self._states)
        self._put_back_parts()
        self.caches.put_back()
        for live, kept in self._counters:
            live.update(kept)
        for live, names in self._parts:
            for name in live.keys() - names:
                del live[name]


class Caches:
    """The dicts and lists of some data's datasets, in which they may keep samples."""

    def __init__(self, data: object) -> None:
        values = (v for part in _with_dict(data_parts(data)) for v in vars(part).values())
        self._containers = [(item, item.copy()) for item in values if type(item) in (dict, list)]

    def have_grown(self) -> bool:
        """Whether a tensor or an array has been put into one of them."""
        for live, kept in self._containers:
            now, then = (held.values() if type(held) is dict else held for held in (live, kept))
            new = [item for item, old in zip_longest(now, then) if item is not old]
            if any(getattr(leaf, "ndim", 0) for leaf in leaves(new)):
                return True
        return False

    def put_back(self) -> None:
        for live, kept in self._containers:
            if type(live) is dict:
                live.clear()
                live.update(kept)
            else:
                live[:] = kept


def reachable_generators(root: object) -> dict[str, object]:
    """The generators that `root` holds or that its code names, by path."""
    return _generators_among(_reachable(root)) | find_generators(root)


def _generators_among(found: dict[str, object]) -> dict[str, object]:
    return {path: value for path, value in found.items() if find_generators(value, depth=0)}


def _with_dict(objects: Iterable[object]) -> list[object]:
    return [
        candidate for candidate in objects if type(getattr(candidate, "__dict__", None)) is dict
    ]


def _reachable(root: object) -> dict[str, object]:
    """The objects nearest to `root`, by path."""
    found, seen = [("", root)], {id(root)}
    for path, value in islice(found, _MOST_OBJECTS):
        with suppress(Exception):  # A proxy may fail as it is looked at. It hides what it holds.
            # A DataLoader's iterator belongs to one epoch.
            iterator = kept_iterator(value) if isinstance(value, DataLoader) else None
            for name, child in _children(value):
                is_leaf = type(child) in _SCALARS or isinstance(child, (Tensor, ModuleType))
                if not is_leaf and id(child) not in seen and child is not iterator:
                    seen.add(id(child))
                    found.append((f"{path}.{name}", child))
    return dict(found)


def _is_of_python_or_torch(code: FunctionType | type) -> bool:
    """Their code keeps no state for the data. The generator of `tempfile` is not the data's."""
    package = str(code.__module__).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, (FunctionType, type)) and _is_of_python_or_torch(value):
        return
    if isinstance(value, FunctionType):
        code, outer = value.__code__, value.__globals__
        yield from ((name, outer[name]) for name in code.co_names if name in outer)
        yield "defaults", value.__defaults__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, type):
        yield from (*vars(value).items(), ("bases", value.__bases__))
    elif isinstance(value, (list, tuple, dict)):
        if len(value) <= _LONGEST_LIST:
            yield from list(value.items() if isinstance(value, dict) else enumerate(value))
    else:
        yield from (*getattr(value, "__dict__", {}).items(), ("class", type(value)))
