"""Calling hooks. How to call each one is worked out once, and not in each step.

The order and the results follow pluggy's rules. pluggy's own loop would add 8% to a small step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from hookfit.hooks import hookspecs
from hookfit.hooks.catalogue import name_plugins
from hookfit.hooks.defaults import BUILTIN, build_builtin
from hookfit.hooks.guards import Skips, guarded, is_relayed_stop
from hookfit.hooks.implementations import (
    Function,
    Implementation,
    check_one_replacement,
    find_implementations,
)
from hookfit.hooks.specs import Spec, read_specs
from hookfit.values.errors import PluginError, did_you_mean
from hookfit.values.state import State
from hookfit.values.traits import traits_of
from hookfit.values.types import Plugins

Interceptor = Callable[[str, str, Function], Function]

ENGINE_SPECS = read_specs({"hookfit": hookspecs})


class Dispatch:
    """The hooks of one run.

    The engine asks `implemented` and `replaced` whether a plugin needs something that is costly,
    or may have changed something. Those count only the listed plugins, never the built-in ones.

    Args:
        plugins: The caller's argument.

    Attributes:
        plugins: The listed plugins by name.
        builtin: The built-in plugins that are on, by name.
        call: Each hook as a function of its arguments: `call.on_step_end(state, skipped)`. A
            `get_` hook returns the answers that are not None.
        implemented: The hooks that a listed plugin implements.
        replaced: Those of them in which a plugin replaces the engine's own work.
    """

    def __init__(self, plugins: Plugins) -> None:
        self.plugins, off_switches = name_plugins(plugins)
        self.builtin = build_builtin(off_switches)
        prefixed = {BUILTIN + name: plugin for name, plugin in self.builtin.items()}
        self.all_plugins = prefixed | self.plugins
        self.specs = _specs_with_those_of(self.all_plugins)
        self.skips = Skips()
        # By hook, in calling order. Their functions take the hook's arguments by position.
        self._implementations: dict[str, list[Implementation]] = {hook: [] for hook in self.specs}
        for name, plugin in self.all_plugins.items():
            for found in find_implementations(name, plugin, self.specs):
                function = guarded(found, self.specs[found.hook], self.skips)
                self._implementations[found.hook].append(found._replace(function=function))
        for hook, implementations in self._implementations.items():
            implementations.sort(key=_place_in_order)
            check_one_replacement(self.specs[hook], implementations)
        self.implemented = {hook for hook in self.specs if self._listed(hook)}
        self.replaced = {hook for hook in self.implemented if self._is_replaced(hook)}

        self._own_work: dict[str, Function] = {}
        self._retired: set[tuple[int, str]] = set()  # The id of a plugin, and a hook.
        self.call = SimpleNamespace()
        self._wrappers: dict[str, list[Function]] = {}  # By hook, the outermost first.
        self._plain: dict[str, list[Function]] = {}
        for hook in self.specs:
            self._build(hook)

    def _listed(self, hook: str) -> list[Implementation]:
        return [found for found in self._implementations[hook] if found.plugin in self.plugins]

    def _is_replaced(self, hook: str) -> bool:
        has_plain = any(not found.is_wrapper for found in self._implementations[hook])
        return has_plain and self.specs[hook].plain == "replaces"

    def count(self, *hooks: str) -> int:
        """How many implementations of these hooks the listed plugins have."""
        return sum(len(self._listed(hook)) for hook in hooks)

    def plugins_with(self, *hooks: str) -> list[str]:
        names = {found.plugin for hook in hooks for found in self._implementations[hook]}
        return [name for name in self.plugins if name in names]

    def set_own_work(self, **by_hook: Function) -> None:
        """Say what the engine itself does in these hooks. Plugins come before, after or around."""
        self._own_work |= by_hook
        for hook in by_hook:
            self._build(hook)

    def around(self, hook: str, state: State, work: Callable[[], object]) -> None:
        """Do `work` inside the wrappers of a `run_` hook."""
        _inside(self._wrappers[hook], lambda state: work())(state)

    def separate_calls(self, hook: str, *values: object) -> list[Callable[[], object]]:
        """One call for each implementation of an event, so that one can fail and the rest run."""
        functions = [getattr(self.call, hook)] if self._wrappers[hook] else self._plain[hook]
        return [partial(function, *values) for function in functions]

    def intercept(self, interceptor: Interceptor) -> None:
        for hook in self.implemented:
            implementations = self._implementations[hook]
            for index, found in enumerate(implementations):
                if found.plugin in self.plugins:
                    function = interceptor(found.plugin, hook, found.function)
                    implementations[index] = found._replace(function=function)
            self._build(hook)

    def retire(self, plugin: object, hook: str) -> None:
        if (id(plugin), hook) in self._retired:  # A hook that calls itself may retire twice.
            return
        before = self._implementations.get(hook, [])
        kept = [found for found in before if self.all_plugins[found.plugin] is not plugin]
        loses_its_work = hook in self.replaced and all(found.is_wrapper for found in kept)
        if len(kept) == len(before) or loses_its_work:
            raise PluginError(
                f"retire() got {hook!r}. Pass the plugin object and hooks that it has "
                "in this run. A hook that replaces the engine's own work must stay."
            )
        self._implementations[hook] = kept
        self._retired.add((id(plugin), hook))
        if not self._listed(hook):
            self.implemented.discard(hook)
        self._build(hook)

    def _build(self, hook: str) -> None:
        spec, implementations = self.specs[hook], self._implementations[hook]
        wrappers = [found.function for found in implementations if found.is_wrapper]
        plain = [found.function for found in implementations if not found.is_wrapper]
        if hook in self._own_work and hook not in self.replaced:
            after_tryfirst = sum(
                found.tier < 0 and not found.is_wrapper for found in implementations
            )
            plain.insert(after_tryfirst, self._own_work[hook])
        self._wrappers[hook], self._plain[hook] = wrappers, plain
        setattr(self.call, hook, _inside(wrappers, _one_after_another(spec, plain)))


class Hooks:
    """`state.hooks`: call any hook by name, with keyword arguments, as in pluggy.

    Example:
        answers = state.hooks.on_new_best(state=state, score=score)
    """

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The plugins that the caller has listed, by name and in the order given."""
        return MappingProxyType(self._dispatch.plugins)

    @property
    def builtin(self) -> Mapping[str, Any]:
        """The built-in plugins that are on, by name."""
        return MappingProxyType(self._dispatch.builtin)

    def plugins_with(self, *hooks: str) -> list[str]:
        """The names of the listed plugins that implement any of these hooks."""
        return self._dispatch.plugins_with(*(self._spec(hook).name for hook in hooks))

    def intercept(self, interceptor: Interceptor) -> None:
        """Replace each listed plugin's hooks with `interceptor(plugin_name, hook_name, function)`.

        The functions take the hook's arguments by position. A wrapper's function is a generator
        function, and its replacement must be one too.
        """
        self._dispatch.intercept(interceptor)

    def retire(self, plugin: object, *hooks: str) -> None:
        """Stop calling these hooks of `plugin` for the rest of the run, so that they cost no time.

        With several processes, all must retire the same hooks at the same point. A hook that
        replaces the engine's own work cannot be retired.
        """
        for hook in hooks:
            self._dispatch.retire(plugin, hook)

    def __getattr__(self, hook: str) -> Function:
        if hook.startswith("_"):  # Such as `__deepcopy__`, or `_dispatch` on a copy.
            raise AttributeError(hook)
        return partial(self._call, self._spec(hook))

    def _spec(self, hook: str) -> Spec:
        specs = self._dispatch.specs
        if hook not in specs:
            raise AttributeError(
                f"There is no hook {hook!r}.{did_you_mean(hook, specs)} "
                "A plugin declares hooks of its own in a `hookspecs` attribute."
            )
        return specs[hook]

    def _call(self, spec: Spec, /, **values: object) -> object:
        if missing := [name for name in spec.arguments if name not in values]:
            raise PluginError(f"The call of the hook {spec.name!r} lacks {missing[0]}=. Pass it.")
        return getattr(self._dispatch.call, spec.name)(*[values[name] for name in spec.arguments])


