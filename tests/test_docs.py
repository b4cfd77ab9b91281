"""The manual's code is the examples' code. A block says where it is from with ``.. example: PATH``."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.rst"), *ROOT.glob("docs/**/*.rst")])
EXCERPT = re.compile(r"^\.\. example: (\S+)\n\n\.\. code-block:: \w+\n\n((?:    .*\n|\n)+)", re.MULTILINE)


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
