"""What a plugin may say about itself, besides its hooks and its `state_dict`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """The optional attributes of a plugin, with the values that hold where it lacks them.

    Attributes:
        per_process: Its state differs between processes. Each then gets its own back at a resume,
            and not rank 0's.
        follows_weights: Its state is made from the weights, as an average is, so a plugin that
            takes the weights back should take this state back too.
        reports_only: Its state cannot change training, so a resume may add or drop it in silence.
        stateless: What it changes in itself is made again by each run, as a cache or a timer is,
            so a snapshot need not hold any of it.
        harmless_arguments: Its arguments that cannot change the weights. A resume that changes
            one of them is still exact.
        describe_arguments: A method that gives its arguments for the run's description.
        hookspecs: A class or module of `@hookspec` functions, which declare new hooks.
    """

    per_process: bool = False
    follows_weights: bool = False
    reports_only: bool = False
    stateless: bool = False
    harmless_arguments: Collection[str] = ()
    describe_arguments: Callable[[], Mapping[str, Any]] | None = None
    hookspecs: object = None


def traits_of(plugin: object) -> Traits:
    """Read a plugin's optional attributes.

    Example:
        watchers = [p for p in state.hooks.plugins.values() if traits_of(p).reports_only]
    """
    defaults = Traits._field_defaults
    return Traits._make(getattr(plugin, name, default) for name, default in defaults.items())
