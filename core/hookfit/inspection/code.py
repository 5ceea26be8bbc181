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
_APPENDS = {"append", "extend"}
_CLOCKS = {"time", "monotonic", "perf_counter", "now", "utcnow"}
_CALLS = ("CALL", "PRECALL", "PUSH_NULL")
_CALLED = ("forward", "__", "on_", "transform_", "run_", "get_")  # By torch, Python or hookfit.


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

    In `if self.table is None: self.table = make()`, "table" is read, tested and assigned. To
    append to a list or to set an item of a dict is not to read it.
    """

    function: str
    globals: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    tested: set[str] = field(default_factory=set)  # Read for a condition.
    read_first: set[str] = field(default_factory=set)  # Read, and then assigned.
    from_clock: set[str] = field(default_factory=set)  # Assigned a time.
    # For each name that it assigns, those that it has tested before.
    assigned: dict[str, set[str]] = field(default_factory=dict)


class Code:
    """What some functions together do with names.

    Args:
        methods: The names of those that are methods, and so may be called only from outside.
    """

    def __init__(self, functions: Iterable[object], methods: Iterable[str] = ()) -> None:
        self._all = uses_of(functions)
        self.read = {name for uses in self._all for name in uses.read}
        self.tested = {name for uses in self._all for name in uses.tested}
        self.assigned = {name for uses in self._all for name in uses.assigned}
        self.mentioned = self.read | self.assigned
        unused = {name for name in methods if not name.startswith(_CALLED)} - self.read
        running = (uses for uses in self._all if uses.function not in {*unused, "on_fit_end"})
        self.read_in_training = {name for uses in running for name in uses.read}

    def readers(self, name: object) -> list[Uses]:
        return [uses for uses in self._all if name in uses.read] if name in self.read else []

    def assigners(self, name: object) -> list[Uses]:
        is_assigned = name in self.assigned
        return [uses for uses in self._all if name in uses.assigned] if is_assigned else []

    def conditions(self, name: str) -> set[str]:
        """The names that are tested before this one is assigned."""
        return {tested for uses in self.assigners(name) for tested in uses.assigned[name]}

    def is_output(self, name: str) -> bool:
        """Whether it is assigned, and is read only by a function that has just assigned it."""
        readers = self.readers(name)
        is_local = all(name in uses.assigned and name not in uses.read_first for uses in readers)
        return name in self.assigned and is_local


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
    loaded: list[str] = []  # The names that the current statement has loaded so far.
    reads_clock = is_walrus = has_named_key = is_constant = False
    for step, following in pairwise(_instructions(code)):
        name, target = step.argval, None
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") and name not in uses.globals:
            uses.globals.append(name)
        if step.opname in _LOADS and type(name) is str:
            loaded = [] if name in _APPENDS else [*loaded, name]
            reads_clock |= name in _CLOCKS and following.opname.startswith(_CALLS)
        elif step.opname in _STORES:
            target = name
        elif step.opname == "STORE_SUBSCR" and loaded:
            # The target of `log[n] = x` or `log[state.step] = x` is "log". Of `d["a"] = x`, "a".
            key = loaded.pop() if has_named_key and len(loaded) > 1 else None
            target = loaded.pop()
            if key is not None and is_constant:
                target = key
            elif key is not None:
                loaded.append(key)
        elif step.opname.startswith(("SWAP", "ROT_", "UNPACK_")):
            reads_clock = False  # In `a, b = x, time()` it is not known which name gets the time.
        elif "_IF_" in step.opname:
            uses.tested.update(loaded)
        if step.opname.startswith(("STORE_", "POP_", "RETURN_", "YIELD_")):
            uses.read.update(loaded)
            if target is not None and target not in uses.assigned:
                uses.read_first |= {target} & uses.read
                uses.from_clock |= {target} if reads_clock else set()
                uses.assigned[target] = set(uses.tested)
            if not is_walrus:
                loaded, reads_clock = [], False
        has_named_key = step.opname in _LOADS and type(name) is str
        is_constant = step.opname == "LOAD_CONST"
        is_walrus = step.opname in ("COPY", "DUP_TOP") and following.opname.startswith("STORE_")
    uses.read.update(loaded)
    return uses


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield step
