"""The three kinds of server that a client can meet, and how each behaves.

A client cannot know which it has until one answers, and a deploy can swap one for another. So it starts by
assuming the plain server of its wire format, and each response says which kind gave it. Treating a plain
server as ours would leave requests hanging, and treating ours as plain would lose deduplication.

Invariant: only `Remote` chooses the kind. A peer never changes: it is replaced.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from msgspec import Struct

from ...protocol.messages import (
    COPIES,
    HEADERS,
    OUTCOMES,
    STREAMS,
    Envelope,
    RequestAdditions,
    ResponseAdditions,
)
from ..link.calls import NEVER
from .answers import Journal
from .login import LoginWatch
from .queues import Outgoing


@dataclass(frozen=True, kw_only=True)
class Peer:
    #: Requests may be open side by side. Otherwise the poll carries everything, and makes way for news.
    overlapping: bool
    #: It has offered our additions, so requests carry a floor, a cursor and a window.
    reads_additions: bool = False
    #: Messages may go. Before that, one could be stuck in a request that is held.
    greeted: bool = True
    session: str | None = None

    #: It answers at once when asked to, and no other request of ours ends its poll.
    honours_wait: ClassVar[bool] = False
    #: It answers a request only when the next one arrives, so silence does not mean that an ack is late.
    holds_every_request: ClassVar[bool] = False

    @property
    def answers_acks(self) -> bool:
        """Whether we can learn, in good time, that our last acks have arrived."""
        return True


@dataclass(frozen=True, kw_only=True)
class OurServer(Peer):
    """Has given us a session, in either wire format. It confirms a message in the response that ran it."""

    reads_additions: bool = True
    honours_wait: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class PlainLpio(Peer):
    """Any other ``lpio`` server. It may hold any request, and may confirm a message in a later response.

    Our own server counts as one, with ``reads_additions``, between forgetting a session and giving the next.
    """

    @property
    def answers_acks(self) -> bool:
        return self.overlapping or self.reads_additions


@dataclass(frozen=True, kw_only=True)
class PlainSimpleio(Peer):
    """The original ``simpleio`` server. A 200 confirms all that the request carried."""

    overlapping: bool = True
    holds_every_request: ClassVar[bool] = True


class Offer(Struct, frozen=True):
    """What the latest response said that its server can do. A deploy can change that within a session."""

    #: It reads an ack's ``outcome``. Any other server would take such an ack for a refusal.
    remarks: bool = False
    #: Its clock less ours. The response took time to come, so this errs towards expiring early.
    clock_ahead: float | None = None
    #: It can answer a poll with a stream of events.
    event_streams: bool = False
    #: It gives a message's headers to the handler. None until we know.
    headers: bool | None = None
    #: It runs the new messages of a batch that begins with some which it has run.
    copies: bool = False

    def after(self, answer: ResponseAdditions, has_acks: bool, now: float) -> "Offer":
        """A server that makes offers leaves its clock out when it has not just read it."""
        ahead = self.clock_ahead if answer.offers else None
        if answer.clock is not None:
            ahead = answer.clock - now
        offers = answer.offers
        return Offer(
            remarks=has_acks and OUTCOMES in offers,
            clock_ahead=ahead,
            event_streams=STREAMS in offers,
            headers=has_acks and HEADERS in offers,
            copies=has_acks and COPIES in offers,
        )

    def envelopes(self, items: list[Outgoing]) -> list[Envelope]:
        """Our messages, with their deadlines on the server's clock if it has told us the time."""
        ahead = self.clock_ahead
        envelopes = [
            Envelope(item.id, item.json, item.event, None, item.headers)
            if item.deadline == NEVER or ahead is None
            else Envelope(item.id, item.json, item.event, None, item.headers, expires=item.deadline + ahead)
            for item in items
        ]
        if not self.headers:  # only those for tracing get this far
            for envelope in envelopes:
                envelope.headers = None
        return envelopes


class Remote:
    """All that we know of the server: its kind and our session, what it can do, and who it takes us for."""

    def __init__(self, has_acks: bool, may_overlap: bool, journal: Journal | None) -> None:
        self._has_acks = has_acks
        self._may_overlap = may_overlap
        self.peer: Peer = PlainLpio(overlapping=False, greeted=False) if has_acks else PlainSimpleio()
        self.offer = Offer(headers=None if has_acks else False)
        self.login = LoginWatch(journal)

    @property
    def can_stream(self) -> bool:
        return self.offer.event_streams and self.peer.overlapping and self.peer.session is not None

    def answered(self, asked: RequestAdditions, answer: ResponseAdditions, stream: str, now: float) -> None:
        """Learn from a response or an event. ``stream`` is the one in which we now speak."""
        self.offer = self.offer.after(answer, self._has_acks, now)
        if asked.bye:
            return
        # An answer to a request from an earlier session must not take us back from the present one.
        peer = self.peer
        session = answer.session if asked.session == peer.session and asked.stream == stream else peer.session
        if (True, answer.overlap, session) != (peer.greeted, peer.reads_additions, peer.session):
            self._identify(answer.overlap, session)

    def names_another_user(self, answer: ResponseAdditions) -> bool:
        """Note the answer's login. A late answer's counts for no more than its session does."""
        return (
            answer.login is not None and answer.session == self.peer.session and self.login.note(answer.login)
        )

    def leave_session(self) -> None:
        self._identify(True, None)

    def stop_awaiting_greeting(self) -> None:
        """It holds even a greeting."""
        if not self.peer.greeted:
            self.peer = replace(self.peer, greeted=True)

    def _identify(self, offered: bool, session: str | None) -> None:
        """``offered`` is the response's ``overlap``."""
        if offered and session is not None:
            self.peer = OurServer(overlapping=self._may_overlap, session=session)
        elif self._has_acks:
            self.peer = PlainLpio(overlapping=offered and self._may_overlap, reads_additions=offered)
        else:
            self.peer = PlainSimpleio(reads_additions=offered)
