"""The manual reads whole without Sphinx, and its code is the examples' code.

A block says where it is from with ``.. example: PATH``.
"""

import io
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from docutils import nodes
from docutils.core import publish_doctree

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.rst"), *ROOT.glob("docs/**/*.rst")])
EXCERPT = re.compile(r"^\.\. example: (\S+)\n\n\.\. code-block:: \w+\n\n((?:    .*\n|\n)+)", re.MULTILINE)
TOCTREE = re.compile(r"^\.\. toctree::\n(?:   .*\n|\n)+", re.MULTILINE)
INDEX, API = ROOT / "docs/index.rst", ROOT / "docs/api.rst"


def lines_of(code):
    return "\n" + "\n".join(line.strip() for line in code.strip().splitlines()) + "\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ".. example:" in page.read_text()], ids=lambda page: page.name
)
def test_each_excerpt_is_in_its_example(page):
    excerpts = EXCERPT.findall(page.read_text())
    assert len(excerpts) == page.read_text().count(".. example:")
    for path, code in excerpts:
        assert lines_of(code) in lines_of((ROOT / "examples" / path).read_text()), path


def parse(page):
    """Gives docutils' warnings, and the files that the page's links and images point to."""
    text = page.read_text(encoding="utf-8")
    warnings = io.StringIO()
    settings = {"warning_stream": warnings, "halt_level": 5, "file_insertion_enabled": False}
    tree = publish_doctree(
        TOCTREE.sub("", text) if page == INDEX else text, str(page), settings_overrides=settings
    )
    urls = [urlsplit(node.get("refuri") or node.get("uri", "")) for node in tree.findall(nodes.Element)]
    return warnings.getvalue(), {
        (page.parent / url.path).resolve() for url in urls if url.path and not url.scheme
    }


@pytest.mark.parametrize("page", [page for page in PAGES if page != API], ids=lambda page: page.name)
def test_a_page_reads_in_plain_docutils_and_its_links_lead_somewhere(page):
    warnings, targets = parse(page)
    assert warnings == ""
    assert [target for target in targets if not target.exists()] == []


def test_the_index_links_to_every_page():
    pages = {page.resolve() for page in ROOT.glob("docs/**/*.rst") if page != INDEX}
    assert pages - parse(INDEX)[1] == set()
