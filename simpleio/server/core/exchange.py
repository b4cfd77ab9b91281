"""One request's way through the protocol, written once for every driver.

`Exchange.steps` is a generator. It yields the steps of `simpleio.server.core.steps`, and its driver carries
each one out and sends back the result. The last is a `Write`. So the rules here need no thread, event loop
or clock, and a test can interleave requests step by step.

A store may run an action again, so the methods that take a `Mailbox` change nothing but it. They return
what happened, and only the generator acts on that.
"""

import math
from collections.abc import Container
from functools import partial

from msgspec import Struct

from ...protocol.messages import Ack, Envelope, Request, Response, ResponseAdditions, ack_weight
from . import deduplication, leases, sessions
from .mailbox import Mailbox
from .polls import Found, Poll, date
from .records import Session
from .rules import Rules
from .steps import Authenticate, Handle, Record, Steps, Transact, Wait, Woke, Write

SLICE = 1.0  # seconds of handling after which a batch is answered as far as it got
BUSY_PAUSE = 0.25  # seconds that a retry is told to wait while its batch is still running
UNHELD_PAUSE = 0.5  # seconds between the polls of a client that cannot be held
REPEAT_AFTER = 0.5  # seconds before a client with no cursor is sent the same messages again


class Arrival(Struct):
    """What a request's first transaction gave."""

    session: str | None = None
    acks: list[Ack] = []  # that were on record
    todo: list[Envelope] = []  # to be run, under the lease
    date: str = ""
    pause: float = 0
    found: Found | None = None


class Exchange:
    """``token`` is unique to the request, and begins with its process's origin.

    ``running`` has the tokens whose handlers are running in this process. A driver that is to answer `Wait`
    must listen for news before the first step, or a message that is stored just after it would be missed.
    """

    def __init__(self, request: Request, rules: Rules, token: str, running: Container[str] = ()) -> None:
        self.request = request
        self.token = token
        self.key = sessions.key_of(request)
        self.polls = request.extra.poll and not request.extra.bye
        self._rules = rules
        self._running = running
        self._deduplication = deduplication.for_request(request)
        self._greets = bool(request.extra.stream) and request.extra.session is None
        self.hold = self._longest_wait()
        self._poll = Poll(self.key, request.extra, token, self.hold)

    def _longest_wait(self) -> float:
        request, longest = self.request, self._rules.longest_hold
        if not self.polls or self._greets or request.envelopes:
            return 0
        return longest if request.wait is None else min(request.wait, longest)

    def steps(self) -> Steps[None]:
        arrival: Arrival = yield Transact(self._arrive)
        acks, found = arrival.acks, arrival.found or Found()
        if arrival.todo:
            acks, found = yield from self._handle(arrival)
        elif found.worth_waiting:
            found = yield from self._wait(found)
        elif self.polls and not self._rules.longest_hold and not found.envelopes:
            found.pause = found.pause or self._unheld_pause
        if found.envelopes and not (yield Authenticate()):
            found = Found()
        pause = arrival.pause or found.pause
        answer = ResponseAdditions(
            overlap=True, session=arrival.session, cursor=found.cursor, missed=found.missed, pause=pause
        )
        yield Write(Response(found.envelopes, acks, answer))

    def _handle(self, arrival: Arrival) -> Steps[tuple[list[Ack], Found]]:
        seconds = SLICE if self._deduplication.partial else math.inf
        room = self._rules.response_budget if self.request.has_ids else math.inf
        acks: list[Ack] = yield Handle(arrival.todo, arrival.date, self._renew, seconds, room)
        found: Found | None = yield Record(partial(self._record, arrival.acks, acks))
        if found is None:  # acks are not sent unless they are on record
            return arrival.acks, Found()
        return arrival.acks + acks, found

    def _wait(self, found: Found) -> Steps[Found]:
        while found.worth_waiting:
            woke = yield Wait(min(self.hold, REPEAT_AFTER) if found.only_repeats else self.hold)
            if woke is Woke.NEWS:
                found = yield Transact(self._poll.look)
                continue
            if found.only_repeats and woke is not Woke.RELEASED:
                found = yield Transact(partial(self._poll.look, repeats=True))
            if woke is Woke.NO_ROOM:
                found.pause = found.pause or self._unheld_pause
            break
        return found

    @property
    def _unheld_pause(self) -> float:
        return min(UNHELD_PAUSE, self._rules.offline_after / 2)

    # Actions

    def _arrive(self, box: Mailbox) -> Arrival:
        request = self.request
        session = sessions.admit(box, request)
        if session is None:
            return Arrival()
        arrival = Arrival(session.session if request.extra.stream else None)
        if not self._greets:
            if request.acks:
                box.acknowledge(session, request.acks)
            arrival.acks, todo = self._deduplication.sort(box, session)
            if todo and leases.take(session, self.token, box.now, self._running):
                arrival.todo, arrival.date = todo, date(int(box.now * 1000))
            elif todo:
                arrival.pause = BUSY_PAUSE
            if request.extra.bye:
                sessions.dismiss(box, request, session)
        if self.polls:
            self._poll.begin(box, session)
            if not arrival.todo:
                arrival.found = self._look_beside(arrival.acks, box)
        return arrival

    def _renew(self, box: Mailbox) -> bool:
        if (session := self._leased(box)) is not None:
            leases.renew(session, box.now)
        return session is not None

    def _record(self, earlier: list[Ack], acks: list[Ack], box: Mailbox) -> Found | None:
        """None if the lease has passed to another request."""
        if (session := self._leased(box)) is None:
            return None
        leases.give_up(session)
        if acks:
            self._deduplication.record(box, session, acks)
        return self._look_beside(earlier + acks, box) if self.polls else Found()

    def _leased(self, box: Mailbox) -> Session | None:
        session = box.state.peers.get(self.key)
        return session if session is not None and session.lease == self.token else None

    def _look_beside(self, acks: list[Ack], box: Mailbox) -> Found:
        return self._poll.look(box, room=sum(map(ack_weight, acks)) <= self._rules.response_budget)
