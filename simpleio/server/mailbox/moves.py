"""One user's ordered mailbox, inside one transaction: how messages come in, and how they leave unanswered.

A message is kept until every known client that it is for has answered it. If it has to go sooner, because it
has expired or to make room, nobody is left guessing: its sender's delivery fails, and each client that was
still owed it is marked, so that its next poll can say ``missed``.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

import msgspec
from msgspec import Struct

from ...protocol.headers import wire_size
from ...protocol.limits import OVERHEAD
from ...protocol.messages import EXPIRED, Ack
from ..log import aliases
from ..log.transaction import Transaction, damaged, decode, load_acks, save_acks
from ..rules import Rules
from . import absent
from .records import CONFIRMED, FAILED, PASSED, REFUSED, UNSETTLED, WAITING, Client, Entry, Uncollected

POLLS = "polls"  # the topic that wakes the polls which a process holds for a user
OUTCOMES = "outcomes"  # the topic that tells a process of outcomes to collect
UNCOLLECTED = 600.0  # seconds after which a process that has not collected its outcomes is taken for dead
MAX_ORIGINS = 256  # processes for which one user's outcomes are kept
STEP = 2000  # entries that one transaction tidies away, so that nobody else waits long
EXPIRY_SLACK = 3600.0  # seconds, at most, for which expired published messages gather before they are removed

TOO_LATE = "no client confirmed it within its ttl"
NO_ROOM = "it was dropped to make room in a full mailbox"
UNKNOWN = "if one had fetched it, the outcome is unknown"

_seq = attrgetter("seq")


class Effects(Struct, gc=False):
    """What the process has to do once a transaction is committed."""

    outcomes: list[Ack] = []  # for its deliveries
    presence: list[bool] = []  # the user came online (True), or went offline
    is_gone: bool = False  # an anonymous user has been forgotten, and is to leave their channels
    woken: bool = False  # its waiters should look again
    expired: int = 0
    fatal: list[str | None] = []  # the events of messages that were given up for killing their processes


class Sent(Struct, gc=False):
    """What one call of `send`, `send_many` or `publish` stores. Only a published one has no ``origin``."""

    token: str
    origin: str
    bodies: list[bytes]
    event: str | None
    ttl: float
    client: str = ""
    headers: dict[str, str] | None = None
    staged: bool = False  # it was sent in a caller's transaction, so its messages have aliases

    def append_to(self, box: "Mailbox") -> int:
        return box.append(self)

    def size(self) -> int:
        return sum(map(len, self.bodies)) + envelope_size(self.event, self.headers) * len(self.bodies)


_decode_sent = msgspec.msgpack.Decoder(Sent).decode


def is_owed(client: Client, entry: Entry) -> bool:
    """Whether this client is still to answer this entry. To pass is not to answer."""
    if entry.status == WAITING and not entry.client:  # as nearly all are
        return entry.seq > client.floor
    if entry.seq <= client.floor or entry.status == FAILED or client.number in entry.answered:
        return False
    if entry.births is not None and client.number > entry.births:
        return False
    return not entry.client or entry.client == client.id


def awaits(client: Client, entry: Entry) -> bool:
    """Whether this client has neither answered nor passed this entry."""
    return is_owed(client, entry) and client.passer not in entry.passed


def has_in_hand(client: Client, entry: Entry) -> bool:
    return entry.seq <= client.handed and awaits(client, entry)


class Mailbox:
    """``origin`` names this process. It learns what happened from ``effects``."""

    __slots__ = ("_roster", "effects", "now", "origin", "rules", "state", "transaction")

    def __init__(self, transaction: Transaction, rules: Rules, origin: str) -> None:
        self.transaction = transaction
        self.state = transaction.state
        self.now = transaction.now
        self.rules = rules
        self.origin = origin
        self.effects = Effects()
        self._roster: absent.Roster | None = None

    # Clients

    @property
    def roster(self) -> absent.Roster:
        """The absent clients. To read them may take a trip, and after a change they must be saved."""
        if self._roster is None:
            self._roster = absent.load(self.transaction)
        return self._roster

    def save_roster(self) -> None:
        absent.save(self.transaction, self.roster)

    def receivers(self) -> list[Client]:
        """Those that are not in the roster."""
        return [client for client in self.state.clients.values() if client.receives]

    def absent_receivers(self) -> list[Client]:
        return [client for client in self.roster.clients.values() if client.receives]

    def absent_holders(self, entries: list[Entry]) -> list[Client]:
        """The absent clients that have one of these in hand."""
        handed = 0 if self.state.absent is None else self.state.absent.handed
        held = [entry for entry in entries if entry.seq <= handed]
        candidates = self.absent_receivers() if held else []
        return [client for client in candidates if any(has_in_hand(client, entry) for entry in held)]

    def holders(self, entries: list[Entry]) -> list[Client]:
        present = [each for each in self.receivers() if any(has_in_hand(each, entry) for entry in entries)]
        return present + self.absent_holders(entries)

    def is_owed_to_absent(self, entry: Entry) -> bool:
        last = None if self.state.absent is None else self.state.absent.last
        if last is None or entry.seq <= last.floor or self._is_for_one_present(entry):
            return False
        return is_owed(last, entry) or any(is_owed(client, entry) for client in self.absent_receivers())

    def _is_for_one_present(self, entry: Entry) -> bool:
        return bool(entry.client) and entry.client in self.state.clients

    def tidy_at(self, moment: float) -> None:
        if moment < self.state.due:
            self.state.due = moment

    def wake(self) -> None:
        self.effects.woken = True
        if self.transaction.shared:
            for client in self.state.clients.values():
                self.wake_elsewhere(client)

    def wake_elsewhere(self, client: Client) -> None:
        """Tell the process that holds this client's poll, if it is another."""
        holder = client.poll.rpartition(".")[0]
        if client.poll_until > self.now and holder not in ("", self.origin):
            self.transaction.announce(holder, POLLS)

    # Entries

    def move_staged(self) -> None:
        """Append what callers' transactions have committed. That was promised, so it may pass the limits."""
        for staged_at, packed in self.transaction.take_staged():
            sent = decode(_decode_sent, packed)
            sent.ttl = max(0.0, min(sent.ttl, staged_at + sent.ttl - self.now))
            self.append(sent, promised=True)

    def append(self, sent: Sent, promised: bool = False) -> int:
        """Store all the bodies and return the first one's number, or store none and return 0.

        A published message that finds no room is lost like any other, so its clients are told ``missed``.
        """
        if self.transaction.behind and not promised:
            self.move_staged()
        state, rules, now, bodies = self.state, self.rules, self.now, sent.bodies
        extra = envelope_size(sent.event, sent.headers)
        count = len(bodies)
        size = extra * count
        for body in bodies:
            size += len(body)
        fits = sum(state.counts) + count <= rules.max_mailbox and state.size + size <= rules.max_mailbox_bytes
        fits = fits or self._make_room(count, size)
        if not fits and not promised and sent.origin:
            return 0
        first, expires = state.next, now + sent.ttl
        token, origin, event = sent.token, sent.origin, sent.event
        headers, client = sent.headers, sent.client
        entries, seq = [], first
        for body in bodies:
            entries.append(
                Entry(seq, token, now, expires, len(body) + extra, origin, event, body, "", headers, client)
            )
            seq += 1
        if sent.staged:
            entries = aliases.give(self.transaction, entries)
        self.transaction.append(entries)
        state.next += count
        state.last_token = token
        state.counts[WAITING] += count
        state.size += size
        if expires < state.expiry:
            self._expire_after(entries[0])
        self.wake()
        if not fits and not origin:
            self.abandon(self.transaction.get(list(range(first, seq))), NO_ROOM)
            return 0
        return first

    def walk(self, statuses: Sequence[int], after: int, step: int) -> Iterator[Entry]:
        """The entries with these statuses, in order. They are read ``step`` at a time, so change none."""
        walks = [self._walk(status, after, step) for status in statuses if self.state.counts[status]]
        return walks[0] if len(walks) == 1 else heapq.merge(*walks, key=_seq)

    def _walk(self, status: int, after: int, step: int) -> Iterator[Entry]:
        while True:
            entries = self.transaction.scan(status, after, step)
            yield from entries
            if len(entries) < step:
                break
            after = entries[-1].seq
        if after == 0 and len(entries) != self.state.counts[status]:
            raise damaged()

    def replace(self, changes: list[tuple[Entry, Entry]]) -> None:
        """Each pair is an entry as it was, and as it is to be."""
        counts = self.state.counts
        for old, new in changes:
            counts[old.status] -= 1
            counts[new.status] += 1
            self.state.size += new.size - old.size
            if new.expires < old.expires:
                self._expire_after(new)
        if changes:
            self.transaction.replace([new for _, new in changes])

    def drop(self, entries: list[Entry]) -> None:
        """Remove entries, and tell nobody."""
        state, counts = self.state, self.state.counts
        for entry in entries:
            counts[entry.status] -= 1
        state.size -= sum([entry.size for entry in entries])
        if not state.size:
            state.expiry = math.inf
        if state.aliased:
            aliases.forget(self.transaction, entries)
        if entries:
            self.transaction.drop(entries)

    def abandon(self, entries: list[Entry], why: str) -> None:
        """Remove entries that may still be owed, and tell those who wait for them."""
        entries = sorted(entries, key=_seq, reverse=True)
        for client in self.receivers() if entries else ():
            _note_loss(client, entries)
        self._note_loss_of_absent(entries)
        unsettled = [entry for entry in reversed(entries) if entry.origin and entry.status in UNSETTLED]
        self.report([(entry.origin, _giving_up(entry, why)) for entry in unsettled])
        self.drop(entries)

    def _note_loss_of_absent(self, entries: list[Entry]) -> None:
        untold = None if self.state.absent is None else self.state.absent.untold
        if untold is None or all(each.seq <= untold or self._is_for_one_present(each) for each in entries):
            return
        has_changed = False
        for client in self.absent_receivers():
            covered = max(client.lost, client.handed, client.handed_at_bye)  # by the cursor that it may bring
            has_changed |= _note_loss(client, entries)
            client.lost_while_absent |= client.lost > covered
        if has_changed:
            self.save_roster()

    def recall(self, entries: list[Entry]) -> None:
        """These are being withdrawn. A client that has one in hand is to drop its inbox, and fetch anew."""
        for client in self.holders(entries) if entries else ():
            client.rewinds_due = client.rewinds + 1
            self.wake()
        if self.absent_holders(entries):
            self.save_roster()

    # Outcomes, for the processes that sent the messages

    def report(self, outcomes: list[tuple[str, Ack]]) -> None:
        by_origin: dict[str, list[Ack]] = {self.origin: self.effects.outcomes}
        for origin, outcome in outcomes:
            by_origin.setdefault(origin, []).append(outcome)
        del by_origin[self.origin]
        for origin, acks in by_origin.items():
            self._leave_for(origin, acks)

    def _leave_for(self, origin: str, outcomes: list[Ack]) -> None:
        uncollected = self.state.uncollected
        if origin not in uncollected and len(uncollected) >= MAX_ORIGINS:
            self._discard_outcomes(next(iter(uncollected)))
        left = uncollected.setdefault(origin, Uncollected(self.now))
        save_acks(self.transaction, f"outcomes {origin} {left.count}", outcomes)
        left.count += 1
        self.tidy_at(left.since + UNCOLLECTED)
        self.transaction.announce(origin, OUTCOMES)

    def collect_outcomes(self) -> None:
        if (left := self.state.uncollected.get(self.origin)) is not None:
            for outcomes in load_acks(
                self.transaction, [f"outcomes {self.origin} {n}" for n in range(left.count)]
            ):
                self.effects.outcomes += outcomes
            self._discard_outcomes(self.origin)

    def _discard_outcomes(self, origin: str) -> None:
        for number in range(self.state.uncollected.pop(origin).count):
            save_acks(self.transaction, f"outcomes {origin} {number}", [])

    # Room and time

    def has_room(self, count: int, size: int) -> bool:
        return self._in_the_way(count, size) is not None

    def _make_room(self, count: int, size: int) -> bool:
        spare = self._in_the_way(count, size)
        if spare is not None:
            self.abandon(spare, NO_ROOM)
        return spare is not None

    def _in_the_way(self, count: int, size: int) -> list[Entry] | None:
        """Remove what has expired. Then find as few spare entries as make room, or None if all would not."""
        state, rules = self.state, self.rules

        def excess() -> tuple[int, int]:
            return sum(state.counts) + count - rules.max_mailbox, state.size + size - rules.max_mailbox_bytes

        while max(excess()) > 0 and state.expiry <= self.now + EXPIRY_SLACK and self.expire():
            pass
        too_many, too_large = excess()
        may_be_published = min(state.counts[WAITING], state.next - 1 - state.direct_until)
        if too_many > sum(state.counts) - state.counts[WAITING] - state.counts[REFUSED] + may_be_published:
            return None
        spare, taken = self._spare(max(too_many, 16)), list[Entry]()
        while too_many > len(taken) or too_large > 0:
            if (entry := next(spare, None)) is None:
                return None
            taken.append(entry)
            too_large -= entry.size
        return taken

    def _spare(self, step: int) -> Iterator[Entry]:
        yield from self.walk([FAILED], 0, step)
        yield from self.walk([CONFIRMED], 0, step)
        live = [client for client in self.receivers() if client.live_until > self.now]
        for entry in self.walk([PASSED], 0, step):
            if not (entry.origin and any(has_in_hand(client, entry) for client in live)):
                yield entry
        all_direct = True
        for entry in self.walk([WAITING], self.state.direct_until, step):
            if not entry.origin:
                all_direct = False
                yield entry
            elif all_direct:  # so that no later search reads it
                self.state.direct_until = entry.seq

    def expire(self) -> bool:
        """Remove one step of expired entries. Returns whether there may be more."""
        expired = self.transaction.expired(STEP) if self.state.size else []
        self.remove_expired(expired)
        self.state.expiry = math.inf
        if len(expired) == STEP:
            self.state.expiry = self.now
            self.tidy_at(self.now)
        elif self.state.size and (entry := self.transaction.next_to_expire()) is not None:
            self._expire_after(entry)
        return len(expired) == STEP

    def remove_expired(self, entries: list[Entry]) -> None:
        if entries:
            self.effects.expired += sum(entry.status in UNSETTLED for entry in entries)
            self.abandon(entries, TOO_LATE)

    def _expire_after(self, entry: Entry) -> None:
        """Nobody waits for a published message, and to remove many at once costs far less than one by one."""
        slack = 0 if entry.origin else min(entry.expires - entry.sent, EXPIRY_SLACK)
        self.state.expiry = min(self.state.expiry, entry.expires + slack)
        self.tidy_at(self.state.expiry)

    def tidy(self) -> None:
        state = self.state
        if state.expiry <= self.now:
            self.expire()
        self.tidy_at(state.expiry)
        for origin, left in list(state.uncollected.items()):
            if left.since + UNCOLLECTED <= self.now:
                self._discard_outcomes(origin)
            else:
                self.tidy_at(left.since + UNCOLLECTED)


