"""A Griffe extension that prepares hookfit's docstrings and signatures for the API reference."""

import inspect
import re
import textwrap
from typing import Any

import griffe

# Everything that is indented under "Example:", up to the next section.
EXAMPLE = re.compile(r"^Example:\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)


class ExamplesAsCode(griffe.Extension):
    """Fence each `Example:` section. Griffe would read it as prose."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(_fenced, obj.docstring.value).rstrip()


class HideHookImplementations(griffe.Extension):
    """Leave out a plugin's `@hookimpl` methods, which only the engine calls."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, method in cls.functions.items():
            if any(each.callable_path.endswith(".hookimpl") for each in method.decorators):
                cls.del_member(name)


class OptionsAsArguments(griffe.Extension):
    """Show each option with its default in place of `**options`, as `help(fit)` does."""

    def on_function(self, *, func: griffe.Function, loader: griffe.GriffeLoader, **_: Any) -> None:
        if not any(each.callable_path.endswith(".takes_options") for each in func.decorators):
            return
        live = inspect.signature(griffe.dynamic_import(func.path)).parameters
        options = loader.modules_collection["hookfit.api.options.Options"].attributes
        del func.parameters["options"]
        for name, option in options.items():
            func.parameters.add(
                griffe.Parameter(
                    name,
                    annotation=option.annotation.slice.elements[0],  # Without its `Option`.
                    kind=griffe.ParameterKind.keyword_only,
                    default=repr(live[name].default),
                )
            )


def _fenced(found: re.Match[str]) -> str:
    return f"**Example:**\n\n```python\n{textwrap.dedent(found[1]).strip()}\n```\n\n"
