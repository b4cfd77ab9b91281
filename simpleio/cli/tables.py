"""Rows for whoever reads stdout: a table for a terminal, and JSON Lines for anything else."""

import os
import time
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any

import msgspec

from .. import StoreError
from .console import escaped, say, write, write_text

Row = dict[str, Any]
Columns = Mapping[str, str | Callable[[Row], object]]  # each heading, and its field or what gives its cell

ROWS_A_WRITE = 500
JSON_SHOWN = 200  # characters in a cell


def row(kind: str, name: str, status: object) -> Row:
    """The status of a user, a topic or a queue. An error stands for a damaged one."""
    if isinstance(status, StoreError):
        return {kind: name, "error": str(status)}
    return {kind: name, **msgspec.to_builtins(status)}


def show(rows: Iterable[Row], columns: Columns, if_empty: str) -> None:
    rows = iter(rows)
    if not os.isatty(1):
        while some := list(islice(rows, ROWS_A_WRITE)):
            write(some)
    elif everything := list(rows):
        write_text(_table(everything, columns))
    else:
        say(if_empty)


def show_first(
    first: Callable[[int], Sequence[msgspec.Struct]], limit: int, columns: Columns, if_empty: str
) -> None:
    found = first(limit + 1)
    show(map(msgspec.structs.asdict, found[:limit]), columns, if_empty)
    if len(found) > limit:
        say(f"these are the first {limit}: raise --limit for more")


def show_with_peers(status: Row, columns: Columns, field: str, peer_columns: Columns) -> None:
    """One status, and a second table of its clients or workers, which JSON Lines already have."""
    show([status], columns, "")
    if status[field] and os.isatty(1):
        write_text(f"\n{_table(status[field], peer_columns)}")


def _text(row: Row, cell: str | Callable[[Row], object]) -> str:
    value = row.get(cell) if isinstance(cell, str) else cell(row)
    return "-" if value is None else escaped(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [c for c in text if not unicodedata.combining(c)]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def cut(text: str, width: int) -> str:
    """As much as fits in this many columns."""
    return text[: sum(used <= width for used in accumulate(map(_width, text)))]


def _table(rows: list[Row], columns: Columns) -> str:
    lines = [list(columns), *([_text(row, cell) for cell in columns.values()] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def padded(line: list[str]) -> str:
        return "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        )

    return "".join(f"{padded(line).rstrip()}\n" for line in lines)


def as_json(field: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        text = msgspec.json.encode(row[field]).decode()
        return text if len(text) <= JSON_SHOWN else f"{text[:JSON_SHOWN]}..."

    return cell


def live(peers: list[Row] | None) -> str:
    """Of clients or workers, which the row of a damaged record lacks."""
    return "damaged" if peers is None else f"{sum(each['live'] for each in peers)} of {len(peers)} live"


def age(moment: float | None) -> str | None:
    return None if moment is None else duration(time.time() - moment)


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


BACKLOG: Columns = {"BYTES": "size", "OLDEST": lambda row: duration(row.get("oldest"))}
PRESENCE: Columns = {
    "LIVE": lambda row: "yes" if row["live"] else "no",
    "LAST SEEN": lambda row: age(row["last_seen"]),
}
