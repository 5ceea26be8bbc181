"""What an implementation of a hook may do, read from the hook's declaration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import pluggy

from hookfit.values.errors import PluginError
from hookfit.values.types import Split

F = TypeVar("F", bound=Callable[..., object])

# What raising `SkipStep` in a hook does: it "skips" the training step, in every process; it
# "propagates" like any exception; or it is "refused" with an error.
Skip = Literal["skips", "propagates", "refused"]


class _Rules(NamedTuple):
    is_replaceable: bool
    skip: Skip
    logs_in: tuple[Split, ...]


_FOR_PLUGINS_HOOKS = _Rules(is_replaceable=False, skip="propagates", logs_in=())


def engine_hook(
    *, replaceable: bool = False, skip: Skip = "refused", logs_in: tuple[Split, ...] = ()
) -> Callable[[F], F]:
    """Declare a hook that the engine calls. The rest follows from the prefix of its name.

    Args:
        replaceable: Whether one plugin may do the work of this `run_` hook in place of the engine.
        skip: What raising `SkipStep` in it does.
        logs_in: The splits whose records may get a new key from this hook, by `state.log`. While a
            plugin has such a hook, a `monitor` that names an unknown key is not refused at once.
    """

    def declare(function: F) -> F:
        vars(function)["hookfit_rules"] = _Rules(replaceable, skip, logs_in)
        is_work = function.__name__.startswith("run_")
        return pluggy.HookspecMarker("hookfit")(function, firstresult=is_work)

    return declare


@dataclass(frozen=True)
class Spec:
    """One hook, of the engine or of a plugin.

    Attributes:
        plain: What an implementation without `wrapper=True` does. It is "called" beside the
            others; "chained", so that it gets what the one before it returned; "replaces" the
            engine's own work, which only one plugin may do; or it is "refused".
        has_one_result: Whether the first answer that is not None ends the call, and is its result.
    """

    name: str
    arguments: tuple[str, ...]
    is_engines: bool
    plain: Literal["called", "chained", "replaces", "refused"]
    is_wrappable: bool
    has_one_result: bool
    skip: Skip
    logs_in: tuple[Split, ...]


def read_specs(namespaces: Mapping[str, object]) -> dict[str, Spec]:
    """The hooks that these classes or modules declare. The keys say who brought each namespace."""
    manager = pluggy.PluginManager("hookfit")
    for owner, namespace in namespaces.items():
        try:
            manager.add_hookspecs(namespace)  # type: ignore[arg-type]
        except ValueError as error:
            raise PluginError(
                f"Plugin {owner!r} has hookspecs that cannot be added: {error}. Give a "
                "class or module of @hookfit.hookspec functions with names of their own."
            ) from None
    return {name: _spec_of(caller) for name, caller in vars(manager.hook).items()}


def _spec_of(caller: pluggy.HookCaller) -> Spec:
    name, declared = caller.name, caller.spec
    assert declared is not None
    if declared.kwargnames:
        raise PluginError(
            f"The hookspec {name!r} gives {declared.kwargnames[0]!r} a default, which no "
            "implementation would receive. Remove it, and pass the value in each call."
        )
    rules = getattr(declared.function, "hookfit_rules", _FOR_PLUGINS_HOOKS)
    is_engines = rules is not _FOR_PLUGINS_HOOKS
    plain: Literal["called", "chained", "replaces", "refused"] = "called"
    if name.startswith("transform_"):
        plain = "chained"
    elif is_engines and name.startswith("run_"):
        plain = "replaces" if rules.is_replaceable else "refused"
    return Spec(
        name=name,
        arguments=tuple(declared.argnames),
        is_engines=is_engines,
        plain=plain,
        is_wrappable=not (is_engines and name.startswith("get_")),
        has_one_result=declared.opts["firstresult"],
        skip=rules.skip,
        logs_in=rules.logs_in,
    )
