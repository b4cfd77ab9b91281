"""Limits that the way to the server has, and that only failures reveal.

A gateway may limit the size of a request or the length of a hold, a NAT the pause on a connection, and a
slow link the length of a response. The same request would fail again and again, so each has a `Limit`, which
shrinks when a request fails. docs/architecture-client.rst lists them.

Invariant: every limit recovers, since the failures may have been an outage, or the network may change.
"""

from .calls import NEVER


class Limit:
    """The most of something to try, from ``least`` to ``full``.

    A failure brings it to ``shrink`` times what was tried, unless it is among the first ``excused`` in a row.
    It is full again ``relearn`` seconds later. With no ``relearn``, each success doubles it instead.
    """

    def __init__(
        self, full: float, *, shrink: float, least: float = 0, excused: int = 0, relearn: float = NEVER
    ) -> None:
        self._full, self._least, self._shrink = full, least, shrink
        self._excused, self._relearn = excused, relearn
        self.reset()

    def reset(self) -> None:
        self._most, self._until, self._failures = self._full, NEVER, 0

    def at(self, now: float) -> float:
        return self._most if now < self._until else self._full

    def failed(self, tried: float, now: float) -> None:
        self._failures += 1
        if self._failures > self._excused:
            self._most = min(max(tried * self._shrink, self._least), self._full)
            self._until = now + self._relearn

    def passed(self) -> None:
        self._failures = 0
        if self._relearn == NEVER:
            self._most = min(2 * self._most, self._full)


def answer_limit(full: int, least: int = 1) -> Limit:
    """On the messages or bytes that one response is about.

    A response counts only if it arrives whole, and its size cannot be known in advance: a poll brings
    messages, and a batch brings replies. One failure alone is more likely a dropped connection.
    """
    return Limit(full, shrink=1 / 4, least=least, excused=1)
