"""Finding each plugin's hooks, and refusing what pluggy would let pass in silence."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hookfit.hooks.specs import Spec
from hookfit.values.arguments import check_state_methods
from hookfit.values.errors import PluginError, did_you_mean, warn
from hookfit.values.traits import traits_of

Function = Callable[..., Any]


class Implementation(NamedTuple):
    """One plugin's function for one hook, and the arguments that it asks for."""

    plugin: str
    hook: str
    function: Function
    arguments: tuple[str, ...]
    is_wrapper: bool
    tier: int  # -1 for tryfirst, 1 for trylast, and otherwise 0.


def find_implementations(
    name: str, plugin: object, specs: Mapping[str, Spec]
) -> list[Implementation]:
    """A plugin's implementations, each checked against its hook's declaration."""
    check_state_methods(f"Plugin {name!r}", plugin, PluginError)
    found, has_hooks = [], False
    for member, function in _functions(plugin):
        options = getattr(function, "hookfit_impl", None)
        if not isinstance(options, dict):
            if member in specs and not hasattr(function, "hookfit_spec"):
                raise PluginError(
                    f"Plugin {name!r} has {member!r} without @hookimpl, so it would never be "
                    "called. Decorate it with @hookfit.hookimpl, or rename it."
                )
            continue
        has_hooks = True
        hook = options.get("specname") or member
        if hook not in specs:
            if options.get("optionalhook"):
                continue
            advice = did_you_mean(hook, specs) or (
                " If another plugin declares it, add that plugin, or mark the hook "
                f"optionalhook=True. The hooks are: {', '.join(specs)}."
            )
            raise PluginError(f"Plugin {name!r} has a hook {hook!r}, which does not exist.{advice}")
        where = f"Plugin {name!r}, hook {hook!r}:"
        _check_form(where, specs[hook], function, options)
        tier = bool(options.get("trylast")) - bool(options.get("tryfirst"))
        arguments = _arguments(where, function, specs[hook].arguments)
        found.append(Implementation(name, hook, function, arguments, options["wrapper"], tier))
    if not has_hooks:
        _check_has_other_use(name, plugin)
    return found


def _check_has_other_use(name: str, plugin: object) -> None:
    """A plugin without hooks may still declare some, or have a state to save."""
    if hasattr(plugin, "step"):
        raise PluginError(
            f"Plugin {name!r} has no hooks, so nothing would call its step(). Call it from a "
            "@hookimpl on_step_end, or add a plugin that steps schedulers."
        )
    if traits_of(plugin).hookspecs is None and not hasattr(plugin, "load_state_dict"):
        raise PluginError(
            f"Plugin {name!r} has no hooks. A plugin is an object or module with @hookimpl "
            "members, a @hookimpl function named after its hook, or an installed plugin's name."
        )


def warn_of_unlisted_hooks(argument: str, value: object, plugins: Iterable[object]) -> None:
    """Warn if the object given as `loss=` or `forward=` has hooks that nothing would call."""
    owner = getattr(value, "__self__", value)
    listed = [getattr(plugin, "__self__", plugin) for plugin in plugins]
    if inspect.isroutine(owner) or any(owner is plugin for plugin in listed):
        return
    for name, member in inspect.getmembers(type(owner)):
        if isinstance(getattr(member, "hookfit_impl", None), dict):
            return warn(
                f"{argument} has the hook {name!r}, which is never called: only plugins' hooks "
                "are. List the same object in plugins= as well."
            )


def check_one_replacement(spec: Spec, implementations: Sequence[Implementation]) -> None:
    names = [repr(found.plugin) for found in implementations if not found.is_wrapper]
    if spec.plain == "replaces" and len(names) > 1:
        raise PluginError(
            f"Plugins {' and '.join(names)} each replace {spec.name!r}, and only one can. "
            "Leave one out, or make it a @hookimpl(wrapper=True)."
        )


def _functions(plugin: object) -> Iterator[tuple[str, Function]]:
    if inspect.isroutine(plugin):
        yield plugin.__name__, plugin
        return
    # Read from the namespaces, since getattr would run properties. The last base is `object`.
    members: dict[str, object] = {}
    for owner in (*reversed(type(plugin).__mro__[:-1]), plugin):
        members |= getattr(owner, "__dict__", {})
    for name, member in sorted(members.items()):
        if inspect.ismemberdescriptor(member):  # A slot.
            member = getattr(plugin, name, None)
        if isinstance(member, (staticmethod, classmethod)):
            if hasattr(member, "hookfit_impl"):  # @hookimpl is the outer decorator.
                vars(member.__func__).update(hookfit_impl=member.hookfit_impl)
            yield name, getattr(plugin, name)
        elif callable(member) and not inspect.isclass(member):
            yield name, getattr(plugin, name)


def _check_form(where: str, spec: Spec, function: Function, options: Mapping[str, object]) -> None:
    wrapper, yields = options["wrapper"], inspect.isgeneratorfunction(function)
    if options.get("hookwrapper"):
        problem = "hookwrapper=True is not supported. Use wrapper=True and `return (yield)`."
    elif options.get("tryfirst") and options.get("trylast"):
        problem = "it is both tryfirst and trylast. Choose one."
    elif inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        problem = "it is async, and nothing would await it. Use a plain def."
    elif wrapper and not spec.is_wrappable:
        problem = "this kind of hook cannot be wrapped. Drop wrapper=True and return the value."
    elif wrapper and not yields:
        problem = "a wrapper must yield once, where the wrapped work happens: `return (yield)`."
    elif yields and not wrapper and spec.is_engines:
        problem = "it yields, so its body would never run. Mark it @hookimpl(wrapper=True)."
    elif not wrapper and spec.plain == "refused":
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
