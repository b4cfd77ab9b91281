"""Takes the outcome of each message to the process that waits for it, which is the entry's ``origin``.

This process's own go into the transaction's effects. Another's are left in notes, and it is told to collect
them. Those that it does not collect are discarded, since it has probably ended.
"""

from typing import Any

from ...protocol.messages import Ack
from .log import Log
from .records import Uncollected
from .transaction import COLLECT, load_acks, save_acks

UNCOLLECTED_KEPT_S = 600.0
MAX_ORIGINS = 256  # processes for which one log's outcomes are kept


def report(log: Log[Any], outcomes: list[tuple[str, Ack]]) -> None:
    """Each is an origin, and the outcome for it."""
    by_origin: dict[str, list[Ack]] = {log.origin: log.effects.outcomes}
    for origin, outcome in outcomes:
        by_origin.setdefault(origin, []).append(outcome)
    del by_origin[log.origin]
    uncollected = log.state.uncollected
    for origin, acks in by_origin.items():
        if origin not in uncollected and len(uncollected) >= MAX_ORIGINS:
            _discard(log, next(iter(uncollected)))
        left = uncollected.setdefault(origin, Uncollected(log.now))
        save_acks(log.transaction, f"outcomes {origin} {left.count}", acks)
        left.count += 1
        log.tidy_at(left.since + UNCOLLECTED_KEPT_S)
        log.transaction.announce(origin, COLLECT)


def collect(log: Log[Any]) -> None:
    if (left := log.state.uncollected.get(log.origin)) is not None:
        for acks in load_acks(log.transaction, [f"outcomes {log.origin} {n}" for n in range(left.count)]):
            log.effects.outcomes += acks
        _discard(log, log.origin)


def tidy(log: Log[Any]) -> None:
    for origin, left in list(log.state.uncollected.items()):
        if left.since + UNCOLLECTED_KEPT_S <= log.now:
            _discard(log, origin)
        else:
            log.tidy_at(left.since + UNCOLLECTED_KEPT_S)


def _discard(log: Log[Any], origin: str) -> None:
    for number in range(log.state.uncollected.pop(origin).count):
        save_acks(log.transaction, f"outcomes {origin} {number}", [])