def _specs_with_those_of(plugins: Mapping[str, object]) -> Mapping[str, Spec]:
    namespaces: dict[str, object] = {}
    for name, plugin in plugins.items():
        declared = traits_of(plugin).hookspecs
        if declared is not None and declared not in namespaces.values():
            namespaces[name] = declared
    return read_specs({"": hookspecs, **namespaces}) if namespaces else ENGINE_SPECS


def _place_in_order(implementation: Implementation) -> tuple[int, bool]:
    """The built-in plugins come before the listed ones. With `trylast`, they come after them."""
    is_very_last = implementation.tier > 0 and implementation.plugin.startswith(BUILTIN)
    return implementation.tier, is_very_last


def _one_after_another(spec: Spec, functions: Sequence[Function]) -> Function:
    """A function that calls a hook's implementations that are not wrappers."""
    if spec.plain == "chained":
        return _chained(spec.arguments, functions)
    if spec.has_one_result and len(functions) == 1:
        return functions[0]

    def first_answer(*values: object) -> object:
        answers = (function(*values) for function in functions)
        return next((answer for answer in answers if answer is not None), None)

    def all_answers(*values: object) -> list[object]:
        answers = []
        for function in functions:
            if (answer := function(*values)) is not None:
                answers.append(answer)
        return answers

    return first_answer if spec.has_one_result else all_answers


def _chained(arguments: tuple[str, ...], functions: Sequence[Function]) -> Function:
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


def _inside(wrappers: Sequence[Function], work: Function) -> Function:
    for wrapper in reversed(wrappers):
        work = partial(_call_wrapper, wrapper, work)
    return work


def _call_wrapper(wrapper: Function, work: Function, *values: object) -> object:
    """Run the wrapper up to its `yield`, do the work, and give it the result or the error."""
    body = wrapper(*values)
    next(body)
    try:
        result = work(*values)
    except BaseException as error:
        try:
            return _run_to_end(body.throw, error)
        except RuntimeError as relayed:
            if not is_relayed_stop(relayed, error):
                raise
        raise  # The work's own StopIteration.
    return _run_to_end(body.send, result)


def _run_to_end(resume: Function, given: object) -> object:
    try:
        resume(given)
    except StopIteration as stop:
        return stop.value
    finally:
        del given  # An error's traceback refers to this frame, which would make a cycle.
    raise PluginError("The wrapper that an interceptor returned yielded twice. Yield exactly once.")
