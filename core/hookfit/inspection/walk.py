"""The one walk through a program's objects. It runs none of their code, and meets each once."""

import argparse
import random
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset, Sampler

from hookfit.hooks.dispatch import Hooks
from hookfit.inspection import holders
from hookfit.inspection.code import Code, Origin, origin_of, uses_of
from hookfit.inspection.loaders import kept_iterator_name
from hookfit.tensors.rng import Generators
from hookfit.values.attributes import has_method, is_a, own_attributes
from hookfit.values.state import State
from hookfit.values.world import World


class Limits(NamedTuple):
    followed: int  # Of a longer collection, only a sample of the items is looked into.
    objects: int  # The walk stops after so many objects that are no modules.
    summed: int  # In bytes. Of a larger tensor or array, only some values are compared.


OF_PROGRAM = Limits(followed=5_000, objects=500_000, summed=2**31)
OF_DATA = Limits(followed=256, objects=20_000, summed=2**20)
DEEPEST = 200
# Reading an item writes to its reference count, and so copies memory that workers share. Of a
# longer collection only a sample is read, unless it holds numbers and is outside the data.
MOST_READ = 100_000
SAMPLED = 256

NUMBERS = frozenset({int, float, bool, complex})
ATOMS = NUMBERS | {str, bytes, type(None)}
SEQUENCES = (list, tuple, deque, set, frozenset, bytearray)
_DATA = (Dataset, DataLoader, Sampler)
_CALLED_IN_A_RUN = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
_NEVER_ENTERED = (State, Hooks, World, Enum)  # Behind the first three lies the whole run.


@dataclass(slots=True, eq=False)
class Place:
    """An object that a walk has found, and the first way to it.

    Attributes:
        path: Such as "model.encoder.config". It is the same whenever the program is run.
        key: Its name or index in `parent`.
        in_data, in_module: Whether the way leads through a loader or dataset, or through a module.
        in_sample: Whether it leads through an item that stands for many which were left out.
        names: `key`, and its names on any further ways to it.
        holder: Reads and sets what it holds by name, if it holds anything that way.
        items: What the holder or the sequence held when this place was last read.
    """

    path: str
    value: Any
    parent: "Place | None" = None
    key: Any = None
    in_data: bool = False
    in_module: bool = False
    depth: int = 0
    in_sample: bool = False
    names: tuple[Any, ...] = ()
    holder: holders.Holder | None = None
    items: Any = None

    @property
    def limits(self) -> Limits:
        return OF_DATA if self.in_data else OF_PROGRAM

    @property
    def origin(self) -> Origin:
        """Whose class or function this is."""
        named = self.value if is_a(self.value, (FunctionType, type)) else type(self.value)
        return origin_of(str(named.__module__))

    def lineage(self) -> list["Place"]:
        """This place, its parent, and so on up to the root."""
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places


class Sample(NamedTuple):
    """What is read of a collection that is too long to be read whole."""

    length: int
    items: list[Any]


