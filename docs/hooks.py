"""Adapts the pages and docstrings for MkDocs, so that they can stay as GitHub shows them."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
#: The pages at the top of the repository, and their names on the site.
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
TOP_PAGES |= {"CHANGELOG.md": "CHANGELOG.md", "LICENSE": "LICENSE.txt"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages at the top of the repository."""
    for name, target in TOP_PAGES.items():
        files.append(File.generated(config, target, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Rewrite the links that enter or leave ``docs/``, since the site has only that folder."""
    is_top = page.file.src_uri in TOP_PAGES.values()
    for name, target in TOP_PAGES.items():
        markdown = markdown.replace(f"]({name}" if is_top else f"](../{name}", f"]({target}")
    return markdown.replace("](docs/", "](") if is_top else markdown


class Docstrings(griffe.Extension):
    """Turns the docstrings into the Markdown that mkdocstrings expects."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Show references as code, and examples as doctests."""
        if obj.docstring:
            text = re.sub(r":(?:class|func|meth|attr|mod|data):`~?", "`", obj.docstring.value)
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)
