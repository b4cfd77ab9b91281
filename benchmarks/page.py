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
from .report import number

TITLES = {
    "peers": "Against each peer",
    "shapes": "Other bodies, and replies",
    "ways": "Other ways to use it",
    "steady": "A steady flow from afar",
    "durable": "Durable stores and the outbox",
    "costs": "Backlogs and absent members",
    "idle": "Idle clients",
    "crowd": "A large crowd",
    "fanout": "A publish on each store",
    "topics": "Topics",
    "jobs": "Job queues",
    "shell": "The command line",
    "scale": "Ten times the size",
    "soak": "A million messages",
    "wrangler": "The wrangler",
}
COLUMNS = {
    "python-socketio, polling": "socketio polling",
    "python-socketio, WebSocket": "socketio WebSocket",
    "paho-mqtt, QoS 1": "paho-mqtt",
}
PAHO = "paho-mqtt, QoS 1"
HEADLINE = {
    "peers": [
        "Up, send",
        "Down, send",
        "Down, send_many",
        "Request and reply, on uvicorn",
        "Request and reply, on gthread",
        "One message down",
        "1 MB bodies, up",
    ],
    "steady": [f"Age of 100 messages a second at 50 ms, {way}" for way in ("up", "down")],
    "idle": ["A publish reaches 5,000 clients"],
}


def _unit(row: dict[str, Any]) -> str:
    return "/s" if "second" in row["unit"] else "" if row["unit"] == "count" else f" {row['unit']}"


def _csv(cells: list[list[str]]) -> str:
    lines = [",".join(f'"{cell}"' for cell in line) for line in cells]
    return "\n   ".join([".. csv-table::", ":header-rows: 1\n", *lines])


def _rivals(row: dict[str, Any]) -> dict[str, str | None]:
    """Who stands in each column of the headline: for python-socketio, the transport that did better."""
    ratios = row["ratios"]
    transports = [name for name in ratios if name.startswith("python-socketio")]
    return {
        "python-socketio": min(transports, key=ratios.get, default=None),
        "paho-mqtt": PAHO if PAHO in ratios else None,
    }


def headline(rows: list[dict[str, Any]]) -> str:
    cells = [["Measure", "simpleio", "python-socketio", "paho-mqtt"]]
    for row in rows:
        shown = [
            f"{number(row['medians'][name])} ({row['ratios'][name]:.2f}x)" if name else ""
            for name in _rivals(row).values()
        ]
        cells.append([row["measure"], number(row["medians"]["simpleio"]) + _unit(row), *shown])
    return _csv(cells)


def table(rows: list[dict[str, Any]]) -> str:
    peers = [name for name in COLUMNS if any(name in row["medians"] for row in rows)]
    cells = [["Measure", "simpleio", *(COLUMNS[name] for name in peers), "Compared with"]]
    for row in rows:
        (first, ours), *others = row["medians"].items()
        shown = {name: f"{number(value)} ({row['ratios'].get(name, 1):.2f}x)" for name, value in others}
        own = number(ours) + _unit(row) + ("" if first == "simpleio" else f" ({first})")
        columns = [shown.pop(name, "") for name in peers]
        cells.append(
            [row["measure"], own, *columns, "; ".join(f"{name}: {text}" for name, text in shown.items())]
        )
    if not any(line[-1] for line in cells[1:]):
        cells = [line[:-1] for line in cells]
    return _csv(cells)


def chart(rows: list[dict[str, Any]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "simpleio"}
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for at, label in enumerate(("python-socketio", "paho-mqtt")):
        found = {n: row["ratios"][name] for n, row in enumerate(rows) if (name := _rivals(row)[label])}
        places = [n + (at - 0.5) * 0.38 for n in found]
        bars = axes.barh(places, [ratio - 1 for ratio in found.values()], 0.38, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in found.values()], padding=2, fontsize=8)
    ratios = [row["ratios"][name] for row in rows for name in _rivals(row).values() if name]
    axes.set(xscale="log", xlabel="Times better than the peer (left of 1, the peer wins)")
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 30], ["0.2", "0.5", "1", "2", "5", "10", "30"])
    axes.set_xlim(min([1, *ratios]) / 2, max([1, *ratios]) * 2)
    axes.set_yticks(range(len(rows)), [row["measure"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def merge(documents: list[dict[str, Any]]) -> dict[str, Any]:
    """A later suite replaces an earlier one, unless it failed and the earlier one did not."""
    suites: dict[str, Any] = {}
    versions: dict[str, str] = {}
    for document in documents:
        versions |= document["versions"]
        for name, suite in document["suites"].items():
            if not suite["failure"] or name not in suites or suites[name]["failure"]:
                suites[name] = {**suite, "runs": document["runs"]}
    return {**documents[-1], "versions": versions, "suites": suites}


def figures(results: dict[str, Any], page: str) -> str:
    """A suite that has no results keeps the table that it has in ``page``."""
    machine = "{processor}, {cores} cores, {memory_gib} GiB, {system}".format(**results["hardware"])
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    runs = " or ".join(map(str, sorted({suite["runs"] for suite in results["suites"].values()})))
    setting = f"Medians of {runs} runs on {machine}; {results['python']}; {versions}."
    parts = [textwrap.fill(setting, 110, break_on_hyphens=False)]
    for name, title in TITLES.items():
        suite = results["suites"].get(name)
        if suite and suite["rows"]:
            parts += [f"{title}\n{'~' * len(title)}", table(suite["rows"])]
            parts += [note for note in suite["notes"] if note.startswith("Skipped")]
            if suite["failure"]:
                parts.append("This suite did not finish, so some of its rows are missing.")
        elif kept := re.search(rf"^{title}\n~+\n.*?(?=\n\n[^\n]+\n~+\n|\n\n\.\. end)", page, re.M | re.S):
            parts.append(kept[0])
        if not suite or suite["failure"]:
            print(f"{name}: {suite['failure'] if suite else 'no results'}", file=sys.stderr)
    return "\n\n".join(parts)


def fill(text: str, part: str, content: str) -> str:
    """Replace what is between the comments ``.. begin PART`` and ``.. end PART``."""
    begin, end = f".. begin {part}\n", f".. end {part}\n"
    text, count = re.subn(
        f"{re.escape(begin)}.*?{re.escape(end)}", lambda _: f"{begin}\n{content}\n\n{end}", text, flags=re.S
    )
    if count != 1:
        sys.exit(f"expected one {begin.strip()!r} with its {end.strip()!r}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="later ones replace a suite")
    parser.add_argument("--root", type=Path, default=CHECKOUT, help="a copy of the checkout to write to")
    arguments = parser.parse_args()
    documents = [json.loads(path.read_text()) for path in arguments.files]
    if any(document["quick"] for document in documents) and arguments.root.resolve() == CHECKOUT:
        parser.error("--quick figures mean nothing: give --root a copy to write them to")
    results = merge(documents)
    rows = []
    for name, measures in HEADLINE.items():
        found = {row["measure"]: row for row in results["suites"].get(name, {}).get("rows", [])}
        rows += [found[measure] for measure in measures if measure in found]
        for measure in measures:
            if measure not in found:
                print(f"the headline lacks {measure!r}, from {name}", file=sys.stderr)
    if not rows:
        parser.error(f"the headline needs results of {', '.join(HEADLINE)}")
    page, readme = arguments.root / "docs/performance.rst", arguments.root / "README.rst"
    texts = {path: fill(path.read_text("utf-8"), "headline", headline(rows)) for path in (page, readme)}
    texts[page] = fill(texts[page], "figures", figures(results, texts[page]))
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    chart(rows, page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
