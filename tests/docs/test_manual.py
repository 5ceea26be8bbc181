"""Every Python block of the manual runs, page by page and in order."""

import pydoc
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hookfit
from reference import ROOT, make_loader, make_model

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])


def name(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    """Each block, padded so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, found.start(1)) + found[1]


@pytest.mark.parametrize("page", [page for page in PAGES if any(python_blocks(page))], ids=name)
def test_python_blocks_run(page):
    # What the manual takes as given: a classifier 6-8-3 and its data.
    names = {
        "__name__": "__main__",
        "torch": torch,
        "nn": nn,
        "F": F,
        "fit": hookfit.fit,
        "make_model": make_model,
        "model": make_model(),
        "train_loader": make_loader(32, shuffle=True),
        "val_loader": make_loader(8, seed=2),
        "test_loader": make_loader(8, seed=3),
    }
    for block in python_blocks(page):
        exec(compile(block, page, "exec"), names)


def has_anchor(page, anchor):
    text = page.read_text(encoding="utf-8")
    # On the site, `::: name` gives an anchor to that object and to each of its members.
    generated = re.findall(r"^::: (.*)", text, re.MULTILINE)
    if any(f"{anchor}.".startswith(f"{each}.") for each in generated):
        return pydoc.locate(anchor) is not None
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{name(page)} links to {path}"
        if anchor:
            assert has_anchor(target, anchor), f"{name(page)} links to {path}#{anchor}"
