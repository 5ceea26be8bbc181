"""MkDocs hooks that add the site's generated pages.

These are the README as the home page, the changelog, a page for each script in `docs/examples`,
and the API reference of each package under `plugins/`.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("plugins/*/hookfit_*/__init__.py"))


def on_config(config: MkDocsConfig) -> None:
    """List the plugins' API pages in the navigation."""
    section = _section(_section(config.nav, "Reference"), "Plugin API")
    section[:] = [{package: f"api/{package}.md"} for package in PACKAGES]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {"index.md": _from_root("README.md"), "changelog.md": _from_root("CHANGELOG.md")}
    for package in PACKAGES:
        pages[f"api/{package}.md"] = f"::: {package}\n    options:\n      heading_level: 1\n"
    for script in ROOT.glob("docs/examples/*.py"):
        pages[f"examples/{script.stem}.md"] = (
            f"# {script.name}\n\n[Download]({script.name}) · [All examples](../examples.md)\n\n"
            f"````python\n{script.read_text(encoding='utf-8')}````\n"
        )
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    # A search should offer the written pages before the generated ones.
    if page.file.src_uri.startswith(("api", "examples/", "changelog")):
        page.meta["search"] = {"boost": 0.3}
    # A link to an example opens its page, because a browser would download the script.
    return re.sub(r"\]\(examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)


def _from_root(name: str) -> str:
    """The text of a file in the repository's root, with its links as seen from `docs/`."""
    text = (ROOT / name).read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _section(entries: Any, title: str) -> Any:
    return next(entry[title] for entry in entries if title in entry)
