"""Calling hooks. Pluggy holds them in order; how to call each is worked out once."""

from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import pluggy

from hookfit.hooks import hookspecs
from hookfit.hooks.checks import (
    Implementation,
    check_replacements,
    find_implementations,
    name_plugins,
)
from hookfit.hooks.guards import guarded
from hookfit.values.errors import PluginError, SkipStep, did_you_mean

Function = Callable[..., Any]
Interceptor = Callable[[str, str, Function], Function]

MAY_SKIP = ("transform_batch", "run_forward", "run_backward", "on_batch_end", "on_gradients")


class Dispatch:
    """The hooks of one run.

    `call.<hook>` takes the hook's arguments by position, and is None where nothing implements it.

    Args:
        plugins: The caller's argument.
        stages: The engine's own part in a hook, taking its arguments by position.
    """

    def __init__(self, plugins: Any, stages: Mapping[str, Function]) -> None:
        self.plugins = name_plugins(plugins)
        self.call = SimpleNamespace()
        self.defer_skip: Callable[[SkipStep], None] | None = None
        self._stages = stages
        self._interceptors: list[Interceptor] = []
        self._core = _specs(self._new_manager({}))
        self.specs = _specs(self._new_manager(self.plugins))
        found = [
            implementation
            for name, plugin in self.plugins.items()
            for implementation in find_implementations(name, plugin, self.specs, self._core)
        ]
        check_replacements(found)
        self.implementations = sorted(found, key=lambda implementation: implementation.tier)
        self._build()

    def count(self, *hooks: str) -> int:
        return sum(implementation.hook in hooks for implementation in self.implementations)

    def intercept(self, interceptor: Interceptor) -> None:
        self._interceptors.append(interceptor)
        self._build()

    def call_each(self, hook: str, *values: Any) -> list[Callable[[], Any]]:
        """An event as separate calls, so that one can fail and the rest still run."""
        if any(each.hook == hook and each.wrapper for each in self.implementations):
            return [lambda: getattr(self.call, hook)(*values)]
        return [lambda f=f: f(*values) for f in self._functions[hook]]  # type: ignore[misc]

    @staticmethod
    def _new_manager(plugins: Mapping[str, Any]) -> pluggy.PluginManager:
        manager = pluggy.PluginManager("hookfit")
        manager.add_hookspecs(hookspecs)
        added: list[Any] = []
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

    def _build(self) -> None:
        self.manager = self._new_manager(self.plugins)
        self._functions: dict[str, list[Function]] = {}
        for hook, arguments in self.specs.items():
            caller = getattr(self.manager.hook, hook)
            own = [each for each in self.implementations if each.hook == hook]
            chain = [(self._prepare(each, caller.spec.opts), each.wrapper) for each in own]
            replaced = hook.startswith("run_") and not all(each.wrapper for each in own)
            if (stage := self._stages.get(hook)) and not replaced:
                chain.insert(sum(each.tier < 0 for each in own), (stage, False))
            # Pluggy calls the last one registered first, and has other rules for trylast.
            for function, wrapper in reversed(chain):
                self.manager.register(_Proxy(hook, arguments, function, wrapper))
            self._functions[hook] = [each.function for each in reversed(caller.get_hookimpls())]
            if any(each.wrapper for each in own):
                fast = _through_pluggy(caller, arguments)
            else:
                fast = _direct(hook, arguments, [function for function, _ in chain])
            setattr(self.call, hook, fast if chain else None)

    def _prepare(self, implementation: Implementation, options: Mapping[str, Any]) -> Function:
        hook = implementation.hook
        gives_result = hook == "run_forward" or (hook not in self._core and options["firstresult"])
        function = guarded(implementation, self.specs[hook], self._on_skip, gives_result)
        for interceptor in self._interceptors:
            function = interceptor(implementation.plugin, hook, function)
        return function

    def _on_skip(self, source: Implementation, skip: SkipStep, values: tuple[Any, ...]) -> None:
        hook = source.hook
        if hook not in self._core or hook == "run_optimizer":
            raise skip
        if hook not in MAY_SKIP or not values[0].training:
            raise PluginError(
                f"Plugin {source.plugin!r} raised {type(skip).__name__} in {hook!r}, where there "
                "is no step to skip. Raise it from transform_batch to on_gradients, and only if "
                "state.training. To end the run, return a reason from get_stop_reason."
            ) from skip
        if self.defer_skip is None or (hook == "run_backward" and not source.wrapper):
            raise skip
        self.defer_skip(skip)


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

        The functions take the hook's arguments by position. That of a wrapper is a generator
        function, and its replacement must be one too.
        """
        self._dispatch.intercept(interceptor)

    def __getattr__(self, hook: str) -> Function:
        specs = {} if hook.startswith("_") else self._dispatch.specs
        if hook not in specs:
            raise AttributeError(
                f"There is no hook {hook!r}.{did_you_mean(hook, specs)} "
                "A plugin declares hooks of its own in a `hookspecs` attribute."
            )
        if not hook.startswith("transform_"):
            return getattr(self._dispatch.manager.hook, hook)  # type: ignore[no-any-return]
        chained = _direct(hook, specs[hook], self._dispatch._functions[hook])
        return lambda **values: chained(*[values[name] for name in specs[hook]])


class _Proxy:
    """One implementation as pluggy should see it: without properties, defaults or equality."""

    def __init__(self, hook: str, arguments: tuple[str, ...], function: Function, wrapper: bool):
        def call(*values: Any) -> Any:
            return function(*values)

        def wrap(*values: Any) -> Any:
            return (yield from function(*values))

        proxy = wrap if wrapper else call
        # Pluggy reads the argument names from the code of what a function says it wraps.
        count = len(arguments)
        code = (lambda: None).__code__.replace(
            co_argcount=count, co_nlocals=count, co_varnames=arguments
        )
        vars(proxy)["__wrapped__"] = FunctionType(code, {})
        setattr(self, hook, hookspecs.hookimpl(wrapper=wrapper)(proxy))


def _specs(manager: pluggy.PluginManager) -> dict[str, tuple[str, ...]]:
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
    """Call implementations without wrappers. Pluggy costs more, and cannot chain results."""
    place = next((index for index, name in enumerate(arguments) if name != "state"), 0)

    def chain(*given: Any) -> Any:
        values = list(given)
        for function in functions:
            if (result := function(*values)) is not None:
                values[place] = result
        return values[place]

    def collect(*values: Any) -> list[Any]:
        results = []
        for function in functions:
            if (result := function(*values)) is not None:
                results.append(result)
        return results

    if hook.startswith("transform_"):
        return chain
    return functions[0] if len(functions) == 1 and not hook.startswith("get_") else collect
