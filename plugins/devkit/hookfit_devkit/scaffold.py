"""Writing a new plugin project from the files in `template/`."""

import importlib.util
import keyword
import re
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template

import hookfit
from hookfit import UsageError

_MAX_LENGTH = 30
# The template imports these names, so its class cannot take one of them.
_IMPORTED = ("Any", "Output", "State", "Tensor")
_TEMPLATES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    ".gitignore": "gitignore.in",
    "$package/__init__.py": "plugin.py.in",
    "$package/py.typed": None,
    "tests/test_$package.py": "test.py.in",
}


def write_project(name: str, parent: Path) -> Path:
    """Make the folder `hookfit-<name>` in `parent`. If that fails, nothing is left behind."""
    _check_spelling(name)
    folder, package = parent / f"hookfit-{name}", f"hookfit_{name.replace('-', '_')}"
    if folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} exists already. Choose another name, or move it away.")
    _check_free(name, package)
    title = "".join(word.capitalize() for word in name.split("-"))
    if keyword.iskeyword(title) or title in _IMPORTED:
        title += "Plugin"
    values = {"name": name, "package": package, "Class": title}

    try:
        folder.mkdir()
        try:
            for path, template in _TEMPLATES.items():
                target = folder / Template(path).substitute(values)
                target.parent.mkdir(exist_ok=True)
                target.write_text(Template(_read(template)).substitute(values), encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be written: {error.strerror}. Run this where you can write."
        ) from error
    return folder


def _read(template: str | None) -> str:
    if template is None:
        return ""
    return (files("hookfit_devkit") / "template" / template).read_text(encoding="utf-8")


def _check_spelling(name: str) -> None:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).lower()
    tidy = re.sub(r"^(hookfit-)+", "", "-".join(re.findall(r"[a-z0-9]+", spaced)))
    usable = tidy[:1].isalpha() and len(tidy) <= _MAX_LENGTH
    if not usable or tidy != name:
        raise UsageError(
            f"{name!r} cannot name a plugin. Use up to {_MAX_LENGTH} lower-case letters, digits "
            "and single hyphens, start with a letter, and leave out the prefix 'hookfit-': "
            f"hookfit new {tidy if usable and name.isascii() else 'grad-noise'}"
        )


def _check_free(name: str, package: str) -> None:
    for found in hookfit.installed_plugins():
        if found.name == name:
            raise UsageError(
                f"{found.distribution} already offers a plugin named {name!r}. Choose another name."
            )
    if importlib.util.find_spec(package):
        raise UsageError(f"A package named {package} is installed already. Choose another name.")
