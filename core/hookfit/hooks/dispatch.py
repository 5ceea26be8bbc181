"""Calling hooks. How to call each one is worked out once, before the first step."""

import weakref
from collections.abc import Callable, Generator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import pluggy

from hookfit.hooks import hookspecs
from hookfit.hooks.calls import Calls
from hookfit.hooks.checks import (
    Function,
    Implementation,
    check_replacements,
    find_implementations,
    name_plugins,
)
from hookfit.hooks.guards import Skips, guarded
from hookfit.hooks.rules import RULES, rule_for
from hookfit.values.errors import PluginError, did_you_mean
from hookfit.values.types import Plugins

Interceptor = Callable[[str, str, Function], Function]


class Dispatch:
    """The hooks of one run.

    Args:
        plugins: The caller's argument.
        own_work: The engine's own part in a hook, by the hook's name.

    Attributes:
        plugins: The plugins by name.
        call: The engine's hooks as functions.
        implemented: The hooks that at least one plugin implements.
        replaced: Those of them in which a plugin replaces the engine's own work.
    """

    def __init__(self, plugins: Plugins, own_work: Mapping[str, Function]) -> None:
        self.plugins = name_plugins(plugins)
        self.arguments = _arguments_by_hook(_new_manager(self.plugins))
        found = [
            implementation
            for name, plugin in self.plugins.items()
            for implementation in find_implementations(name, plugin, self.arguments)
        ]
        check_replacements(found)
        self.implemented = frozenset(each.hook for each in found)
        plain = {each.hook for each in found if not each.wrapper}
        self.replaced = frozenset(hook for hook in plain if rule_for(hook).plain == "replaces")
        self.call = Calls()
        self.skips = Skips()
        self._implementations = sorted(found, key=lambda each: each.tier)
        self._own_work = own_work
        self._interceptors: list[Interceptor] = []
        self._kept_alive: list[Function] = []  # Pluggy gets only weak references to these.
        self._build()

    def count(self, *hooks: str) -> int:
        return sum(each.hook in hooks for each in self._implementations)

    def plugins_with(self, *hooks: str) -> set[str]:
        return {each.plugin for each in self._implementations if each.hook in hooks}

    def intercept(self, interceptor: Interceptor) -> None:
        self._interceptors.append(interceptor)
        self._build()

    def retire(self, plugin: object, hooks: tuple[str, ...]) -> None:
        mine = [x for x in self._implementations if self.plugins[x.plugin] is plugin]
        for hook in hooks:
            if not any(each.hook == hook for each in mine) or hook in self.replaced:
                raise PluginError(
                    f"retire() got {hook!r}. Pass the plugin object and hooks that it still has "
                    "in this run. A hook in which a plugin replaces the engine's work must stay."
                )
        self._implementations = [
            each for each in self._implementations if each.hook not in hooks or each not in mine
        ]
        self.implemented = frozenset(each.hook for each in self._implementations)
        self._build()

    def separate_calls(self, hook: str, *values: object) -> list[Callable[[], object]]:
        """One call for each implementation of an event, so that one can fail and the rest run."""
        if any(each.hook == hook and each.wrapper for each in self._implementations):
            return [partial(getattr(self.call, hook), *values)]
        return [partial(function, *values) for function in self._functions[hook]]

    def by_keyword(self, hook: str) -> Function:
        """Any hook as a function of keyword arguments, the way that pluggy calls hooks."""
        if rule_for(hook).plain != "chained":
            caller: Function = getattr(self._manager.hook, hook)
            return caller
        names = self.arguments[hook]
        chained = _chained(names, self._functions[hook])
        return lambda **values: chained(*[values[name] for name in names])

    def _build(self) -> None:
        self._manager = _new_manager(self.plugins)
        self._functions: dict[str, list[Function]] = {}
        for hook, arguments in self.arguments.items():
            caller = getattr(self._manager.hook, hook)
            found = [each for each in self._implementations if each.hook == hook]
            ordered = [(self._prepare(each, caller), each.wrapper) for each in found]
            if hook in self._own_work and hook not in self.replaced:
                after_tryfirst = sum(each.tier < 0 for each in found)
                ordered.insert(after_tryfirst, (self._own_work[hook], False))
            for function, wrapper in reversed(ordered):  # Pluggy calls the newest first.
                self._register(hook, function, wrapper)
            self._functions[hook] = functions = [function for function, _ in ordered]
            if any(each.wrapper for each in found):
                setattr(self.call, hook, _through_pluggy(caller, arguments))
            else:
                setattr(self.call, hook, _direct(hook, arguments, functions))

    def _prepare(self, implementation: Implementation, caller: pluggy.HookCaller) -> Function:
        hook = implementation.hook
        has_one_result = caller.spec is not None and caller.spec.opts["firstresult"]
        gives_result = hook == "run_forward" or (hook not in RULES and has_one_result)
        function = guarded(implementation, self.arguments[hook], self.skips, gives_result)
        for interceptor in self._interceptors:
            function = interceptor(implementation.plugin, hook, function)
        return function

    def _register(self, hook: str, function: Function, wrapper: bool) -> None:
        """Give pluggy a function that takes all of the hook's arguments by position."""
        # A PluginManager is a reference cycle. It must not keep plugins and their tensors alive.
        self._kept_alive.append(function)
        target = weakref.proxy(function)

        def call(*values: object) -> object:
            return target(*values)

        def wrap(*values: object) -> Generator[None, object, object]:
            return (yield from target(*values))

        marked = hookspecs.hookimpl(wrapper=wrapper)(wrap if wrapper else call)
        self._manager.register(holder := _Holder(hook, marked))
        for registered in getattr(self._manager.hook, hook).get_hookimpls():
            if registered.plugin is holder:
                registered.argnames = self.arguments[hook]


