"""A hook cannot be added without its docs and a test."""

import inspect
import re

import pytest

from hookfit import hookspecs
from reference import HOOKS, ROOT

PAGE = (ROOT / "docs/hooks.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_has_a_docstring_a_row_and_a_place_in_the_order(hook):
    spec = getattr(hookspecs, hook)
    assert spec.__doc__
    assert f"| `{hook}({', '.join(inspect.signature(spec).parameters)})` |" in PAGE
    assert hook in re.search(r"## The order of calls\n\n```text(.*?)```", PAGE, re.DOTALL)[1]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_is_implemented_by_some_test(hook):
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert any(re.search(rf'def {hook}\(|specname="{hook}"', source) for source in sources)
