"""The results: printed as they come, and kept for JSON."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from statistics import median

from . import machine
from .trials import Plan


@dataclass(frozen=True)
class Row:
    """One measure. The first contender in ``samples`` is ours, and is compared with each of the others."""

    measure: str
    unit: str
    higher_is_better: bool
    samples: Mapping[str, Sequence[float]]

    def medians(self) -> dict[str, float]:
        return {name: median(samples) for name, samples in self.samples.items()}

    def ratios(self) -> dict[str, float]:
        """How many times better ours is: below 1, the other wins. A median of zero has no ratio."""
        (_, ours), *others = self.medians().items()
        return {
            name: ours / theirs if self.higher_is_better else theirs / ours
            for name, theirs in others
            if ours and theirs
        }

    def __str__(self) -> str:
        lines = [f"{self.measure} ({self.unit}; {'higher' if self.higher_is_better else 'lower'} is better)"]
        ratios = self.ratios()
        for name, samples in self.samples.items():
            spread = f"({number(min(samples))} - {number(max(samples))})"
            ratio = f"{ratios[name]:6.2f}x" if name in ratios else ""
            lines.append(f"  {name:<28}{number(median(samples)):>10}  {spread:<22}{ratio}".rstrip())
        return "\n".join(lines)


def tenfold(plan: Plan, measure: str, rate: Callable[[int], float], count: int) -> Row:
    """``rate`` at ten times ``count``, against itself at ``count``."""
    sizes = {f"{10 * count:,} at once": 10, f"{count:,} at once": 1}
    return Row(measure, "per second", True, plan.interleave(sizes, lambda times, n: rate(times * n), count))


@dataclass
class Section:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    seconds: float = 0


class Report:
    def __init__(self, plan: Plan) -> None:
        self.versions = machine.versions()  # a suite adds the other programs that it runs
        self._plan = plan
        self._sections: dict[str, Section] = {}
        print("{processor}, {cores} cores, {memory_gib} GiB, {system};".format(**machine.hardware()), end=" ")
        print(machine.python())
        print(f"Median (min - max) of {plan.runs} run(s), and how many times better ours is than each other.")
        if plan.quick:
            print("Quick: the counts are too small for these numbers to mean anything.")

    def begin(self, suite: str) -> None:
        self._section = self._sections[suite] = Section()
        print(f"\n== {suite} ==", flush=True)

    def end(self, seconds: float, failure: str | None) -> None:
        self._section.seconds, self._section.failure = seconds, failure
        print(f"\n{f'FAILED: {failure},' if failure else 'Done'} in {seconds:.0f} s.", flush=True)

    def add(self, row: Row) -> None:
        self._section.rows.append(row)
        print(f"\n{row}", flush=True)

    def add_each(
        self,
        ours: Collection[str],
        measure: str,
        unit: str,
        higher: bool,
        samples: Mapping[str, Sequence[float]],
    ) -> None:
        """A row for each of ``ours``, against the contenders that are not. ``{}`` is its name."""
        peers = {name: each for name, each in samples.items() if name not in ours}
        for name in ours:
            self.add(Row(measure.format(name), unit, higher, {"simpleio": samples[name], **peers}))

    def note(self, text: str) -> None:
        """Say what a reader needs to judge the rows, such as who was skipped and why."""
        self._section.notes.append(text)
        print(text, flush=True)

    def dump(self, path: Path) -> None:
        document = {
            "date": date.today().isoformat(),
            **asdict(self._plan),
            "hardware": machine.hardware(),
            "python": machine.python(),
            "versions": self.versions,
            "suites": {
                name: {**vars(section), "rows": [_as_json(row) for row in section.rows]}
                for name, section in self._sections.items()
            },
        }
        path.write_text(json.dumps(document, indent=2) + "\n")


def _as_json(row: Row) -> dict[str, object]:
    return {**asdict(row), "medians": row.medians(), "ratios": row.ratios()}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or not value else f"{value:#.3g}"