class Hooks:
    """`state.hooks`: call any hook by name, with keyword arguments, as in pluggy.

    Example:
        answers = state.hooks.on_new_best(state=state, score=score)
    """

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The run's plugins by name, in the order given."""
        return MappingProxyType(self._dispatch.plugins)

    def intercept(self, interceptor: Interceptor) -> None:
        """Replace each implementation with `interceptor(plugin_name, hook_name, function)`.

        The functions take the hook's arguments by position. A wrapper's function is a generator
        function, and its replacement must be one too.
        """
        self._dispatch.intercept(interceptor)

    def retire(self, plugin: object, *hooks: str) -> None:
        """Stop calling these hooks of `plugin` for the rest of the run, so that they cost no time.

        With several processes, all must retire the same hooks at the same point. A hook in which a
        plugin replaces the engine's own work cannot be retired.
        """
        self._dispatch.retire(plugin, hooks)

    def __getattr__(self, hook: str) -> Function:
        known = {} if hook.startswith("_") else self._dispatch.arguments
        if hook not in known:
            raise AttributeError(
                f"There is no hook {hook!r}.{did_you_mean(hook, known)} "
                "A plugin declares hooks of its own in a `hookspecs` attribute."
            )
        return self._dispatch.by_keyword(hook)


class _Holder:
    """What pluggy registers as a plugin: an object with one marked function."""

    def __init__(self, hook: str, function: Function) -> None:
        setattr(self, hook, function)


def _new_manager(plugins: Mapping[str, object]) -> pluggy.PluginManager:
    """A manager that knows the engine's hookspecs and those that the plugins declare."""
    manager = pluggy.PluginManager("hookfit")
    manager.add_hookspecs(hookspecs)
    added: list[object] = []
    for name, plugin in plugins.items():
        own = getattr(plugin, "hookspecs", None)
        if own is not None and own not in added:
            added.append(own)
            try:
                manager.add_hookspecs(own)
            except ValueError as error:
                raise PluginError(
                    f"Plugin {name!r} has hookspecs that cannot be added: {error}. Give a "
                    "class or module of @hookfit.hookspec functions with names of their own."
                ) from None
    return manager


def _arguments_by_hook(manager: pluggy.PluginManager) -> dict[str, tuple[str, ...]]:
    specs = {hook: caller.spec for hook, caller in vars(manager.hook).items()}
    for hook, spec in specs.items():
        if spec.kwargnames:
            raise PluginError(
                f"The hookspec {hook!r} gives {spec.kwargnames[0]!r} a default, which no "
                "implementation would receive. Remove it, and pass the value in each call."
            )
    return {hook: tuple(spec.argnames) for hook, spec in specs.items()}


def _through_pluggy(caller: pluggy.HookCaller, arguments: tuple[str, ...]) -> Function:
    return lambda *values: caller(**dict(zip(arguments, values, strict=True)))


def _direct(hook: str, arguments: tuple[str, ...], functions: list[Function]) -> Function:
    """Call a hook that has no wrappers. Going through pluggy would add 8% to a small step."""
    if rule_for(hook).plain == "chained":
        return _chained(arguments, functions)
    if not functions:
        return lambda *values: ()
    if len(functions) == 1 and not hook.startswith("get_"):
        return functions[0]

    def collect(*values: object) -> list[object]:
        results = []
        for function in functions:
            if (result := function(*values)) is not None:
                results.append(result)
        return results

    return collect


def _chained(arguments: tuple[str, ...], functions: list[Function]) -> Function:
    """Pass the first argument that is not `state` through each function in turn."""
    changed = next((index for index, name in enumerate(arguments) if name != "state"), 0)
    if not functions:
        return lambda *values: values[changed]

    def chain(*given: object) -> object:
        values = list(given)
        for function in functions:
            if (result := function(*values)) is not None:
                values[changed] = result
        return values[changed]

    return chain
