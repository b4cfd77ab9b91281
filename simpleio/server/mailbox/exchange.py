"""A request of the mailbox protocols, as a generator of `simpleio.server.steps`.

A poll may be answered with a stream of responses. The poll's window is the credit for the whole stream, which
ends when that is used up. So a client that stops reading, or handles slowly, is sent a bounded amount.

A store may run an action again, so the methods that take a `Mailbox` change nothing but it. They return
what happened, and only the generator acts on that.
"""

import hashlib
import math
from collections.abc import Callable, Container
from functools import partial

from msgspec import Struct

from ...protocol.limits import OVERHEAD, WINDOW, WINDOW_BYTES
from ...protocol.messages import (
    HEADERS,
    OFFERS,
    STREAMS,
    Ack,
    Request,
    Response,
    ResponseAdditions,
    ack_weight,
)
from ...protocol.wire import Wire
from ..inbound.batches import BatchProgress, BatchSteps, Handled, InboundBatch, Isolate, RecordAcks
from ..rules import Rules
from ..steps import (
    UNHELD_PAUSE_S,
    Gather,
    Listen,
    Steps,
    TooLateToRefuse,
    Transact,
    WaitForNews,
    Woke,
    Write,
    as_event,
)
from . import clients, moves
from .moves import Mailbox
from .polls import Found, Poll

REPEAT_AFTER_S = 0.5  # seconds before a client with no cursor is sent the same messages again
GATHER_S = 0.005  # seconds between a stream's events, while its client has not answered the earlier ones
LIGHT_BYTES = 4000  # the weight of the acks that a light transaction stores: see `Transact`
RETRY_PAUSE_S = 1.0  # the longest pause for a `Retry`: to a client that knows no better, it also delays polls


class Turn(Struct):
    """What the latest transaction gave."""

    now: float
    arrived: float  # when the request came
    session: str | None
    progress: BatchProgress
    found: Found
    credit: int  # how many more messages the client can take
    latest: int = 0  # the mailbox's last number, for a sender whose poll may have been dropped


def _always_valid() -> Steps[bool]:
    yield from ()
    return True


def _are_light(acks: list[Ack]) -> bool:
    """A refusal may add an entry, for which a full store would fail the whole commit."""
    room = LIGHT_BYTES
    for ack in acks:
        if (room := room - ack_weight(ack)) < 0 or ack.error is not None:
            return False
    return True


