"""Takes a request's batch through its handlers: which messages may start now, and what came of them.

An ack is never sent before it is on record. Messages start strictly in order, so one that must wait, for a
`Retry` or because it has expired and its client has yet to notice, holds back those behind it.
"""

import math
from collections.abc import Callable, Container, Generator
from typing import Any, TypeVar

from msgspec import Struct

from ...protocol.messages import Ack, Envelope, Request, ack_weight
from ..log.log import Log
from ..steps import Step
from . import deduplication, leases
from .records import Session

T = TypeVar("T")

SUSPECTS_A_REQUEST = 200  # each is a commit that repeats the replies of those before it
CARRIED = 64_000  # bytes of recorded acks, at most, in a response that also has new ones
BUSY_PAUSE_S = 0.25  # seconds that a client is told to wait while its batch cannot start


class Handle(Struct):
    """Run the handlers of ``envelopes``, in order, and send back a `Handled`. A `RecordAcks` always follows.

    Start no more after ``timings.slice``, once the acks weigh more than ``room``, or at one that has expired.
    ``now`` is the store's time, and ``attempt`` is that of the first envelope.
    """

    envelopes: list[Envelope]
    attempt: int
    now: float
    room: float


class Handled(Struct):
    """``acks`` answer the first envelopes. The other fields say what happened in the next one's handler."""

    acks: list[Ack]
    retry_after: float | None = None
    stopped: bool = False  # the web server is stopping this worker
    killed: bool = False  # and that is for taking too long


class Isolate(Struct):
    """Send back whether this request can be, until it ends, the only one in its process to run a suspect."""


class RecordAcks(Struct):
    """A transaction. If it fails, keep trying ``later`` in the background, or handlers would run again."""

    action: Callable[[Any], Any]
    later: Callable[[Any], Any]
    light: bool


#: No driver sees the steps above: `handling.with_handlers` carries them out.
BatchSteps = Generator[Step | Handle | Isolate | RecordAcks, Any, T]


class BatchProgress(Struct):
    """How far a batch has got."""

    recorded: list[Ack] = []  # before this request
    todo: list[Envelope] = []  # the rest of the request's messages
    acks: list[Ack] = []  # of the first of those
    began: float = 0.0
    next: Handle | None = None  # under the lease
    needs_isolation: bool = False
    pause: float = 0
    retry: float = 0

    @property
    def weight(self) -> int:
        """Of the acks that the response is to carry."""
        return sum(map(ack_weight, self.recorded + self.acks))


class InboundBatch:
    """The methods that take a `Log` are parts of transactions."""

    def __init__(self, request: Request, token: str, running: Container[str]) -> None:
        self._request = request
        self._token = token
        self._running = running
        self._deduplication = deduplication.for_request(request)

    def begin(self, box: Log[Any], session: Session, isolated: bool) -> BatchProgress:
        """``isolated`` says that this request is the one in its process that may run an isolated suspect."""
        recorded, todo = self._deduplication.sort(box.transaction, session)
        progress = BatchProgress(recorded, todo, [], box.now)
        repeats_much = bool(recorded) and progress.weight > min(CARRIED, box.rules.response_budget)
        if repeats_much and self._deduplication.partial:
            progress.todo = []  # or with each answer that is lost, the next would be larger
        elif todo and not leases.is_free(box.transaction, session, self._running, box.rules.timings):
            progress.pause = BUSY_PAUSE_S
        elif todo and not isolated and leases.needs_isolation(session, box.rules.max_attempts):
            progress.needs_isolation, progress.pause = True, BUSY_PAUSE_S
        else:
            self._start_next(box, session, progress)
        return progress

    def _start_next(self, box: Log[Any], session: Session, progress: BatchProgress) -> None:
        at = len(progress.acks)
        if at == len(progress.todo):
            return
        first = progress.todo[at]
        tries = leases.tries_of(session, first.id)
        if tries.deaths >= box.rules.max_attempts:
            why = f"the message killed the server's worker {tries.deaths} times, and is not run again"
            self._add(box, session, progress, [Ack(first.id, error=why)])
            box.effects.fatal.append(first.event)
            self._start_next(box, session, progress)
        elif tries.retry_at > box.now:
            progress.retry = tries.retry_at - box.now
        elif first.expires is None or first.expires > box.now:
            envelopes = [first] if session.suspects else progress.todo[at:]
            tries.runs += 1
            leases.take(session, self._token, len(envelopes), box.now + box.rules.timings.lease)
            room = box.rules.response_budget if self._request.has_ids else math.inf
            room -= progress.weight
            progress.next = Handle(envelopes, tries.runs, box.now, room)

    def record(
        self, box: Log[Any], session: Session | None, before: BatchProgress, handled: Handled, go_on: bool
    ) -> BatchProgress:
        progress = BatchProgress(before.recorded, before.todo, before.acks, before.began)
        if session is None or session.lease != self._token:  # the lease has passed to another request
            return progress
        was_alone = session.suspects > 0
        leases.give_up(session)
        self._add(box, session, progress, handled.acks)
        if handled.retry_after is not None or handled.stopped:
            self._note_unfinished(box, session, progress, handled)
        elif not handled.acks:
            leases.note_no_start(session)
        elif (was_alone or not self._deduplication.partial) and go_on and self._has_time(box, progress):
            self._start_next(box, session, progress)
        return progress

    def _note_unfinished(
        self, box: Log[Any], session: Session, progress: BatchProgress, handled: Handled
    ) -> None:
        if len(progress.acks) == len(progress.todo):  # the worker was stopped just after the last handler
            return
        envelope = progress.todo[len(progress.acks)]
        tries = leases.tries_of(session, envelope.id)
        tries.runs = max(tries.runs, 1)
        if handled.killed:
            leases.note_death(session, 1)
        elif handled.retry_after is not None:
            ttl = box.rules.ttl if envelope.expires is None else math.inf  # its client ends one with a ttl
            if leases.note_retry(tries, box.now, handled.retry_after, ttl):
                progress.retry = max(tries.retry_at - box.now, 0.001)
            else:
                why = f"the handler still asked to retry after {ttl:g} s, which is the server's ttl"
                self._add(box, session, progress, [Ack(envelope.id, error=why)])

    def _has_time(self, box: Log[Any], progress: BatchProgress) -> bool:
        if self._request.has_ids and progress.weight > box.rules.response_budget:
            return False
        if not self._deduplication.partial:
            return True
        return len(progress.acks) < SUSPECTS_A_REQUEST and box.now < progress.began + box.rules.timings.slice

    def _add(self, box: Log[Any], session: Session, progress: BatchProgress, acks: list[Ack]) -> None:
        if acks:
            progress.acks = progress.acks + acks
            self._deduplication.record(box.transaction, session, progress.recorded + progress.acks, len(acks))
            leases.note_answers(session, len(acks))