def _note_loss(client: Client, entries: list[Entry]) -> bool:
    """``entries`` are being removed, the latest first. Returns whether that concerns this client."""
    before = client.lost, client.lost_in_hand
    for entry in entries:
        if entry.seq <= max(client.floor, client.lost):
            break
        if awaits(client, entry) and entry.expires > client.since:
            client.lost = entry.seq
    client.lost_in_hand |= any(has_in_hand(client, entry) for entry in entries)
    return (client.lost, client.lost_in_hand) != before


def envelope_size(event: str | None, headers: dict[str, str] | None) -> int:
    """At least the bytes that the wire adds to a body. An escaped character can take six."""
    size = 2 * OVERHEAD + (6 * len(event) if event else 0)  # the id, the date and the ttl are ours to add
    return size + wire_size(headers) if headers else size


def hindrance(entry: Entry) -> str | None:
    """What clients have said about a message that is not settled."""
    if entry.error is not None:
        return f"one client refused it ({entry.error}), and another has not answered"
    return f"a client has no handler for event {entry.event!r}" if entry.passed else None


def _giving_up(entry: Entry, why: str) -> Ack:
    cause = hindrance(entry) or UNKNOWN
    return Ack(entry.id, error=f"{why}; {cause}", outcome=EXPIRED)
