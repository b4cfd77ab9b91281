"""Rewrites the figures and the chart in docs/performance.rst, and the README's table, from JSON results."""

import argparse
import json
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from .processes import CHECKOUT
from .published import DETAILS, HEADLINE
from .report import number

Row = dict[str, Any]

MAIN_PEERS = "python-socketio", "Celery", "launchdarkly"


def _ours(row: Row) -> str:
    unit = "/s" if "second" in row["unit"] else f" {row['unit']}"
    return number(next(iter(row["medians"].values()))) + unit


def _peer(row: Row) -> str:
    """Of python-socketio's transports, the one that did better."""
    return str(min((name for name in row["ratios"] if name.startswith(MAIN_PEERS)), key=row["ratios"].get))


def _csv(cells: list[list[str]]) -> str:
    lines = [",".join(f'"{cell}"' for cell in line) for line in cells]
    return "\n   ".join([".. csv-table::", ":header-rows: 1\n", *lines])


def headline(rows: dict[str, Row]) -> str:
    cells = [["Measure", "simpleio", "Peer", "Times better"]]
    for title, row in rows.items():
        peer = _peer(row)
        theirs = f"{peer.partition(',')[0]}: {number(row['medians'][peer])}"
        cells.append([title, _ours(row), theirs, f"{row['ratios'][peer]:.2f}"])
    return _csv(cells)


def details(rows: dict[str, Row]) -> str:
    cells = [["Measure", "simpleio", "Compared with (times better)"]]
    for title, row in rows.items():
        ratios = row["ratios"]
        names = [name for name in ratios if not name.startswith("python-socketio") or name == _peer(row)]
        others = [f"{name}: {number(row['medians'][name])} ({ratios[name]:.2f})" for name in names]
        cells.append([title, _ours(row), "; ".join(others)])
    return _csv(cells)


def chart(rows: dict[str, Row], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "simpleio"}
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    ratios = [row["ratios"][_peer(row)] for row in rows.values()]
    colours = ["tab:blue" if ratio > 1 else "tab:orange" for ratio in ratios]
    bars = axes.barh(list(rows), [ratio - 1 for ratio in ratios], 0.6, left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="Times better than the peer (left of 1, the peer wins)")
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 30], ["0.2", "0.5", "1", "2", "5", "10", "30"])
    axes.set_xlim(min([1, *ratios]) / 2, max([1, *ratios]) * 2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def choose(documents: list[dict[str, Any]], wanted: list[tuple[str, str, str]]) -> dict[str, Row]:
    """The rows by their titles. A later document's replaces an earlier one's."""
    found = {
        (name, row["measure"]): row
        for document in documents
        for name, suite in document["suites"].items()
        for row in suite["rows"]
    }
    if missing := [f"{suite}: {measure}" for _, suite, measure in wanted if (suite, measure) not in found]:
        sys.exit("\n".join(["The results lack these rows:", *missing]))
    return {title: found[suite, measure] for title, suite, measure in wanted}


def setting(documents: list[dict[str, Any]]) -> str:
    machine = "{processor}, {cores} cores, {memory_gib} GiB, {system}".format(**documents[-1]["hardware"])
    versions = {name: version for document in documents for name, version in document["versions"].items()}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if "simpleio" not in name)
    runs = " or ".join(map(str, sorted({document["runs"] for document in documents})))
    text = f"Medians of {runs} runs on {machine}; {documents[-1]['python']}; {listed}."
    return textwrap.fill(text, 110, break_on_hyphens=False)


def fill(path: Path, part: str, content: str) -> None:
    """Replace what is between the comments ``.. begin PART`` and ``.. end PART``."""
    begin, end = f".. begin {part}\n", f".. end {part}\n"
    pattern, text = f"{re.escape(begin)}.*?{re.escape(end)}", path.read_text("utf-8")
    text, count = re.subn(pattern, lambda _: f"{begin}\n{content}\n\n{end}", text, flags=re.S)
    if count != 1:
        sys.exit(f"expected one {begin.strip()!r} with its {end.strip()!r} in {path}")
    path.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="later ones replace a row")
    parser.add_argument("--root", type=Path, default=CHECKOUT, help="a copy of the checkout to write to")
    arguments = parser.parse_args()
    documents = [json.loads(path.read_text()) for path in arguments.files]
    if any(document["quick"] for document in documents) and arguments.root.resolve() == CHECKOUT:
        parser.error("--quick figures mean nothing: give --root a copy to write them to")
    main_rows, other_rows = choose(documents, HEADLINE), choose(documents, DETAILS)
    page = arguments.root / "docs/performance.rst"
    for path in page, arguments.root / "README.rst":
        fill(path, "headline", headline(main_rows))
    fill(page, "details", details(other_rows))
    fill(page, "setting", setting(documents))
    chart(main_rows, page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