class Walk:
    """Every object that some roots hold in attributes, slots, containers and outer variables.

    It enters the classes of those objects too, for their attributes and their methods' globals.
    Of Python, torch and NumPy it enters only containers, modules, data and what has a `state_dict`.

    Args:
        roots: By the names that begin their paths.
        data: Objects that count as data, as any loader, dataset or sampler does.
        skip: Objects to leave out, with all that is found only through them.
        parameters: Whether to include the parameters that are no roots.
        saved: Modules whose parameters and persistent buffers are left out.
        code: Whether to enter functions and classes.

    Attributes:
        places: Each object's place, parents first.
        by_path: Also has the further ways to an object that is shared. None if it was skipped.
        unseen: The paths at which a limit has ended the walk.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        data: Iterable[object] = (),
        skip: Iterable[object] = (),
        parameters: bool = False,
        saved: Iterable[nn.Module] = (),
        code: bool = True,
    ) -> None:
        self.places: list[Place] = []
        self.by_path: dict[str, Place | None] = {}
        self.unseen: list[str] = []
        self._data, self._saved = set(map(id, data)), set(map(id, saved))
        self._parameters, self._enters_code = parameters, code
        self._seen: dict[int, Place | None] = dict.fromkeys(map(id, [*skip, *_global_generators()]))
        self._generator_kinds = Generators.kinds()
        self._objects = {False: 0, True: 0}  # Outside the data, and in it.
        self._classes: dict[int, Place] = {}
        self._visit([Place(name, root) for name, root in roots.items()])
        while self._classes:  # Last, so that an object's path is by attributes where it can be.
            classes, self._classes = list(self._classes.values()), {}
            self._visit(classes)

    def find(self, kind: Any) -> dict[str, Any]:
        """The instances of a class, by path."""
        return {place.path: place.value for place in self.places if is_a(place.value, kind)}

    def generators(self) -> dict[str, Any]:
        """The random number generators that have a state, by path."""
        found = self.find(self._generator_kinds).items()
        return {path: rng for path, rng in found if not is_a(rng, random.SystemRandom)}

    def code(self) -> Code:
        """What the functions that were found do with names. Constructors are left out."""
        places = [place for place in self.places if type(place.value) is FunctionType]
        methods = (p.value.__name__ for p in places if p.parent and is_a(p.parent.value, type))
        return Code((p.value for p in places if p.value.__name__ != "__init__"), methods)

    def _visit(self, starts: list[Place]) -> None:
        stack = starts[::-1]
        while stack:
            place = stack.pop()
            value = place.value
            if type(value) in ATOMS or is_a(value, _NEVER_ENTERED):
                continue
            if id(value) in self._seen:
                if first := self.by_path.setdefault(place.path, self._seen[id(value)]):
                    first.names += () if place.key in first.names else (place.key,)
                continue
            if is_a(value, nn.Parameter) and place.parent and not self._parameters:
                continue
            place.in_data |= id(value) in self._data or is_a(value, _DATA)
            self._objects[place.in_data] += not is_a(value, nn.Module)
            if place.depth > DEEPEST or self._objects[place.in_data] > place.limits.objects:
                self.unseen += [] if place.in_data else [place.path]
                continue
            self._seen[id(value)] = self.by_path[place.path] = place
            self.places.append(place)
            stack += reversed([self._child(place, *pair) for pair in self._enter(place)])

    @staticmethod
    def _child(parent: Place, key: object, value: object) -> Place:
        is_wrapped = type(key) is str and key in ("_orig_mod", "__self__")
        path = parent.path if is_wrapped else f"{parent.path}.{key}"
        in_sample = parent.in_sample or (
            not is_a(parent.value, nn.Module) and len(parent.items or ()) > parent.limits.followed
        )
        zone = parent.in_data, parent.in_module, parent.depth + 1, in_sample
        return Place(path, value, parent, key, *zone, names=(key,))

    def _enter(self, place: Place) -> list[tuple[Any, Any]]:
        """Read a place, and return the objects in it with their keys."""
        value, kind = place.value, type(place.value)
        if issubclass(kind, nn.Module):
            place.in_module, is_saved = True, id(value) in self._saved
            holder = holders.ModuleAttributes(
                value, self._parameters and not is_saved, not is_saved
            )
            self._enter_class_later(place)
            found = self._read(place, holder)
            if issubclass(kind, LazyModuleMixin) and "_initialize_hook" in place.items:
                place.holder = place.items = None  # Its first call cannot be undone or repeated.
            hooks = [
                *vars(value)["_forward_pre_hooks"].values(),
                *vars(value)["_forward_hooks"].values(),
            ]
            return found + [(f"hook {n}", hook) for n, hook in enumerate(hooks)]
        if issubclass(kind, (dict, *SEQUENCES)):
            return self._enter_collection(place)
        if issubclass(kind, (Tensor, ModuleType, *self._generator_kinds)):
            return []
        if kind is MethodType:
            return [("__self__", value.__self__), ("function", value.__func__)]
        if kind is partial:
            return [*enumerate([*value.args, *value.keywords.values()]), ("__self__", value.func)]
        if kind in (staticmethod, classmethod, property):
            return [("function", value.fget if kind is property else value.__func__)]
        if kind is FunctionType:
            return self._enter_function(place) if self._enters_code else []
        if issubclass(kind, type):
            return self._enter_class(place) if self._enters_code else []
        return self._enter_object(place)

    def _read(self, place: Place, holder: holders.Holder) -> list[tuple[Any, Any]]:
        place.holder, place.items = holder, holder.read()
        return [pair for pair in place.items.items() if type(pair[1]) not in ATOMS]

    def _enter_collection(self, place: Place) -> list[tuple[Any, Any]]:
        value = place.value
        place.items = items = read_collection(place)
        found = [("attributes", own)] if (own := own_attributes(value)) else []
        if type(items) is dict:
            place.holder = holders.Holder(value)
        is_long = len(items) > place.limits.followed
        if type(items) is Sample or (is_long and place.in_data):
            return found
        # A path must be the same in every process. So a key that is an object gives way to its
        # position, and the items of a set, which have none, are left out.
        if type(items) is dict:
            keys = [key if type(key) in ATOMS else f"#{n}" for n, key in enumerate(items)]
            pairs: Iterable[tuple[Any, Any]] = zip(keys, items.values(), strict=True)
        else:
            pairs = () if is_a(value, (set, frozenset)) else enumerate(items)
        objects = [pair for pair in pairs if type(pair[1]) not in ATOMS]
        if is_long:
            objects = objects[::-1][:: len(objects) // SAMPLED + 1]
        return objects + found

    def _enter_object(self, place: Place) -> list[tuple[Any, Any]]:
        value, kind = place.value, type(place.value)
        origin = origin_of(str(kind.__module__))
        is_known = is_stateful(value) or is_a(value, (*_DATA, SimpleNamespace, argparse.Namespace))
        if origin == "base" and not is_known:
            return []
        if place.parent and getattr(kind, "stateless", False) is True:
            return []  # A plugin, or one of its helpers, that keeps only what each run makes anew.
        self._enter_class_later(place)
        found = self._read(place, holders.Attributes(value))
        if is_a(value, DataLoader):  # Its iterator belongs to one epoch.
            return [pair for pair in found if pair[0] != kept_iterator_name(value)]
        is_known |= place.in_module or place.in_data or callable(value) or is_dataclass(kind)
        if origin == "library" and not is_known and not _is_of_its_root(place):
            # Such as a tracker's client or a search's study, whose insides serve other runs too.
            return [pair for pair in found if is_a(pair[1], (Tensor, *self._generator_kinds))]
        return found

    def _enter_class_later(self, place: Place) -> None:
        kind = type(place.value)
        if self._enters_code and id(kind) not in self._seen and id(kind) not in self._classes:
            self._classes[id(kind)] = self._child(place, "class", kind)

    def _enter_class(self, place: Place) -> list[tuple[Any, Any]]:
        kind = place.value
        if not _is_followed(place, str(kind.__module__)):
            return []
        if origin_of(str(kind.__module__)) == "library":  # Its attributes are constants.
            return [pair for pair in vars(kind).items() if _is_called_in_a_run(*pair)]
        bases = [(base.__name__, base) for base in kind.__bases__]
        return self._read(place, holders.ClassAttributes(kind)) + bases

    def _enter_function(self, place: Place) -> list[tuple[Any, Any]]:
        function, code = place.value, place.value.__code__
        module = str(function.__globals__.get("__name__"))
        if not _is_followed(place, module):  # It may be a decorator around one that is.
            return [("__self__", vars(function).get("__wrapped__"))]
        is_own = origin_of(module) == "program"
        names = (
            uses_of([function])[0].globals if is_own else code.co_names
        )  # The second is quicker.
        found = self._read(place, holders.Variables(function, names))
        for name, value in list(found):
            if type(value) is ModuleType and origin_of(value.__name__) == "program":
                inner = self._child(place, name, value)  # As in `settings.STEP += 1`.
                self.places.append(inner)
                self.by_path[inner.path] = inner
                used = self._read(inner, holders.Holder(vars(value), code.co_names))
                found += [(f"{name}.{key}", item) for key, item in used]
        extras = [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
        if not is_own:
            return [*found, ("__self__", vars(function).get("__wrapped__"))]
        return [*found, *extras, ("attributes", vars(function))]


def _is_called_in_a_run(name: str, value: object) -> bool:
    is_special = name.startswith("__") and name not in _CALLED_IN_A_RUN
    return type(value) is FunctionType and not is_special


def _is_followed(place: Place, module: str) -> bool:
    """A library's code is entered where the program holds it, but not from one call to the next."""
    origin, parent = origin_of(module), place.parent
    if origin != "library":
        return origin == "program"
    is_named_by_code = type(parent and parent.value) is FunctionType and place.key != "__self__"
    is_base_class = parent is not None and is_a(parent.value, type) and is_a(place.value, type)
    return not (is_named_by_code or is_base_class or module.startswith("hookfit."))


