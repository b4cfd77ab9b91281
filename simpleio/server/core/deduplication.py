"""Makes sure that a client's messages run once, in order, in one thread at a time. Pure."""

from ...errors import ProtocolError
from ...protocol.ids import sequence
from ...protocol.limits import RECENT_IDS
from ...protocol.messages import Ack, Envelope, Request
from ...protocol.recent import Recent
from .mailbox import Mailbox
from .records import Session


class Numbered:
    """Our client's batch starts at its oldest unconfirmed message, so only the last one's replies matter."""

    partial = True  # the client sends the rest again at once

    def __init__(self, request: Request) -> None:
        self._envelopes = request.envelopes
        self._floor = request.extra.floor
        stream = request.extra.stream or ""
        self._seqs = [sequence(envelope.id, stream) for envelope in request.envelopes]
        if any(map(int.__ge__, [0, *self._seqs], self._seqs)):
            raise ProtocolError("each `id` in `messages` must be <stream>.<number>, in rising order")

    def sort(self, box: Mailbox, peer: Session) -> tuple[list[Ack], list[Envelope]]:
        """The acks that are on record, and the envelopes to run."""
        if self._floor > peer.done:
            peer.done = self._floor - 1
            if peer.owed:
                peer.owed = False
                box.save(f"replies {peer.session}", [])
        if not self._seqs or self._seqs[0] > peer.done:
            return [], self._envelopes
        replies = {ack.id: ack for ack in box.load(f"replies {peer.session}")}
        ran = [
            envelope.id for seq, envelope in zip(self._seqs, self._envelopes, strict=True) if seq <= peer.done
        ]
        return [replies.get(id) or Ack(id) for id in ran], []

    def record(self, box: Mailbox, peer: Session, acks: list[Ack]) -> None:
        peer.done = max(peer.done, self._seqs[len(acks) - 1])
        peer.owed = True
        box.save(f"replies {peer.session}", [ack for ack in acks if ack.body or ack.error is not None])


class Nameless:
    """Messages with no ids all run, as often as they come."""

    partial = False  # a 200 confirms them all

    def __init__(self, request: Request) -> None:
        self._envelopes = request.envelopes

    def sort(self, box: Mailbox, peer: Session) -> tuple[list[Ack], list[Envelope]]:
        return [], self._envelopes

    def record(self, box: Mailbox, peer: Session, acks: list[Ack]) -> None:
        """No retry can ask for them."""


class Opaque:
    """Another implementation's ids say nothing of order, so the latest of them are remembered."""

    partial = False  # it would send later messages before the rest

    def __init__(self, request: Request) -> None:
        self._envelopes = {envelope.id: envelope for envelope in reversed(request.envelopes)}
        self._order = list(dict.fromkeys(envelope.id for envelope in request.envelopes))

    def sort(self, box: Mailbox, peer: Session) -> tuple[list[Ack], list[Envelope]]:
        if not self._order:
            return [], []
        known = {ack.id: ack for ack in box.load(f"replies {peer.session}")}
        return (
            [known[id] for id in self._order if id in known],
            [self._envelopes[id] for id in self._order if id not in known],
        )

    def record(self, box: Mailbox, peer: Session, acks: list[Ack]) -> None:
        peer.owed = True
        recent = Recent(box.load(f"replies {peer.session}") + acks, keep=max(RECENT_IDS, len(self._order)))
        box.save(f"replies {peer.session}", list(recent.acks.values()))


Deduplication = Numbered | Opaque | Nameless


def for_request(request: Request) -> Deduplication:
    if request.extra.stream:
        return Numbered(request)
    return Opaque(request) if request.has_ids else Nameless(request)
