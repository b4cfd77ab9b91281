"""What goes into the next request, and what to make of a request that was refused for what it carried.

Messages go in order, so one that can never pass would hold up all later ones. Batches are therefore cut
smaller after a refusal, until the culprit travels alone and can be given up.

Invariant: when acks and messages both wait and do not fit together, they take turns to go first. Otherwise
a flood of one kind would starve the other. For the same reason, when they travel in separate lanes, each kind
learns its own size: short batches that keep passing must not undo the shrinking of the other kind's.
"""

import math
from itertools import islice

from msgspec import Struct

from ...errors import Error, MessageTooLarge, TransportError
from ...protocol.limits import MAX_COUNT
from ...protocol.messages import Ack
from ..link import content_filter
from ..link.batch_size import BatchSize
from ..link.failures import may_be_for_size, status_of
from ..link.limits import answer_limit
from ..timings import Timings
from .attempts import Attempt, Lane
from .queues import Outgoing, Queues
from .sender import Sender


class Load(Struct):
    """What one request carries."""

    items: list[Outgoing]
    acks: list[Ack]
    size: int
    crowded: bool = False  # something that was ready did not fit
    probe: bool = False  # it is empty on purpose: see `content_filter`


class Refusal(Struct):
    """A lone message fails with ``error``. A lone reply is replaced by ``excuse``."""

    error: Error
    excuse: str


class Batcher:
    def __init__(self, queues: Queues, timeout: float, timings: Timings, *, consecutive: bool) -> None:
        """``consecutive`` is for a wire format that gives only the number of a batch's first message."""
        self._queues = queues
        self._consecutive = consecutive
        of_sends, of_others = BatchSize(timeout, timings), BatchSize(timeout, timings)
        self.sizes = {lane: of_sends if lane is Lane.SEND or lane.copies else of_others for lane in Lane}
        self._count = answer_limit(MAX_COUNT)
        self._filter = content_filter.ContentFilter()
        self._acks_first = True

    def take(
        self, lane: Lane, sender: Sender, now: float, *, messages: bool, acks: bool, just_one: bool
    ) -> Load:
        """Take from the queues that are due. ``just_one`` limits the messages."""
        if not (messages or acks):
            return Load([], [], 0)
        if self._filter.probe_due:
            return Load([], [], 0, probe=True)
        queues = self._queues
        taken: list[Ack] = []
        items: list[Outgoing] = []
        size = 0
        most = min(self.sizes[lane].budget(now), int(self._filter.budget.at(now)))
        acks_lead = self._acks_first or not messages
        if acks and acks_lead:
            taken, size = queues.take_acks(most, True)
        if messages:
            budget, count = most - size, 1 if just_one else math.ceil(self._count.at(now))
            if count < len(queues.messages):
                budget = min(budget, sum(item.size for item in islice(queues.messages, count)))
            items, more = sender.take(budget, not taken, self._consecutive, now)
            size += more
        if acks and not taken:
            taken, more = queues.take_acks(most - size, not items)
            size += more
        acks_left = acks and bool(queues.acks)
        messages_left = messages and bool(queues.messages)
        crowded = acks_left or messages_left
        competing = acks and messages
        if crowded and competing:
            self._acks_first = not self._acks_first
        return Load(items, taken, size, crowded)

    def answered(self, attempt: Attempt, now: float) -> None:
        if attempt.timed:
            self.sizes[attempt.lane].answered(attempt.size, now - attempt.started)
        if attempt.items:
            self._count.passed()
        if attempt.request.probe:
            self._filter.probe_passed()
        elif attempt.has_bodies:
            self._filter.passed(attempt.ids())

    def failed(self, attempt: Attempt, error: Error, now: float) -> None:
        """The request had left. A link may drop every connection that carries too much, however quickly."""
        if may_be_for_size(error):
            self.sizes[attempt.lane].unanswered(attempt.size, attempt.count)
            if attempt.items:
                self._count.failed(len(attempt.items), now)

    def split(self, attempt: Attempt, error: Error, now: float) -> bool:
        """Whether this failure only calls for smaller batches, which later ones then are."""
        if status_of(error) == 413 and attempt.count > 1:
            self.sizes[attempt.lane].allowed.failed(attempt.size, now)
            return True
        return False

    def refusal(self, attempt: Attempt, error: Error, now: float) -> Refusal | None:
        """Note a failure that `split` cannot mend. Says so if the attempt's one body will never pass."""
        status = status_of(error)
        if status == 413:
            if attempt.items or any(ack.body or ack.data for ack in attempt.request.acks):
                too_large = MessageTooLarge(f"the message was refused for its size: {error}")
                return Refusal(too_large, "its reply is too large")
        elif status in content_filter.FILTER_STATUSES:
            if not attempt.has_bodies:
                self._filter.empty_refused()
            elif self._filter.refused(list(attempt.ids()), attempt.size, now):
                blocked = TransportError(f"the message was refused for its content: {error}", status)
                return Refusal(blocked, "its reply was refused for its content")
        return None
