"""Whose code a function is, and what it does with the names in it."""

import dis
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Literal

from hookfit.values.attributes import own_attributes

# "base" is Python, torch and NumPy, whose code keeps no state for a program.
Origin = Literal["base", "library", "program"]

_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST"}
_STORES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"}
_APPENDS = {"append", "extend", "add"}


@cache
def origin_of(module: str) -> Origin:
    """Whose module this is. A library is whatever pip has put in its own folder."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "numpy"):
        return "base"
    file = str(own_attributes(sys.modules.get(module)).get("__file__"))
    is_installed = "site-packages" in file or "dist-packages" in file
    return "library" if is_installed or package.partition("_")[0] == "hookfit" else "program"


@dataclass
class Uses:
    """What one function does with attributes, outer variables and keys, each by its last name.

    In `if self.table is None: self.table = make()`, "table" is read, tested and assigned.
    """

    function: str
    globals: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    tested: set[str] = field(default_factory=set)  # Read for a condition.
    assigned: set[str] = field(default_factory=set)
    appended: set[str] = field(default_factory=set)  # This alone does not count as reading.
    read_first: set[str] = field(default_factory=set)  # Read, and then assigned.
    # For each assigned name, those that were tested before it was assigned.
    conditions: dict[str, set[str]] = field(default_factory=dict)

    def _assign(self, name: str) -> None:
        if name not in self.assigned:
            self.read_first |= {name} & self.read
            self.conditions[name] = set(self.tested)
        self.assigned.add(name)


def uses_of(functions: Iterable[object]) -> list[Uses]:
    """What each of these does with names, leaving out any that is no Python function or method.

    Example:
        sets_flag = "asked" in uses_of([handler])[0].assigned
    """
    plain = (item.__func__ if type(item) is MethodType else item for item in functions)
    return [_read(function.__code__) for function in plain if type(function) is FunctionType]


@lru_cache(maxsize=4096)
def _read(code: CodeType) -> Uses:
    """Read a function's bytecode, and that of the lambdas and comprehensions in it."""
    uses = Uses(code.co_name)
    in_statement: list[str] = []  # The names that were loaded since the last statement ended.
    is_walrus = False
    for step, following in pairwise(_instructions(code)):
        name = step.argval
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") and name not in uses.globals:
            uses.globals.append(name)
        if step.opname in _LOADS and type(name) is str:
            is_appended = following.opname in _LOADS and following.argval in _APPENDS
            (uses.appended if is_appended else uses.read).add(name)
            in_statement.append(name)
        elif step.opname in _STORES:
            uses._assign(name)
        elif step.opname == "STORE_SUBSCR" and in_statement:
            uses._assign(in_statement[-1])
        elif "_IF_" in step.opname:
            uses.tested.update(in_statement)
        if step.opname.startswith(("STORE_", "POP_")) and not is_walrus:
            in_statement = []
        is_walrus = step.opname in ("COPY", "DUP_TOP") and following.opname.startswith("STORE_")
    return uses


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield step
