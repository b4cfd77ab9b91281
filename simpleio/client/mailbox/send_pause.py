"""How long to wait when the server has taken a batch and confirmed none of it.

Sending it again at once would spin. Invariant: the wait is bounded, and ends as soon as any answer shows
that the server has moved on.
"""

import math

from ...protocol.messages import ResponseAdditions
from ..link.retry import MAX_RETRY_AFTER

RESEND = 0.1  # seconds before messages that our server left unconfirmed go again, unless it names a pause


class SendPause:
    def __init__(self) -> None:
        self.until = -math.inf
        self._in_a_row = 0  # answers which said that our last batch is still running

    @property
    def server_is_busy(self) -> bool:
        return self._in_a_row > 0

    def begin(self, answer: ResponseAdditions, now: float) -> None:
        asked = min(answer.pause, MAX_RETRY_AFTER)
        usual = 0 if answer.session is None else RESEND
        self.until = now + (asked or usual) * min(1 + self._in_a_row, 4)
        if asked:
            self._in_a_row += 1

    def end(self) -> None:
        self.until, self._in_a_row = -math.inf, 0
