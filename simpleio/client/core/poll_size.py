"""How many messages a poll asks for, on a link that cuts long responses.

A response counts only if it arrives whole. Where a gateway limits a request's time, or a slow link keeps
dropping, a backlog would be fetched and cut again until its ttl. So a cut makes the next polls smaller.

Invariant: only a response that had begun counts as cut. An outage, or a proxy that ends idle polls, says
nothing about size.
"""

import math

from ...errors import TransportError

GROWTH = 1.25  # with more, most of the link's time would go to responses that are cut


class CutShort(TransportError):
    """The connection ended in the middle of a response's body."""


class PollSize:
    def __init__(self, window: int) -> None:
        self._window = window
        self.most = window

    @property
    def is_reduced(self) -> bool:
        return self.most < self._window

    def cut(self) -> None:
        self.most = math.ceil(self.most / 4)

    def brought_messages(self) -> None:
        self.most = min(math.ceil(self.most * GROWTH), self._window)
