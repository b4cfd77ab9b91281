"""Copies: small requests beside the batch that is in flight, so that a new message need not wait for it.

One batch flies at a time, so on a long link a steady flow would wait half a round trip on average. A copy
holds every unconfirmed message from the oldest on. The server runs those that it has not run, in order, so
it does not matter which of the requests arrives first, or whether a copy arrives at all.

Invariant: a copy owns nothing. Its messages stay in the queue or in the batch, and its answer can only
confirm them. A copy that fails or falls short merely makes us do without copies for a while.
"""

from ..link.calls import NEVER, NOW
from .attempts import COPY_LANES, Attempt
from .sender import Sender

MOST_BYTES = 16_000  # of unconfirmed messages: with more, repeating them costs more than it gains
NEAR_S = 0.02  # of round trip, below which there is little to gain
FAR_S = 0.5  # and above which the link or the server is probably overloaded
A_ROUND_TRIP = 1 + len(COPY_LANES)  # requests: a new message then waits a tenth of a round trip on average
FIRST_REST_S = 0.1
LONGEST_REST_S = 300.0


class Copies:
    def __init__(self) -> None:
        self._round_trip = 0.0  # of the last batch
        self._departed = NOW  # the last batch or copy
        self._rest = FIRST_REST_S
        self._resting_until = NOW

    def ready_at(self, sender: Sender) -> float:
        """When to send a copy, given that a batch is in flight."""
        worth_it = NEAR_S <= self._round_trip <= FAR_S and sender.size <= MOST_BYTES
        if not worth_it or not sender.has_unsent or sender.streams.replaying:
            return NEVER
        return max(self._departed + self._round_trip / A_ROUND_TRIP, self._resting_until)

    def departed(self, now: float) -> None:
        self._departed = now

    def batch_answered(self, batch: Attempt, now: float) -> None:
        self._round_trip = now - batch.started

    def ended(self, all_confirmed: bool, now: float) -> None:
        """Slow handlers look like a long link, until a copy finds the server still busy with the batch."""
        if all_confirmed:
            self._rest = max(self._rest / 2, FIRST_REST_S)
        elif now >= self._resting_until:
            self._resting_until, self._rest = now + self._rest, min(4 * self._rest, LONGEST_REST_S)
