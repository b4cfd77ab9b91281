"""``python -m benchmarks.page RESULTS.json`` rewrites the figures and the chart in docs/performance.rst."""

import json
import sys
import textwrap
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from .processes import CHECKOUT
from .report import number

PAGE = CHECKOUT / "docs/performance.rst"
HEADING = "Figures\n-------\n"
TITLES = {
    "peers": "Against the peers",
    "shapes": "Other bodies",
    "ways": "Other ways to use it",
    "steady": "A steady flow from afar",
    "durable": "Durable stores and the outbox",
    "costs": "Backlogs and absent members",
    "idle": "Idle clients",
    "crowd": "A large crowd",
    "fanout": "A publish on each store",
    "shell": "The command line",
    "scale": "Scale",
    "wrangler": "The wrangler",
}
COLUMNS = {
    "python-socketio, polling": "socketio polling",
    "python-socketio, WebSocket": "socketio WebSocket",
    "paho-mqtt, QoS 1": "paho-mqtt",
}


def table(rows: list[dict[str, Any]]) -> str:
    peers = [name for name in COLUMNS if any(name in row["medians"] for row in rows)]
    cells = [["Measure", "simpleio", *(COLUMNS[name] for name in peers), "Compared with"]]
    for row in rows:
        (first, ours), *others = row["medians"].items()
        shown = {name: f"{number(value)} ({row['ratios'].get(name, 1):.2f}x)" for name, value in others}
        unit = "/s" if "second" in row["unit"] else "" if row["unit"] == "count" else f" {row['unit']}"
        own = number(ours) + unit + ("" if first == "simpleio" else f" ({first})")
        columns = [shown.pop(name, "") for name in peers]
        cells.append(
            [row["measure"], own, *columns, "; ".join(f"{name}: {text}" for name, text in shown.items())]
        )
    if not any(line[-1] for line in cells[1:]):
        cells = [line[:-1] for line in cells]
    lines = [",".join(f'"{cell}"' for cell in line) for line in cells]
    return "\n   ".join([".. csv-table::", ":header-rows: 1\n", *lines])


def chart(rows: list[dict[str, Any]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "simpleio"}
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for at, (name, label) in enumerate(COLUMNS.items()):
        ratios = [row["ratios"][name] for row in rows]
        places = [n + (at - 1) * 0.27 for n in range(len(rows))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.27, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2g}x" for ratio in ratios], padding=2, fontsize=8)
    axes.set(
        xscale="log", xlim=(0.2, 60), xlabel="How many times better simpleio is (left of 1, the peer wins)"
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 30], ["0.5", "1", "2", "5", "10", "30"])
    axes.set_yticks(range(len(rows)), [row["measure"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    machine = "{processor}, {cores} cores, {memory_gib} GiB, {system}".format(**results["hardware"])
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        textwrap.fill(
            f"Medians of {results['runs']} runs on {machine}; {results['python']}; {versions}.",
            110,
            break_on_hyphens=False,
        ),
        "In brackets is how many times better simpleio is: below 1, the other wins.",
        ".. image:: performance.svg\n   :alt: The first table's ratios, as bars",
    ]
    for name, title in TITLES.items():
        parts += [f"{title}\n{'~' * len(title)}", table(results["suites"][name]["rows"])]
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + "\n".join([HEADING, "\n\n".join(parts), ""]))
    chart(results["suites"]["peers"]["rows"], PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
