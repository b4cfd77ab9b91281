"""Tells a body that a content filter refuses from a server that refuses everything.

A web application firewall answers 403 to a request for what one message in it says. Messages go in order,
so retrying would hold up all later ones for good. But an expired login gets a 403 too, and then nothing
may be given up. The test is a probe: an empty POST, which follows every refusal. While probes pass,
refused batches are halved until one message, or one handler's reply, travels alone.

Invariant: a body is given up only when it has been refused three times alone, with a probe passing between
each time and the next, and no empty request refused meanwhile. After three are given up in a row, the
filter is taken to refuse everything. That is an outage, and no more are given up until a body passes.
"""

from collections.abc import Iterable

from ...protocol.limits import BATCH
from .limits import Limit

FILTER_STATUSES = (403, 406)  # ModSecurity is often set to answer 406
STRIKES = 3  # refusals of one body
IN_A_ROW = 3  # bodies given up
SUSPECTS = 8  # whose refusals are remembered: one that expires meanwhile never comes again


class ContentFilter:
    def __init__(self) -> None:
        self.probe_due = False  # no body may be sent until a probe has passed
        self.budget = Limit(BATCH, shrink=1 / 2, least=1)  # a batch's weight, unless it is a single message
        self._strikes: dict[str, int] = {}
        self._given_up = 0

    def refused(self, ids: list[str], size: int, now: float) -> bool:
        """A batch with a body in it was refused. Returns whether to give up its only member."""
        if self._given_up >= IN_A_ROW:
            return False
        self.probe_due = True
        self.budget.failed(size, now)
        if len(ids) > 1:
            return False
        strikes = self._strikes.pop(ids[0], 0) + 1
        if strikes == STRIKES:
            self._given_up += 1
            return True
        self._strikes[ids[0]] = strikes
        if len(self._strikes) > SUSPECTS:
            del self._strikes[next(iter(self._strikes))]
        return False

    def empty_refused(self) -> None:
        """A request with no body of the user's was refused, so the bodies were not to blame."""
        self._strikes.clear()
        self.budget.reset()

    def probe_passed(self) -> None:
        self.probe_due = False

    def passed(self, ids: Iterable[str]) -> None:
        """A batch with a body in it got through."""
        self._given_up = 0
        self.budget.passed()
        if self._strikes:
            for id in ids:
                self._strikes.pop(id, None)
