"""Which lane carries what and when, and when a held poll should be given up for another request.

`Outbound` says when messages are due, and `Inbound` when acks and polls are. This only shares them out among
the lanes, in the way that the peer allows. Requests cost the server threads, and waiting costs the user time,
so whatever can ride with a request that is due anyway does.

Invariant: it has no state, so its answers change only when the core does. A driver may sleep until the
moment that it was given, provided that it asks again after every change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ..link.calls import NEVER, NOW
from ..link.polling import Polling
from ..link.retry import RetryState
from ..timings import Timings
from .attempts import COPY_LANES, Attempt, Lane
from .inbound import Inbound
from .outbound import Outbound
from .peers import Remote
from .phases import Lifecycle
from .sender import Sender

SETTLE_S = 0.02  # that a poll's acks get to arrive before more acks abort it
SETTLE_EACH_S = 5e-5  # more, for each of those acks


@dataclass(frozen=True)
class Timetable:
    flying: Mapping[Lane, Attempt]
    lifecycle: Lifecycle
    remote: Remote
    sender: Sender
    outbound: Outbound
    inbound: Inbound
    polling: Polling
    retry: RetryState
    timings: Timings

    def ready_at(self, lane: Lane) -> float:
        """When ``lane`` should begin its next request."""
        if lane in self.flying or self.lifecycle.closed:
            return NEVER
        overlapping = self.remote.peer.overlapping
        if self.lifecycle.goodbye_due:
            return NOW if lane is (Lane.SEND if overlapping else Lane.POLL) else NEVER
        if not overlapping:
            return self._alone_at() if lane is Lane.POLL and not self.flying else NEVER
        if lane is Lane.SEND:
            return max(self.outbound.ready_at(), self.retry.send_at)
        if lane is Lane.POLL:
            at = max(self._poll_at(), self.inbound.linger_until(self.polling.ended))
        else:
            at = self._copy_at(lane) if lane.copies else self._ack_lane_at()
        return max(at, self.retry.retry_at)

    def takes(self, lane: Lane, now: float) -> tuple[bool, bool]:
        """Whether the lane's request should take messages, and whether acks."""
        messages = acks = True
        if self.remote.peer.overlapping:
            messages = lane is Lane.SEND
            # Acks that are awaited stay out of the poll, whose answer may be long in coming.
            acks = not self.inbound.acks_awaited if lane is Lane.POLL else lane is Lane.ACK
        return messages and self.outbound.ready_at() <= now, acks and self.inbound.acks_at() <= now

    def abort_at(self) -> float:
        """When the held poll should make way for another request."""
        poll = self.flying.get(Lane.POLL)
        if poll is None or poll.items or poll.request.extra.bye:
            return NEVER
        if self.lifecycle.goodbye_due:
            return NOW
        request, peer = poll.request, self.remote.peer
        if request.probe:  # what waits to be sent waits for its answer
            return NEVER
        if request.acks and self.inbound.acks_awaited and (poll.wait or peer.holds_every_request):
            return NOW  # they count as confirmed only when it is answered, which may take the whole hold
        if self.inbound.has_outdated(request) or self.outbound.has_left_behind(request):
            return NOW
        if poll.accepts_stream:
            return self.polling.late_at
        answer_is_coming = peer.honours_wait and not poll.wait
        return NEVER if peer.overlapping or answer_is_coming else self._make_way_at(poll)

    def _poll_at(self) -> float:
        releases_another = self.remote.peer.holds_every_request and bool(self.flying)
        return self.inbound.poll_at(self.polling.next_at, self.polling.ended, even_if_full=releases_another)

    # One request at a time: the poll lane carries everything

    def _alone_at(self) -> float:
        due = min(self._poll_at(), self.inbound.acks_at())
        poll_at = max(due, self.inbound.linger_until(self.polling.ended), self.retry.retry_at)
        return min(max(self.outbound.ready_at(), self.retry.send_at), poll_at)

    def _make_way_at(self, poll: Attempt) -> float:
        if not self.remote.peer.greeted:
            return max(self.sender.ready_at(), poll.started + self.timings.greeting)
        settled = poll.started + SETTLE_S + SETTLE_EACH_S * len(poll.request.acks)
        if self.inbound.acks_awaited and not poll.request.acks:
            settled = NOW
        if poll.crowded:  # the same acks would lead the next batch, so only messages gain by it
            return max(self.outbound.ready_at(), settled)
        return min(self.outbound.ready_at(), max(self.inbound.acks_at(), settled))

    # Requests side by side

    def _ack_lane_at(self) -> float:
        if self.polling.streaming:
            return self.inbound.lone_acks_at()
        if Lane.POLL in self.flying:
            return min(self.inbound.acks_at(), self._nudge_at())
        poll_is_coming = self._poll_at() <= self.polling.ended + self.timings.linger
        return NEVER if poll_is_coming and not self.inbound.acks_awaited else self.inbound.acks_at()

    def _nudge_at(self) -> float:
        """When to send a second request, only so that the first is answered and shows us connected."""
        if not (self.remote.peer.holds_every_request and self.retry.doubtful):
            return NEVER
        if self.polling.nudged or len(self.flying) > 1:
            return NEVER
        return self.flying[Lane.POLL].started + self.timings.greeting

    def _copy_at(self, lane: Lane) -> float:
        if (at := self.outbound.copy_at()) == NEVER or self.retry.doubtful:
            return NEVER
        return at if lane is next(each for each in COPY_LANES if each not in self.flying) else NEVER
