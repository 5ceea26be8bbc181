"""The public API, pinned in api.txt. A line that changes or goes needs a step in the changelog.

After a change, write the file anew with `python tests/test_api.py`, and read the diff.
"""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import hookfit
from reference import HOOKS, ROOT, Records, make_batches, make_model

PINNED = Path(__file__).with_name("api.txt")
PLUGINS = sorted(path.name for path in ROOT.glob("plugins/*/hookfit_*"))
PACKAGES = ["hookfit", "hookfit.toolkit", *PLUGINS]


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and callable(default):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def describe_class(name, kind):
    if issubclass(kind, (BaseException, dict)):
        yield f"{name} < {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
    else:
        fields = getattr(kind, "_fields", ())
    if kind not in (hookfit.State, hookfit.Hooks):  # Only the engine builds these.
        yield f"{name}{signature(kind)}"
    yield from (f"{name}.{field}" for field in fields)
    for member, value in inspect.getmembers(kind):
        if member[0] == "_" or member in fields or hasattr(value, "hookfit_impl"):
            continue
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) and "state_dict" not in member:
            yield f"{name}.{member}{signature(value)}"


def describe():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{package}.{name}"
            is_alias = value is typing.Any or typing.get_origin(value) is not None
            if inspect.isclass(value) and not is_alias:
                yield from describe_class(name, value)
            else:
                yield name + (signature(value) if inspect.isfunction(value) else "")
    for hook in HOOKS:
        yield f"hook {hook}{signature(getattr(hookfit.hookspecs, hook))}"
    for each in hookfit.installed_plugins():
        if each.distribution.replace("-", "_") in PACKAGES:
            yield f"plugin {each.name} = {each.target}"

    records, data = Records(), make_batches(4, 4)
    state = hookfit.fit(
        make_model(),
        data,
        val=data,
        metrics={"acc": hookfit.accuracy},
        val_every_steps=1,
        log_every_steps=1,
        plugins=[records],
        progress=False,
    )
    for kind, record in sorted({record["kind"]: record for record in records}.items()):
        yield f"record {kind}: {', '.join(record)}"
    yield f"settings: {', '.join(state.settings)}"


def test_the_public_api_is_as_pinned():
    assert list(describe()) == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in describe()), encoding="utf-8")
