"""The site that MkDocs builds: its API reference, its examples, and what it loads."""

import html
import importlib
import inspect
import re
import subprocess
import sys

import pytest

from reference import HOOKS, ROOT

pytest.importorskip("mkdocs", reason='The site needs pip install ".[docs]"')
pytestmark = pytest.mark.slow

PAGES = {"hookfit": "api", "hookfit.toolkit": "api-toolkit"} | {
    path.parent.name: f"api/{path.parent.name}"
    for path in ROOT.glob("plugins/*/hookfit_*/__init__.py")
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def read(site, page):
    return (site / page / "index.html").read_text(encoding="utf-8")


def code_blocks(page):
    blocks = re.findall(r"<pre>(.*?)</pre>", page, re.DOTALL)
    return [html.unescape(re.sub(r"<[^>]*>", "", block)).strip() for block in blocks]


def public_names(package):
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in module.__all__ if name != "hookspecs"}


def test_no_public_name_is_missing(site):
    wanted = {
        page: [f"{each}.{name}" for name in public_names(each)] for each, page in PAGES.items()
    }
    wanted["api-hooks"] = [f"hookfit.hookspecs.{hook}" for hook in HOOKS]
    for page, names in wanted.items():
        headings = re.findall(r'<h\d id="([^"]+)"', read(site, page))
        assert [name for name in names if name not in headings] == []


def test_examples_in_docstrings_are_shown_as_code(site):
    examples = [
        (page, inspect.cleandoc("\n" + value.__doc__.partition("Example:\n")[2]).strip())
        for package, page in PAGES.items()
        for value in public_names(package).values()
        if "Example:\n" in (value.__doc__ or "")
    ]
    assert examples
    shown = {page: code_blocks(read(site, page)) for page in PAGES.values()}
    assert [example for page, example in examples if example not in shown[page]] == []


def test_the_signature_of_fit_has_its_options_with_their_defaults(site):
    signature = next(block for block in code_blocks(read(site, "api")) if block.startswith("fit("))
    assert re.search(r"accumulate: int ?= ?1", signature)
    assert "**options" not in signature


def test_a_link_to_an_example_opens_a_page_with_its_source(site):
    assert 'href="quickstart/"' in read(site, "examples")
    source = (ROOT / "docs/examples/quickstart.py").read_text(encoding="utf-8")
    assert source.strip() in code_blocks(read(site, "examples/quickstart"))


def test_no_page_loads_anything_from_another_host(site):
    pages = list(site.rglob("*.html"))
    assert pages
    for page in pages:
        loaded = r'<(?:script|link|img|iframe)\b[^>]*="((?:https?:)?//[^"]*)"'
        assert re.findall(loaded, page.read_text(encoding="utf-8")) == [], page
