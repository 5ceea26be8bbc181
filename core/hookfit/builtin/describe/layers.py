"""Outlining modules and functions by their classes, settings and code."""

import dis
import inspect
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from hookfit.toolkit import Place, as_plain, is_a, uncompiled

# Plain values by their paths, as in {"model.0": {"is": "Dropout"}, "model.0.p": 0.5}.
Outline = dict[str, Any]

# The same source compiles to other instructions in another Python, so those are not compared.
CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_NO_SETTINGS = ("inplace", "training", "device", "verbose")
_WORD = re.compile(r"[a-z_]{1,20}[0-9]{0,2}")
_NAMED = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_")
_CLOCKS = {"time", "monotonic", "perf_counter"}


def outline_layers(model: nn.Module) -> Outline:
    """Each module's class and settings, and the code of those that the program has defined."""
    outliner = _Outliner(seen=())
    outliner.add("model", model)
    return outliner.outline


def outline_loss(loss: object, path: str, model: nn.Module) -> Outline:
    """The same for a loss or a forward function, which may hold the model or call its methods."""
    outliner = _Outliner(seen=model.modules())
    outliner.add(path, loss, owner=type(_unwrapped(model)))
    return outliner.outline


class _Outliner:
    def __init__(self, seen: Iterable[object]) -> None:
        self.outline: Outline = {}
        self._seen = set(map(id, seen))

    def add(self, path: str, part: Any, owner: type | None = None) -> None:
        """`owner` is the class whose methods a function may call."""
        if is_a(part, _FUNCTIONS):
            self._add_function(path, part, owner)
            return
        part = _unwrapped(part) if is_a(part, nn.Module) else part
        if id(part) not in self._seen:
            self._seen.add(id(part))
            self._add_object(path, part)

    def _add_object(self, path: str, part: Any) -> None:
        # FSDP puts a class of its own in the place of a module's.
        kind = next(k for k in type(part).__mro__ if "torch.distributed" not in str(k.__module__))
        self.outline[path] = {"is": kind.__name__}
        attributes = getattr(part, "__dict__", {})
        self._add_settings(path, {name: attributes.get(name) for name in _setting_names(kind)})
        if kind.__module__ == nn.modules.loss.__name__:  # The buffers are the classes' weights.
            for name, weights in attributes["_buffers"].items():
                self.outline[f"{path}.{name}"] = as_plain(weights)
        called = getattr(kind, "forward" if is_a(part, nn.Module) else "__call__", None)
        if _is_of_program(called):
            self._add_code(path, called, kind)
            for name, value in attributes.items():
                if is_a(value, _FUNCTIONS) and name != "forward":  # As in `self.act = F.relu`.
                    self._add_function(f"{path}.{name}", value, None)
        if is_a(part, nn.Module):
            for name, child in part.named_children():
                self.add(f"{path}.{name}", child)

    def _add_settings(self, path: str, values: Mapping[Any, Any]) -> None:
        for name, value in values.items():
            if _is_number(value):
                self.outline[f"{path}.{name}"] = value
            elif _is_other_setting(value):
                self.outline[f"{path}.{name}"] = as_plain(value, str(name))

    def _add_function(self, path: str, function: Any, owner: type | None) -> None:
        if is_a(function, partial):
            self._add_settings(path, dict(enumerate(function.args)) | function.keywords)
            function = function.func
        if is_a(function, MethodType):
            function, owner = function.__func__, type(function.__self__)
        while not _is_of_program(function) and "__wrapped__" in getattr(function, "__dict__", {}):
            function = function.__wrapped__  # Such as what `torch.compile` has made.
        if _is_of_program(function):
            self.outline[path] = {"is": "a function"}  # Its name makes no difference.
            self._add_code(path, function, owner)
        else:
            self.outline[path] = {"is": getattr(function, "__name__", type(function).__name__)}

    def _add_code(self, path: str, start: Any, owner: type | None) -> None:
        """Add a checksum of a function and those that it calls, and what their variables hold."""
        functions, checksum = [start], 0
        for function in functions:
            checksum = zlib.crc32(_instructions(function.__code__), checksum)
            names = _names(function.__code__)
            for name, value in _variables(function, names, owner):
                if _is_of_program(value):
                    functions += [] if value in functions else [value]
                elif is_a(value, nn.Module):
                    self.add(f"{path}.{name}", value)
                elif _is_factor(value) and _CLOCKS.isdisjoint(names):
                    self._add_settings(path, {name: value})
        self.outline[f"{path}.{CODE}"] = checksum


@lru_cache(maxsize=256)
def _setting_names(kind: type) -> list[str]:
    """The parameters of the constructors. Other attributes may hold a time or a count."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    signatures = [inspect.signature(init) for init in constructors if inspect.isfunction(init)]
    names = dict.fromkeys(name for signature in signatures for name in signature.parameters)
    return [name for name in names if name not in _NO_SETTINGS]


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, _WRAPPERS) else uncompiled(module)
    return module if inner is module else _unwrapped(inner)


def _is_number(value: object) -> bool:
    return type(value) in (int, float, bool) and value == value


def _is_factor(value: object) -> bool:
    """Other whole numbers in a function's variables are mostly counts, limits and ids."""
    return type(value) is float or (type(value) is int and value in (0, 1))


def _is_other_setting(value: Any) -> bool:
    """A shape, a library's function or a word like "mean". Other text may be a path or a key."""
    if type(value) is tuple:
        return all(map(_is_number, value))
    if type(value) is str:
        return bool(_WORD.fullmatch(value))
    return type(value) in (FunctionType, BuiltinFunctionType) and not _is_of_program(value)


def _is_of_program(function: object) -> bool:
    return type(function) is FunctionType and Place("", function).origin == "program"


def _variables(function: Any, names: list[str], owner: type | None) -> Iterator[tuple[str, object]]:
    """The defaults, outer variables and methods that a function may use."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    outer = _global_names(code)
    for name in names:
        yield name, function.__globals__.get(name) if name in outer else getattr(owner, name, None)


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)
        else:
            yield step


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> list[str]:
    return list(dict.fromkeys(step.argval for step in _steps(code) if step.opname in _NAMED))


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> set[str]:
    return {step.argval for step in _steps(code) if step.opname == "LOAD_GLOBAL"}


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> bytes:
    """The names, constants and operators in order. Layout and local names are left out."""
    words = []
    for step in _steps(code):
        if step.opname in _NAMED:
            words.append(step.argval)
        elif step.opname.startswith(_OPERATORS):
            words.append(f"{step.opname} {step.argrepr}")
        elif step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
            is_ordered = type(step.argval) is not frozenset
            words.append(step.argrepr if is_ordered else sorted(map(repr, step.argval)))
    return repr(words).encode()
