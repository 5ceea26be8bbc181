"""The messages that the troubleshooting page quotes are those that the code gives."""

import ast
import re

from reference import ROOT


def quoted_messages():
    """The code spans of each row's first cell, unless that cell is a symptom told in words."""
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    for cell in re.findall(r"^\| (`[^|]*`) \|", page, re.MULTILINE):
        yield from re.findall(r"`([^`]+)`", cell)


def strings_in_the_source():
    """Every string but the docstrings. The parser has joined those that span several lines."""
    for path in [*ROOT.glob("core/**/*.py"), *ROOT.glob("plugins/*/hookfit_*/**/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_each_quoted_message_is_in_the_source():
    source = "\n".join(strings_in_the_source())
    # "..." stands for a name or a number that the message fills in.
    parts = [part.strip() for message in quoted_messages() for part in message.split("...")]
    assert parts
    assert [part for part in parts if part not in source] == []
