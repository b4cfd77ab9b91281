"""Numbered bodies, so that a receiver can tell which are missing, repeated, changed or out of order."""

from typing import Any

TEXT = "x" * 100
SMALL = {"user": "alice", "action": "move", "x": 120, "y": 45, "seen": True}
DIGITS = 8


def numbered(template: Any, count: int) -> list[Any]:
    """A string keeps its length, and starts with the number. A dict gains the key ``n``.

    Other JSON becomes ``[number, template]``.
    """
    if isinstance(template, str):
        return [f"{number:0{DIGITS}}{template[DIGITS:]}" for number in range(count)]
    if isinstance(template, dict):
        return [{"n": number, **template} for number in range(count)]
    return [[number, template] for number in range(count)]


def in_order(bodies: list[Any]) -> list[Any]:
    return sorted(bodies, key=lambda body: body["n"] if isinstance(body, dict) else body)