def _is_of_its_root(place: Place) -> bool:
    """Whether this object is of the same package as the plugin or loss that holds it."""
    first, last = (type(found.value).__module__ for found in (place, place.lineage()[-1]))
    return first.partition(".")[0] in (last.partition(".")[0], "hookfit")


def builtin_class(collection: object) -> Any:
    """The built-in class of a collection. Unlike a subclass's methods, its own are safe to call."""
    return next(kind for kind in (dict, *SEQUENCES) if is_a(collection, kind))


def read_collection(place: Place) -> dict[Any, Any] | list[Any] | Sample:
    """A copy of the items of a dict or a sequence, or a sample of them."""
    value = place.value
    kind = builtin_class(value)
    length = kind.__len__(value)
    if length > MOST_READ:
        if kind in (list, tuple):
            spread = [*range(0, length, length // SAMPLED), length - 1]
            items = [kind.__getitem__(value, index) for index in spread]
        else:
            items = list(
                islice(dict.values(value) if kind is dict else kind.__iter__(value), SAMPLED)
            )
        if place.in_data or not NUMBERS.issuperset(map(type, items)):
            return Sample(length, items)
    return holders.Holder(value).read() if kind is dict else list(kind.__iter__(value))


def is_stateful(value: object) -> bool:
    """Whether this is no module, and yet has `state_dict` and `load_state_dict`."""
    has_methods = has_method(value, "state_dict") and has_method(value, "load_state_dict")
    return has_methods and not is_a(value, (nn.Module, type, ModuleType))


def _global_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    functions = [random.random, *([numpy.random] if numpy else [])]
    return [torch.default_generator, *(getattr(draw, "__self__", None) for draw in functions)]