class Exchange:
    """``token`` is unique to the request, and is its process's origin, a dot and a number.

    ``running`` has the tokens of this process's requests that brought messages. ``anonymous`` says that the
    client's id is the user, and ``can_stream`` that the driver can write a response in parts.
    ``is_still_valid`` checks the login again, before messages are sent.
    """

    def __init__(
        self,
        user: str,
        wire: Wire,
        request: Request,
        rules: Rules,
        token: str,
        running: Container[str] = (),
        anonymous: bool = False,
        can_stream: bool = False,
        is_still_valid: Callable[[], Steps[bool]] = _always_valid,
    ) -> None:
        self.request = request
        self.token = token
        self.polls = request.extra.poll and not request.extra.bye
        self._rules = rules
        self._anonymous = anonymous
        self._user = user
        self._wire = wire
        self._is_still_valid = is_still_valid
        self._offers: tuple[str, ...] = (*OFFERS, STREAMS) if can_stream else OFFERS
        if request.has_headers:
            self._offers += (HEADERS,)
        self._greets = bool(request.extra.stream) and request.extra.session is None
        self._window = WINDOW if request.extra.window is None else min(request.extra.window, WINDOW)
        self.hold = self._longest_wait()
        asks_for_stream = request.accepts_stream and request.extra.session is not None and self._window > 0
        self._streams = can_stream and asks_for_stream and self.hold > 0
        self._batch = InboundBatch(request, token, running)
        self._poll = Poll(request, token, self.hold, self._streams)

    def _longest_wait(self) -> float:
        request, longest = self.request, self._rules.longest_hold
        if not self.polls or self._greets or request.envelopes:
            return 0
        return longest if request.wait is None else min(request.wait, longest)

    def steps(self) -> BatchSteps[bytes | None]:
        """Returns the response, or None after a stream."""
        held = self.polls and (yield self._listen())
        if self._streams and not held:
            self._streams, self._poll = False, Poll(self.request, self.token, self.hold, False)
        is_light = not self.request.extra.bye and _are_light(self.request.acks)
        turn: Turn = yield Transact(self._user, partial(self._arrive, held, False), is_light)
        if turn.progress.needs_isolation and (yield Isolate()):
            turn = yield Transact(self._user, partial(self._arrive, held, True))
        while turn.progress.next is not None:
            handled: Handled = yield turn.progress.next
            record = partial(self._record, turn, handled)
            is_light = _are_light(turn.progress.recorded + turn.progress.acks + handled.acks)
            turn = yield RecordAcks(partial(record, True), partial(record, False), is_light)
        if self._streams and turn.found.worth_waiting:
            return (yield from self._stream(turn))
        try:
            turn = yield from self._wait(turn)
        except TooLateToRefuse:
            turn.found, turn.now = Found(), math.nan
        if turn.found.envelopes and not (yield from self._is_still_valid()):
            turn.found = Found()
        return self._response(turn)

    def _listen(self) -> Listen:
        name = self._user, self.request.client, clients.run_of(self.request)  # of one client object
        return Listen(name, (self._user,), self.hold, Transact(self._user, self._hang_up))

    def _stream(self, turn: Turn) -> Steps[bytes | None]:
        """The first event goes at once, so that the client can tell whether a proxy is holding it back."""
        room, is_first = WINDOW_BYTES // 2, True
        while True:
            found = turn.found
            if found.envelopes and not (yield from self._is_still_valid()):
                found = turn.found = Found()
            turn.credit -= len(found.envelopes)
            room -= sum([len(envelope.body) + OVERHEAD for envelope in found.envelopes])
            goes_on = found.worth_waiting and turn.credit > 0 and room > 0
            if is_first and not goes_on:
                return self._response(turn)
            if is_first or found.envelopes or found.missed or found.rewind or found.pause:
                yield Write(as_event(self._response(turn)), bool(found.envelopes))
            if not goes_on:
                return None
            in_burst = found.behind and bool(found.envelopes) and not found.unfinished
            is_first, found.envelopes = False, []  # an idle stream keeps no batch alive
            is_late = turn.now > turn.arrived + self.hold
            woke = Woke.NEWS if found.unfinished and not is_late else (yield WaitForNews(self.hold))
            if woke is not Woke.NEWS:
                return None
            if in_burst:  # or each message would cost an event, a commit and a request for its ack
                yield Gather(turn.now - turn.arrived + GATHER_S, GATHER_S)
            turn = yield Transact(self._user, partial(self._look, turn, False), True)

    def _wait(self, turn: Turn) -> Steps[Turn]:
        while turn.found.unfinished or turn.found.worth_waiting:
            found, woke = turn.found, Woke.NEWS
            if not found.unfinished:
                woke = yield WaitForNews(min(self.hold, REPEAT_AFTER_S) if found.only_repeats else self.hold)
            if woke is Woke.NEWS:
                turn = yield Transact(self._user, partial(self._look, turn, False), True)
                continue
            turn.now = math.nan  # time has passed
            if found.only_repeats and woke is not Woke.RELEASED:
                turn = yield Transact(self._user, partial(self._look, turn, True))
            if woke is Woke.NO_ROOM:
                turn.found.pause = turn.found.pause or self._unheld_pause
            return turn
        if self.polls and not self._rules.longest_hold and not (turn.found.envelopes or turn.progress.todo):
            turn.found.pause = turn.found.pause or self._unheld_pause
        return turn

    @property
    def _unheld_pause(self) -> float:
        return min(UNHELD_PAUSE_S, self._rules.offline_after / 2)

    def _response(self, turn: Turn) -> bytes:
        progress, found = turn.progress, turn.found
        answer = ResponseAdditions(
            overlap=True, session=turn.session, cursor=found.cursor, missed=found.missed, rewind=found.rewind
        )
        answer.pause = progress.pause or found.pause
        if self.request.extra.run is None:
            answer.pause = answer.pause or min(progress.retry, RETRY_PAUSE_S)
        else:
            answer.retry, answer.offers = progress.retry, self._offers
            if self._greets:
                answer.login = hashlib.sha256(f"{self.request.client} {self._user}".encode()).hexdigest()[:16]
                account = "" if self._anonymous else self._user
                answer.account = hashlib.sha256(f"account {account}".encode()).hexdigest()[:16]
            answer.latest = turn.latest
            answer.clock = None if math.isnan(turn.now) else turn.now
        response = Response(found.envelopes, progress.recorded + progress.acks, answer)
        return self._wire.encode_response(response, self.request)

    # Actions

    def _hang_up(self, box: Mailbox) -> None:
        self._poll.end(box)

    def _arrive(self, held: bool, isolated: bool, box: Mailbox) -> Turn:
        request = self.request
        turn = Turn(box.now, box.now, None, BatchProgress(), Found(), self._window)
        if (admitted := clients.admit(box, request, self._anonymous)) is None:
            return turn
        client, session = admitted
        turn.session = session.token if request.extra.stream else None
        has_the_id = client.run.token == clients.run_of(request)
        if not self._greets:
            if request.acks:
                moves.acknowledge(box, client, request.acks)
            turn.progress = self._batch.begin(box, session, isolated)
            if request.extra.bye and has_the_id:
                clients.dismiss(box, client, session)
        if self.polls and has_the_id:
            self._poll.begin(box, client, held)
            if turn.progress.next is None and not turn.progress.needs_isolation:
                return self._look(turn, False, box)
        return turn

    def _record(self, before: Turn, handled: Handled, go_on: bool, box: Mailbox) -> Turn:
        progress = self._batch.record(
            box, clients.find(box, self.request)[1], before.progress, handled, go_on
        )
        turn = Turn(
            box.now, before.arrived, before.session, progress, Found(), before.credit, box.state.next - 1
        )
        will_answer = go_on and not handled.stopped and progress.next is None
        return self._look(turn, False, box) if self.polls and will_answer else turn

    def _look(self, before: Turn, repeats: bool, box: Mailbox) -> Turn:
        progress = before.progress
        full = progress.weight > self._rules.response_budget
        cursor = before.found.cursor or self.request.extra.cursor
        found = self._poll.look(box, cursor, before.arrived, 0 if full else before.credit, repeats)
        return Turn(box.now, before.arrived, before.session, progress, found, before.credit)
