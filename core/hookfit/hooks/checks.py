"""Finding each plugin's hooks, and refusing what pluggy would let pass in silence."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hookfit.hooks.catalogue import plugin as build_plugin
from hookfit.hooks.rules import ADDED_LATER, RULES, rule_for
from hookfit.values.arguments import check_state_methods
from hookfit.values.errors import PluginError, did_you_mean, warn
from hookfit.values.types import Plugins

Function = Callable[..., Any]


@dataclass(frozen=True)
class Implementation:
    """One plugin's function for one hook, and the arguments that it asks for."""

    plugin: str
    hook: str
    function: Function
    arguments: tuple[str, ...]
    wrapper: bool
    tier: int  # -1 for tryfirst, 1 for trylast, and otherwise 0.


def name_plugins(plugins: Plugins) -> dict[str, object]:
    """The `plugins` argument as objects by name. If two share a name, the second is `Name#2`."""
    if isinstance(plugins, (set, frozenset, Mapping)):
        raise PluginError(f"plugins= is a {type(plugins).__name__}. Pass a list: order matters.")
    if not isinstance(plugins, (list, tuple, Iterator)):
        plugins = () if plugins is None else [plugins]
    named: dict[str, object] = {}
    listed: list[object] = []
    for given in plugins:
        if inspect.isclass(given):
            raise PluginError(
                f"Plugin {given.__name__!r} is a class. Pass an instance: {given.__name__}()."
            )
        plugin: Any = build_plugin(given) if isinstance(given, str) else given
        own_name = inspect.isroutine(plugin) or inspect.ismodule(plugin)
        name = base = plugin.__name__ if own_name else type(plugin).__name__
        if any(given is other or (isinstance(given, str) and given == other) for other in listed):
            raise PluginError(
                f"Plugin {name!r} is listed twice, so its hooks would run twice. List it once."
            )
        listed.append(given)
        while name in named:
            name = f"{base}#{int(name.partition('#')[2] or 1) + 1}"
        named[name] = plugin
    return named


def find_implementations(
    name: str, plugin: object, specs: Mapping[str, tuple[str, ...]]
) -> list[Implementation]:
    """A plugin's implementations, checked against `specs`, which has each hook's arguments."""
    check_state_methods(f"Plugin {name!r}", plugin, PluginError)
    found, marked = [], False
    for member, function in _functions(plugin):
        options = getattr(function, "hookfit_impl", None)
        if not isinstance(options, dict):
            is_hook = member in specs and member not in ADDED_LATER
            if is_hook and not hasattr(function, "hookfit_spec"):
                raise PluginError(
                    f"Plugin {name!r} has {member!r} without @hookimpl, so it would never be "
                    "called. Decorate it with @hookfit.hookimpl, or rename it."
                )
            continue
        marked, hook = True, options.get("specname") or member
        if hook not in specs:
            if options.get("optionalhook"):
                continue
            advice = did_you_mean(hook, specs) or (
                " If another plugin declares it, add that plugin, or mark the hook "
                f"optionalhook=True. The hooks are: {', '.join(specs)}."
            )
            raise PluginError(f"Plugin {name!r} has a hook {hook!r}, which does not exist.{advice}")
        where = f"Plugin {name!r}, hook {hook!r}:"
        _check_form(where, hook, function, options)
        tier = bool(options.get("trylast")) - bool(options.get("tryfirst"))
        arguments = _arguments(where, function, specs[hook])
        found.append(Implementation(name, hook, function, arguments, options["wrapper"], tier))
    if not marked and hasattr(plugin, "step"):
        raise PluginError(
            f"Plugin {name!r} has no hooks, so nothing would call its step(). Call it from a "
            "@hookimpl on_step_end, or add a plugin that steps schedulers."
        )
    if not (marked or hasattr(plugin, "hookspecs") or hasattr(plugin, "load_state_dict")):
        raise PluginError(
            f"Plugin {name!r} has no hooks. A plugin is an object or module with @hookimpl "
            "members, a @hookimpl function named after its hook, or an installed plugin's name."
        )
    return found


def warn_of_unlisted_hooks(argument: str, value: object, plugins: Iterable[object]) -> None:
    """Warn if the object given as `loss=` or `forward=` has hooks that nothing would call."""
    owner = getattr(value, "__self__", value)
    listed = [getattr(each, "__self__", each) for each in plugins]
    if inspect.isroutine(owner) or any(owner is each for each in listed):
        return
    for name, member in inspect.getmembers(type(owner)):
        if isinstance(getattr(member, "hookfit_impl", None), dict):
            return warn(
                f"{argument} has the hook {name!r}, which is never called: only plugins' hooks "
                "are. List the same object in plugins= as well."
            )


def check_replacements(implementations: list[Implementation]) -> None:
    for hook in (hook for hook, rule in RULES.items() if rule.plain == "replaces"):
        names = [repr(i.plugin) for i in implementations if i.hook == hook and not i.wrapper]
        if len(names) > 1:
            raise PluginError(
                f"Plugins {' and '.join(names)} each replace {hook!r}, and only one can. "
                "Leave one out, or make it a @hookimpl(wrapper=True)."
            )


def _functions(plugin: object) -> Iterator[tuple[str, Function]]:
    if inspect.isroutine(plugin):
        yield plugin.__name__, plugin
        return
    for name in dir(plugin):
        member = inspect.getattr_static(plugin, name, None)  # This does not run properties.
        if isinstance(member, (staticmethod, classmethod)):
            if hasattr(member, "hookfit_impl"):  # @hookimpl is the outer decorator.
                vars(member.__func__).update(hookfit_impl=member.hookfit_impl)
            yield name, getattr(plugin, name)
        elif callable(member) and not inspect.isclass(member):
            yield name, getattr(plugin, name)


def _check_form(where: str, hook: str, function: Function, options: Mapping[str, object]) -> None:
    rule = rule_for(hook)
    wrapper, yields = options["wrapper"], inspect.isgeneratorfunction(function)
    if options.get("hookwrapper"):
        problem = "hookwrapper=True is not supported. Use wrapper=True and `return (yield)`."
    elif options.get("tryfirst") and options.get("trylast"):
        problem = "it is both tryfirst and trylast. Choose one."
    elif inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        problem = "it is async, and nothing would await it. Use a plain def."
    elif wrapper and not rule.wrappable:
        problem = "this kind of hook cannot be wrapped. Drop wrapper=True and return the value."
    elif wrapper and not yields:
        problem = "a wrapper must yield once, where the wrapped work happens: `return (yield)`."
    elif yields and not wrapper and hook in RULES:
        problem = "it yields, so its body would never run. Mark it @hookimpl(wrapper=True)."
    elif not wrapper and rule.plain == "refused":
        problem = "it can only be wrapped. Use @hookimpl(wrapper=True) and `return (yield)`."
    else:
        return
    raise PluginError(f"{where} {problem}")


def _arguments(where: str, function: Function, offered: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the `offered` arguments that `function` asks for."""
    wanted: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            return offered
        by_name = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY)
        if by_name and name in offered:
            wanted.append(name)
            continue
        advice = did_you_mean(name, set(offered) - {*wanted, name})
        if parameter.default is parameter.empty or advice or name in offered:
            raise PluginError(
                f"{where} it cannot be given the argument {name!r}.{advice} "
                f"It may take these by name: {', '.join(offered) or 'none'}."
            )
    return tuple(wanted)
