"""Numbered bodies, so that a receiver can tell which are missing, repeated, changed or out of order."""

from typing import Any

TEXT = "x" * 100
DIGITS = 8


def numbered(template: Any, count: int) -> list[Any]:
    """A string keeps its length, and starts with the number. Other JSON becomes ``[number, template]``."""
    if isinstance(template, str):
        return [f"{number:0{DIGITS}}{template[DIGITS:]}" for number in range(count)]
    return [[number, template] for number in range(count)]
