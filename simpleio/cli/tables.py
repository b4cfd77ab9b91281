"""Rows for whoever reads stdout: a table for a terminal, and JSON Lines for anything else."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from .console import escaped, say, write, write_text

Row = dict[str, Any]
Columns = Mapping[str, Callable[[Row], object]]  # each heading, and what gives its cell

ROWS_A_WRITE = 500


def show(rows: Iterable[Row], columns: Columns, if_empty: str) -> None:
    rows = iter(rows)
    if not os.isatty(1):
        while some := list(islice(rows, ROWS_A_WRITE)):
            write(some)
    elif everything := list(rows):
        write_text(_table(everything, columns))
    else:
        say(if_empty)


def add(rows: list[Row], columns: Columns) -> None:
    """A second table, for details that JSON Lines already have."""
    if rows and os.isatty(1):
        write_text(f"\n{_table(rows, columns)}")


def _text(value: object) -> str:
    return "-" if value is None else escaped(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [c for c in text if not unicodedata.combining(c)]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _table(rows: list[Row], columns: Columns) -> str:
    lines = [list(columns), *([_text(cell(row)) for cell in columns.values()] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def padded(line: list[str]) -> str:
        return "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        )

    return "".join(f"{padded(line).rstrip()}\n" for line in lines)


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
