"""One user's ordered mailbox, inside one transaction. Pure: the transaction gives the data and the time."""

import math

import msgspec

from ...protocol.ids import sequence, split
from ...protocol.limits import OVERHEAD
from ...protocol.messages import Ack
from . import spans
from .records import Entry, Session, Uncollected
from .rules import Rules
from .spans import Spans
from .transaction import Transaction, decode

POLLS = ""  # the topic that wakes a user's held polls; any other topic is an origin with outcomes to collect
UNCOLLECTED = 600.0  # seconds after which a process that has not collected its outcomes is taken for dead
MAX_POSTS = 256  # processes for which one user's outcomes are kept

_acks = msgspec.json.Decoder(list[Ack]).decode


class Effects(msgspec.Struct):
    """What the process has to do once a transaction is committed."""

    outcomes: list[Ack] = []  # for its deliveries
    presence: bool | None = None  # the user came online, or went offline
    woken: bool = False  # its waiters should look again


class Mailbox:
    """``origin`` names this process. It learns what happened from ``effects``."""

    __slots__ = ("effects", "now", "origin", "rules", "state", "transaction")

    def __init__(self, transaction: Transaction, rules: Rules, origin: str) -> None:
        self.transaction = transaction
        self.state = transaction.state
        self.now = transaction.now
        self.rules = rules
        self.origin = origin
        self.effects = Effects()

    def wake(self) -> None:
        self.effects.woken = True
        if self.transaction.shared:
            for peer in self.state.peers.values():
                self.wake_elsewhere(peer)

    def wake_elsewhere(self, peer: Session) -> None:
        """Tell the process that holds this client's poll, if it is another."""
        if peer.poll_until > self.now and not peer.poll.startswith(self.origin):
            self.transaction.announce(POLLS)

    def load(self, key: str) -> list[Ack]:
        return decode(_acks, self.transaction.note(key) or b"[]")

    def save(self, key: str, acks: list[Ack]) -> None:
        self.transaction.set_note(key, msgspec.json.encode(acks) if acks else None)

    # Messages in and out

    def append(self, bodies: list[bytes], event: str | None, ttl: float, origin: str) -> int:
        """Store all the bodies and return the first one's number, or store none and return 0."""
        state, now = self.state, self.now
        extra = 2 * OVERHEAD + (6 * len(event) if event else 0)  # the id and the date are ours to add
        size = sum(map(len, bodies)) + extra * len(bodies)
        if not self._fits(len(bodies), size) and not self._make_room(len(bodies), size):
            return 0
        first, expires = state.next, now + ttl
        entries = []
        for seq, body in enumerate(bodies, first):
            entries.append(Entry(seq, expires, origin, len(body) + extra, now, event, body))
        self.transaction.append(entries)
        state.next += len(bodies)
        state.count += len(bodies)
        state.size += size
        if expires < state.expiry:
            state.expiry = expires
            state.due = min(state.due, expires)
        self.wake()
        return first

    def position(self, cursor: str | None) -> int | None:
        """The number in a cursor, if it is of this mailbox."""
        token, number = split(cursor or "")
        return number if token == self.state.stream and number < self.state.next else None

    def read(self, peer: Session, after: int, count: int, budget: int) -> tuple[list[Entry], int, bool]:
        """What ``peer`` gets next, the number that this takes it to, and whether it passes something lost."""
        state = self.state
        if after + 1 >= state.next:
            return [], after, False
        wanted = spans.minus([(after + 1, state.next)], peer.acked)
        entries: list[Entry] = []
        count = min(count, 1 + budget // (2 * OVERHEAD))  # no more can fit
        while not entries and (stored := spans.minus(wanted, state.gone)) and count:
            entries = self.transaction.read(spans.first(stored, count), budget)
            if expired := [entry.seq for entry in entries if entry.expires <= self.now]:
                self._discard(spans.of(expired))
                entries = [entry for entry in entries if entry.expires > self.now]
        reached = entries[-1].seq if entries else stored[0][0] - 1 if stored else state.next - 1
        return entries, reached, bool(spans.both(spans.both(wanted, state.gone), spans.below(reached + 1)))

    def excuse(self, peer: Session, upto: int) -> None:
        """``peer`` knows of the gaps up to this number, and is not to be told again."""
        if gaps := spans.minus(self.state.gone, peer.acked):
            peer.acked = spans.union(peer.acked, spans.both(gaps, spans.below(upto + 1)))

    # Settling

    def acknowledge(self, peer: Session, acks: list[Ack]) -> None:
        state = self.state
        stream, end = state.stream, state.next
        by_seq = {seq: ack for ack in acks if 0 < (seq := sequence(ack.id, stream)) < end}
        answered = spans.minus(spans.of(list(by_seq)), peer.acked)
        if not answered:
            return
        peer.acked = spans.union(peer.acked, answered)
        unsettled = spans.minus(answered, state.settled)
        errors = spans.of([seq for seq, ack in by_seq.items() if ack.error is not None])
        early = spans.minus(spans.both(unsettled, errors), self._answered_by_all())
        for seq in spans.each(early):  # another client may yet succeed
            self.save(f"refusal {seq}", [by_seq[seq]])
        state.refused = spans.union(state.refused, early)
        self._settle(spans.minus(unsettled, early), by_seq)
        self.release()

    def release(self) -> None:
        """Settle and drop whatever no live client still has to answer."""
        state, answered = self.state, self._answered_by_all()
        if refused := spans.both(state.refused, answered):
            self._settle(refused, {seq: self.load(f"refusal {seq}")[0] for seq in spans.each(refused)})
        self._discard(spans.minus(spans.both(state.settled, answered), state.gone))

    def _answered_by_all(self) -> Spans:
        answered = spans.below(self.state.next)
        for peer in self.state.peers.values():
            if peer.receives and peer.live_until > self.now:
                answered = spans.both(answered, peer.acked)
        return answered

    def _settle(self, seqs: Spans, acks: dict[int, Ack]) -> None:
        if not seqs:
            return
        by_origin: dict[str, list[Ack]] = {self.origin: self.effects.outcomes}
        for entry in self.transaction.heads(seqs):
            if entry.origin:
                by_origin.setdefault(entry.origin, []).append(acks[entry.seq])
        for origin, outcomes in by_origin.items():
            if origin != self.origin:
                self._post(origin, outcomes)
        self._close(seqs)

    def _close(self, seqs: Spans) -> None:
        state = self.state
        state.settled = spans.union(state.settled, seqs)
        for seq in spans.each(spans.both(state.refused, seqs)):
            self.save(f"refusal {seq}", [])
        state.refused = spans.minus(state.refused, seqs)

    def _discard(self, seqs: Spans) -> None:
        if not seqs:
            return
        state = self.state
        heads = self.transaction.heads(seqs)
        state.count -= len(heads)
        state.size -= sum([entry.size for entry in heads])
        state.gone = spans.union(state.gone, seqs)
        if not state.count:
            state.expiry = math.inf
        self.transaction.drop(seqs)
        self._close(seqs)

    # Outcomes for the processes that sent the messages

    def _post(self, origin: str, outcomes: list[Ack]) -> None:
        posts = self.state.posts
        if origin not in posts and len(posts) >= MAX_POSTS:
            self._take_post(next(iter(posts)))
        post = posts.setdefault(origin, Uncollected(self.now))
        self.save(f"post {origin} {post.count}", outcomes)
        post.count += 1
        self.state.due = min(self.state.due, post.since + UNCOLLECTED)
        self.transaction.announce(origin)

    def _take_post(self, origin: str, into: list[Ack] | None = None) -> None:
        post = self.state.posts.pop(origin, None)
        for number in range(post.count if post else 0):
            if into is not None:
                into += self.load(f"post {origin} {number}")
            self.save(f"post {origin} {number}", [])

    def collect_outcomes(self) -> None:
        self._take_post(self.origin, self.effects.outcomes)

    # Room

    def _fits(self, count: int, size: int) -> bool:
        state, rules = self.state, self.rules
        return state.count + count <= rules.max_mailbox and state.size + size <= rules.max_mailbox_bytes

    def _make_room(self, count: int, size: int) -> bool:
        """Drop expired messages, then the oldest of those that are confirmed but kept for a slower client."""
        state, rules = self.state, self.rules
        self.expire()
        spare = spans.minus(state.settled, state.gone)
        count += state.count - rules.max_mailbox
        size += state.size - rules.max_mailbox_bytes
        taken = 0
        while (count > taken or size > 0) and (
            step := spans.first(spans.minus(spare, spans.first(spare, taken)), 64)
        ):
            for entry in self.transaction.heads(step):
                if count > taken or size > 0:
                    taken += 1
                    size -= entry.size
        if count > taken or size > 0:
            return False
        self._discard(spans.first(spare, taken))
        return True

    def expire(self) -> None:
        state = self.state
        for origin in [
            origin for origin, post in state.posts.items() if post.since + UNCOLLECTED <= self.now
        ]:
            self._take_post(origin)
        if state.expiry <= self.now:
            heads = self.transaction.heads(spans.minus(spans.below(state.next), state.gone))
            self._discard(spans.of([entry.seq for entry in heads if entry.expires <= self.now]))
            soonest = min((entry.expires for entry in heads if entry.expires > self.now), default=math.inf)
            state.expiry = max(soonest, self.now + 2e-5 * state.count)  # a long mailbox is scanned less often

    def next_due(self) -> float:
        return min([self.state.expiry, *(post.since + UNCOLLECTED for post in self.state.posts.values())])
