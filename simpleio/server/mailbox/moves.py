"""Who gets which message. Every change to an entry's status, or to a client's place or losses, is made here.

Theory
------

A mailbox is one ordered log that all of a user's clients read. Nothing is copied for a client. Whether a
client is *owed* an entry follows from the entry and the client's place, and `is_owed` is the one test. An
entry is kept until no known client is owed it. To hand it out removes nothing: only an answer does.

The first success settles a message. A refusal settles it once no client that is at hand could still succeed.
It is then withdrawn from all, or a client that came back tomorrow would run a command whose sender was told
that it failed. Nobody waits for a published message, so there a refusal is just that client's answer. To pass
is not to answer: the client had no handler, and gets the message again whenever it starts from its floor.

If an entry has to go while it is owed, nobody is left guessing. Its sender's delivery fails, and each client
that awaited it has a loss, which its next poll tells as ``missed``.

An entry's status
-----------------

===================== ========================================== ============== =====================
From                  When                                       To             Function
===================== ========================================== ============== =====================
(none)                it is sent or published                    WAITING        `Mailbox.accept`
WAITING               a client has no handler for it             PASSED         `_remark`
unsettled, CONFIRMED  a client succeeds, or answers one that no  CONFIRMED      `answer`
                      sender waits for; others are still owed it
unsettled, CONFIRMED  the same, and no other is owed it          (gone)         `answer`
unsettled             a client refuses, and a sender waits       REFUSED        `answer`
REFUSED               no client at hand still awaits it          FAILED         `settle_refusals`, `_fail`
REFUSED               it was for the refusing client alone       FAILED         `answer`, `_fail`
unsettled             it has killed its clients too often        FAILED         `give_up`, `_fail`
any, if published     a client refuses it; a copy, if still owed FAILED         `_keep_refused`
CONFIRMED             those that were owed it are forgotten      (gone)         `release_confirmed`
any                   it expires, makes room, or is dropped      (gone)         `Mailbox.abandon`
FAILED                an operator retries it, as a new entry     (gone)         `retry`
===================== ========================================== ============== =====================

WAITING, PASSED and REFUSED are *unsettled*: the sender has no outcome yet. CONFIRMED is settled and still
owed. FAILED is owed to nobody. It is kept for the operator, and is also how a sender learns of a refusal
whose commit's answer was lost: see `sending._on_record`.

A client's place and losses
---------------------------

================================ ============================================== ======================
When                             What moves                                     Function
================================ ============================================== ======================
it first comes                   ``floor``, to just before the first entry      `first_place`
                                 that nobody has answered
a poll brings its cursor         ``told``; ``misfits``, after a restore         `resume`
a poll takes messages            ``handed``; ``floor``, past what is not owed   `hand_out`
it answers                       ``floor``, or else the entry's ``answered``    `answer`
what it awaits is removed        ``losses``                                     `Mailbox.abandon`
what it holds is withdrawn       ``rewinds_due``, so that it drops its inbox    `recall`
a new run takes its id           ``handed_before``: those are now suspects      `take_over`
it says goodbye                  ``handed``, back to ``floor``                  `leave`
it stops or resumes receiving    what is kept for it; ``losses``                `set_receiving`
================================ ============================================== ======================

A restore puts entries and places back together, as they were in the copy. What the clients have done since
shows only in their cursors, so `resume` is where the two are reconciled, with `_store_forgot_acks`.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice

from msgspec import Raw, Struct
from msgspec.structs import replace

from ...protocol import messages
from ...protocol.headers import are_essential
from ...protocol.ids import new_token
from ...protocol.limits import BATCH, MAX_ERROR
from ...protocol.messages import EXPIRED, NO_BODY, Ack, RequestAdditions
from ...queues import DROPPED, KEEP_FAILED_S
from ..log import outcomes
from ..log.log import ENTRIES_A_STEP, MADE_ROOM, TOO_LATE, Log, by_number
from ..log.records import STATUSES, Entry, Sent
from ..log.transaction import WAKE
from . import absent, cursors
from .cursors import Bookmark
from .records import (
    CONFIRMED,
    DELIVERABLE,
    FAILED,
    PASSED,
    REFUSED,
    UNSETTLED,
    WAITING,
    KnownClient,
    Losses,
    MailboxState,
    Place,
    Run,
)

FIRST_FEW = 8  # entries that are read where a guess will do, whatever the backlog
MOST_MISFITS = 4  # more than one, since late copies of requests bring older cursors
MOST_SKIPPED = 20_000  # entries that one transaction passes over
DEADLINE_SKEW_S = 60.0  # by which a slow request can make a client's deadline earlier than ours

UNKNOWN = "if one had fetched it, the outcome is unknown"
NO_HEADERS = "the message has headers, which the client cannot take: it needs this version and protocol lpio"


# Questions


def is_owed(client: KnownClient, entry: Entry) -> bool:
    """Whether this client is still to answer this entry. To pass is not to answer."""
    if entry.status == WAITING and not entry.client:  # as nearly all are
        return entry.seq > client.place.floor
    if entry.seq <= client.place.floor or entry.status == FAILED or client.number in entry.answered:
        return False
    if entry.births is not None and client.number > entry.births:
        return False
    return not entry.client or entry.client == client.id


def awaits(client: KnownClient, entry: Entry) -> bool:
    """Whether this client has neither answered nor passed this entry."""
    return is_owed(client, entry) and client.run.passer not in entry.passed


def has_in_hand(client: KnownClient, entry: Entry) -> bool:
    return entry.seq <= client.place.handed and awaits(client, entry)


def hindrance(entry: Entry) -> str | None:
    """What clients have said about a message that is not settled."""
    if entry.error is not None:
        return f"one client refused it ({entry.error}), and another has not answered"
    return f"a client has no handler for event {entry.event!r}" if entry.passed else None


class Mailbox(Log[MailboxState]):
    """One user's log and clients, inside one transaction."""

    _roster: absent.Roster | None = None

    # Its clients

    @property
    def roster(self) -> absent.Roster:
        """The absent clients. To read them may take a trip, and after a change they must be saved."""
        if self._roster is None:
            self._roster = absent.load(self)
        return self._roster

    def save_roster(self) -> None:
        absent.save(self, self.roster)

    def receivers(self) -> list[KnownClient]:
        """Those that are not in the roster."""
        return [client for client in self.state.clients.values() if client.receives]

    def absent_receivers(self) -> list[KnownClient]:
        return [client for client in self.roster.clients.values() if client.receives]

    def holders(self, entries: list[Entry]) -> list[KnownClient]:
        """The clients that have one of these in hand."""
        clients = self.receivers() + (self.absent_receivers() if self.absent_may_hold(entries) else [])
        return [client for client in clients if any(has_in_hand(client, entry) for entry in entries)]

    def absent_may_hold(self, entries: list[Entry]) -> bool:
        summary = self.state.absent
        return summary is not None and any(entry.seq <= summary.handed for entry in entries)

    def is_owed_to_any(self, present: list[KnownClient], entry: Entry) -> bool:
        """Whether one of these clients is owed it, or an absent one."""
        if any(is_owed(client, entry) for client in present):
            return True
        last = None if self.state.absent is None else self.state.absent.last
        if last is None or entry.seq <= last.place.floor or self._is_for_one_present(entry):
            return False
        return is_owed(last, entry) or any(is_owed(client, entry) for client in self.absent_receivers())

    def _is_for_one_present(self, entry: Entry) -> bool:
        return bool(entry.client) and entry.client in self.state.clients

    def at_hand_until(self, client: KnownClient) -> float:
        """Until when its answer is waited for: a little past its last request."""
        return min(client.live_until, max(client.seen, client.poll_until) + self.rules.timings.at_hand)

    def wake(self) -> None:
        """Have every poll look again."""
        self.effects.news.add(WAKE)
        if self.transaction.shared:
            for client in self.state.clients.values():
                self.wake_elsewhere(client)

    def wake_elsewhere(self, client: KnownClient) -> None:
        """Tell the process that holds this client's poll, if it is another."""
        holder = client.poll.rpartition(".")[0]
        if client.poll_until > self.now and holder not in ("", self.origin):
            self.transaction.announce(holder, WAKE)

    def tidy(self) -> None:
        """The part of it that concerns entries. `clients.tidy` is the whole."""
        super().tidy()
        outcomes.tidy(self)
        settle_refusals(self)
        release_confirmed(self)

    # How entries come in, and leave unanswered

    def accept(self, sent: Sent, promised: bool = False) -> int:
        """A published message that finds no room is lost like any other, so its clients are told."""
        aliases = sent.aliases() if sent.staged else ()
        first = self.append(sent, aliases, WAITING, True)
        fits = first or self.make_room(len(sent.bodies), sent.size())
        if not fits and not promised and sent.origin:
            return 0
        first = first or self.append(sent, aliases)
        self.wake()
        if fits or sent.origin:
            return first
        self.abandon(self.transaction.get(list(range(first, self.state.next))), MADE_ROOM)
        return 0

    def spare(self, count: int) -> Iterator[Entry]:
        state, step = self.state, max(count, 16)
        may_be_published = min(state.counts[WAITING], state.next - 1 - state.direct_until)
        if count > state.counts[FAILED] + state.counts[CONFIRMED] + state.counts[PASSED] + may_be_published:
            return
        yield from self.walk([FAILED], 0, step)
        yield from self.walk([CONFIRMED], 0, step)
        live = [client for client in self.receivers() if client.live_until > self.now]
        for entry in self.walk([PASSED], 0, step):
            if not (entry.origin and any(has_in_hand(client, entry) for client in live)):
                yield entry
        all_direct = True
        for entry in self.walk([WAITING], state.direct_until, step):
            if not entry.origin:
                all_direct = False
                yield entry
            elif all_direct:  # so that no later search reads it
                state.direct_until = entry.seq

    def abandon(self, entries: list[Entry], why: str) -> None:
        if not entries:
            return
        entries = sorted(entries, key=by_number)
        for client in self.receivers():
            _note_loss(client, entries)
        self._note_loss_of_absent(entries)
        unsettled = [entry for entry in entries if entry.status in UNSETTLED]
        if why == TOO_LATE:
            self.effects.expired += len(unsettled)
        outcomes.report(self, [(entry.origin, _expiry(entry, why)) for entry in unsettled if entry.origin])
        self.drop(entries)

    def _note_loss_of_absent(self, entries: list[Entry]) -> None:
        untold = None if self.state.absent is None else self.state.absent.untold
        if untold is None or all(each.seq <= untold or self._is_for_one_present(each) for each in entries):
            return
        has_changed = False
        for client in self.absent_receivers():
            place, losses = client.place, client.losses
            covered = max(losses.last, place.handed, place.handed_at_bye)  # by the cursor that it may bring
            has_changed |= _note_loss(client, entries)
            losses.while_absent |= losses.last > covered
        if has_changed:
            self.save_roster()


def _note_loss(client: KnownClient, entries: list[Entry]) -> bool:
    """Returns whether the removal of these entries, which are in order, concerns this client."""
    losses = client.losses
    before = losses.last, losses.in_hand
    for entry in reversed(entries):
        if entry.seq <= max(client.place.floor, losses.last):
            break
        if awaits(client, entry) and entry.expires > client.since:
            losses.last = entry.seq
    losses.in_hand |= any(has_in_hand(client, entry) for entry in entries)
    return (losses.last, losses.in_hand) != before


def _expiry(entry: Entry, why: str) -> Ack:
    return Ack(entry.id, error=f"{why}; {hindrance(entry) or UNKNOWN}", outcome=EXPIRED)


def recall(box: Mailbox, entries: list[Entry]) -> None:
    """These are being withdrawn. A client that has one in hand is to drop its inbox, and fetch anew."""
    for client in box.holders(entries) if entries else ():
        client.run.rewinds_due = client.run.rewinds + 1
        box.wake()
    if box.absent_may_hold(entries):
        box.save_roster()


# Polls


class Selection(Struct):
    """The next entries that a client is owed, and what else was found on the way."""

    start: Bookmark
    end: Bookmark
    entries: list[Entry] = []
    expired: list[Entry] = []
    fatal: Entry | None = None  # the next one, which has killed too many of its clients
    unfinished: bool = False  # the search stopped early, and should go on at once


def resume(box: Mailbox, client: KnownClient, cursor: str | None, asked: RequestAdditions) -> Bookmark:
    """Where a poll starts. ``cursor`` is the request's own, or a later one from the same stream."""
    bookmark, place, losses = cursors.read(box, client, cursor), client.place, client.losses
    if cursor is not None and bookmark.is_new_misfit:  # remembered, since `missed` may get lost
        place.misfits = (*place.misfits, cursor)[-MOST_MISFITS:]
    if cursor is None or cursor != asked.cursor or bookmark.missed:
        return bookmark
    if asked.idle or asked.run is None or not losses.in_hand:
        losses.told, losses.in_hand = losses.last, False
    return Bookmark(place.floor) if asked.idle and _store_forgot_acks(box, client, bookmark) else bookmark


def _store_forgot_acks(box: Mailbox, client: KnownClient, bookmark: Bookmark) -> bool:
    """The client holds nothing, so a message behind its cursor that awaits it shows that the store went back.

    It is given those again. It repeats an answer from memory, and decides afresh whether to pass.
    Only the first few are looked at, whatever the backlog.
    """
    floor = client.place.floor
    for status in DELIVERABLE if bookmark.seq > floor else ():
        for entry in islice(box.walk([status], floor, FIRST_FEW), FIRST_FEW):
            may_have_expired = entry.expires < box.now + DEADLINE_SKEW_S  # a client drops those with no ack
            if entry.seq <= bookmark.seq and awaits(client, entry) and not may_have_expired:
                return True
    return False


def select(box: Mailbox, client: KnownClient, start: Bookmark, count: int) -> Selection:
    """Up to ``count`` entries, as many as fit in a response. This changes nothing."""
    state, selection = box.state, Selection(start, start)
    if start.seq + 1 >= state.next or not count:
        return selection
    budget, now, entries = min(box.rules.response_budget, BATCH), box.now, selection.entries
    likely = budget * sum(state.counts) // max(state.size, 1)  # sizes vary, and a second read is a whole step
    step = min(max(count, 64), 1 + likely + likely // 16) + 1
    max_attempts, skipped, last = box.rules.max_attempts, 0, None
    for entry in box.walk(DELIVERABLE, start.seq, step):
        if entry.expires > now and is_owed(client, entry):
            budget -= entry.size
            if len(entries) == count or (budget < 0 and entries):
                break
            if entry.starts and len(entry.starts) >= max_attempts and client.run.token not in entry.starts:
                selection.fatal = entry
                break
            entries.append(entry)
        elif (skipped := skipped + 1) > MOST_SKIPPED:
            selection.unfinished = True
            break
        elif entry.expires <= now:
            selection.expired.append(entry)
        last = entry
    else:
        selection.end, last = Bookmark(state.next - 1, state.last_token), None
    if last is not None:
        selection.end = Bookmark(last.seq, last.token)
    return selection


def hand_out(box: Mailbox, client: KnownClient, selection: Selection, takes_headers: bool) -> list[Entry]:
    """Note that the client may now have these entries, and return those that it is to be sent."""
    place, entries, end = client.place, selection.entries, selection.end
    box.abandon(selection.expired, TOO_LATE)
    if selection.start.seq == place.floor:  # so it is owed nothing before the first
        place.floor = entries[0].seq - 1 if entries else end.seq
    if not takes_headers:
        entries = _refuse_those_with_headers(box, client, entries)
    if end.seq >= place.handed:
        place.handed, place.handed_token = end.seq, end.token
    return entries


def _refuse_those_with_headers(box: Mailbox, client: KnownClient, entries: list[Entry]) -> list[Entry]:
    """In the client's name, so another client of the user may still succeed. Returns the others."""
    refused = [entry for entry in entries if entry.headers and are_essential(entry.headers)]
    if not refused:
        return entries
    _refuse_for(box, client, refused, NO_HEADERS)
    settle_refusals(box)
    return [entry for entry in entries if not are_essential(entry.headers)]


def _refuse_for(box: Mailbox, client: KnownClient, entries: list[Entry], why: str) -> None:
    client.losses.last = max(client.losses.last, entries[-1].seq)
    answer(box, client, [(entry, Ack(entry.id, error=why)) for entry in entries])


def give_up(box: Mailbox, client: KnownClient, entry: Entry) -> None:
    """All the runs that started this message have died."""
    why = f"the message killed its client's process {len(entry.starts)} times, and is not run again"
    box.effects.fatal.append(entry.event)
    if entry.origin and entry.status != CONFIRMED:
        _fail(box, [(entry, why)])
    else:  # no sender will hear of it, and this client may not be one of those that it killed
        _refuse_for(box, client, [entry], why)


# Acks


def acknowledge(box: Mailbox, client: KnownClient, acks: list[Ack]) -> None:
    """Each ack is an answer, or a remark that leaves its message owed."""
    by_id = {ack.id: ack for ack in acks}
    answers: list[tuple[Entry, Ack]] = []
    remarks: list[tuple[Entry, Entry]] = []
    other_runs = None
    for entry in box.candidates(by_id, client.place.floor):
        ack = by_id.get(entry.alias or f"{entry.token}.{entry.seq}")
        if ack is None or not is_owed(client, entry):
            continue
        if ack.outcome is None or not client.run.token:
            answers.append((entry, ack))
            continue
        other_runs = other_runs or cache(partial(_other_runs, box, client))
        if (changed := _remark(client.run, entry, ack.outcome, other_runs)) != entry:
            remarks.append((entry, changed))
    box.replace(remarks)
    if answers:
        answer(box, client, answers)
    settle_refusals(box)


def _remark(run: Run, entry: Entry, remark: str, other_runs: Callable[[], set[str]]) -> Entry:
    starts = _without(entry.starts, run.token)
    if remark == messages.STARTED:
        run.started = entry.seq
        return replace(entry, starts=(*starts, run.token))
    if remark in (messages.PASSED, messages.UNCLAIMED) and run.passer not in entry.passed:
        status = PASSED if entry.status == WAITING and remark == messages.PASSED else entry.status
        passed = (*(each for each in entry.passed if each.partition(" ")[0] in other_runs()), run.passer)
        return replace(entry, starts=starts, status=status, passed=passed)
    return replace(entry, starts=starts)


def _other_runs(box: Mailbox, client: KnownClient) -> set[str]:
    """Those whose passes may still count. One that was displaced can come back."""
    runs = [each.run for each in box.receivers() + box.absent_receivers()]
    return {token for run in runs for token in (run.token, *run.displaced)} - {client.run.token}


def _without(runs: tuple[str, ...], run: str) -> tuple[str, ...]:
    return tuple(each for each in runs if each != run) if runs else runs


def answer(box: Mailbox, client: KnownClient, answers: list[tuple[Entry, Ack]]) -> None:
    """Record a client's answers to entries that it is owed, in their order."""
    place, last = client.place, answers[-1][0].seq
    place.handed = max(place.handed, last)
    if last - place.floor == len(answers):  # as nearly always, so most entries need no mark
        place.floor = last
    others = [other for other in box.receivers() if other is not client]
    is_alone = not others and box.state.absent is None
    successes, done, changes, refused = [], [], [], []
    for entry, ack in answers:
        status = CONFIRMED
        if entry.origin and entry.status != CONFIRMED:
            if ack.error is None:
                successes.append((entry.origin, ack))
            else:
                status = REFUSED
        elif ack.error is not None and not entry.origin:
            refused.append((entry, ack.error))
        if status == CONFIRMED and (is_alone or not box.is_owed_to_any(others, entry)):
            done.append(entry)
        elif (changed := _answered(box, client, entry, ack, status)) != entry:
            changes.append((entry, changed))
    outcomes.report(box, successes)
    box.replace(changes)
    if refused:
        done = _keep_refused(box, "" if is_alone else client.id, refused, done)
    box.drop(done)
    if targeted := [entry for _, entry in changes if entry.status == REFUSED and entry.client]:
        _fail(box, [(entry, entry.error or "") for entry in targeted])  # no other client could succeed
    if place.floor < last:
        _raise_floor(box, client, last, len(answers))


def _answered(box: Mailbox, client: KnownClient, entry: Entry, ack: Ack, status: int) -> Entry:
    error, data = _kept_of(box, ack) if status == REFUSED else (None, b"")
    return replace(
        _with_data(entry, data),
        status=status,
        answered=entry.answered if entry.seq <= client.place.floor else (*entry.answered, client.number),
        births=box.state.births if entry.births is None else entry.births,
        starts=_without(entry.starts, client.run.token),
        error=error,
    )


def _kept_of(box: Mailbox, refusal: Ack) -> tuple[str | None, bytes]:
    """Its text and its data. Even a full mailbox takes a request's worth of data."""
    rules = box.rules
    is_overfull = box.state.size > rules.max_mailbox_bytes + rules.max_request_size
    if len(refusal.data) > rules.max_message_size or (refusal.data and is_overfull):
        return f"{(refusal.error or '')[:MAX_ERROR]} (there was no room for its data)", b""
    return refusal.error, bytes(refusal.data)


def _with_data(entry: Entry, data: bytes) -> Entry:
    """A refusal's data counts towards the mailbox's size, for as long as it waits there."""
    if data == entry.data:
        return entry
    return replace(entry, data=data, size=entry.size + len(data) - len(entry.data))


def _raise_floor(box: Mailbox, client: KnownClient, last: int, answered: int) -> None:
    """Take the floor past gaps, and past what was answered out of order. This only saves later work."""
    place, counts, most = client.place, box.state.counts, answered + FIRST_FEW
    gap = last - place.floor - answered
    if gap > ENTRIES_A_STEP and counts[WAITING] + counts[PASSED] > gap / 2:
        return  # a backlog that this client has passed
    for count, entry in enumerate(box.walk(DELIVERABLE, place.floor, most + 1)):
        if count == most or is_owed(client, entry):
            place.floor = entry.seq - 1
            return
    place.floor = box.state.next - 1


# Refusals


def settle_refusals(box: Mailbox) -> None:
    """Clients answer in order, so where one message still waits for a client, the later ones do too."""
    if not box.state.counts[REFUSED]:
        return
    at_hand = [client for client in box.receivers() if box.at_hand_until(client) > box.now]
    settled = []
    for entry in box.walk([REFUSED], 0, 64):
        if waited_for := [box.at_hand_until(client) for client in at_hand if awaits(client, entry)]:
            box.tidy_at(min(waited_for))
            break
        settled.append(entry)
        if len(settled) == ENTRIES_A_STEP:
            box.tidy_at(box.now)
            break
    _fail(box, [(entry, _text_of_refusal(box, entry)) for entry in settled])


def _text_of_refusal(box: Mailbox, entry: Entry) -> str:
    if box.holders([entry]):
        return f"{(entry.error or '')[:MAX_ERROR]} (another client had fetched it, and may have run it)"
    return entry.error or ""


def _fail(box: Mailbox, failures: list[tuple[Entry, str]]) -> None:
    """Tell the senders of these unsettled entries why they failed, and withdraw them from every client."""
    until, reports, changes = box.now + KEEP_FAILED_S, [], []
    for entry, why in failures:
        data = Raw(entry.data) if entry.data else NO_BODY
        reports.append((entry.origin, Ack(entry.id, error=why, data=data)))
        changes.append((entry, replace(_with_data(entry, b""), status=FAILED, error=why, expires=until)))
    recall(box, [entry for entry, _ in failures])
    outcomes.report(box, reports)
    box.replace(changes)


def _keep_refused(
    box: Mailbox, client: str, refused: list[tuple[Entry, str]], done: list[Entry]
) -> list[Entry]:
    """Keep published messages as failed, for a retry to go to this ``client``. Returns the rest of ``done``.

    One that other clients are still owed stays as it is, and a copy fails in its place if that fits.
    """
    spare = {entry.seq: entry for entry in done}
    for entry, why in refused:
        kept = spare.pop(entry.seq, None)
        if kept is None and max(box.excess(1, entry.size)) <= 0:
            bodies = box.transaction.bodies([entry])
            copy = Sent(new_token(), "", bodies, entry.event, KEEP_FAILED_S, headers=entry.headers)
            [kept] = box.transaction.get([box.append(copy)])
        if kept is not None:
            failed = replace(kept, status=FAILED, error=why, expires=box.now + KEEP_FAILED_S, client=client)
            box.replace([(kept, failed)])
    return list(spare.values())


# Clients that come and go. `clients` decides when.


def first_place(box: Mailbox, was_forgotten: bool) -> tuple[Place, Losses]:
    """A new client gets what nobody has answered. For one that we had forgotten, nothing was kept."""
    state = box.state
    first = next(box.walk([WAITING, PASSED], 0, 1), None)
    floor = (state.next if first is None else first.seq) - 1
    handed = [other.place.handed for other in box.receivers()]
    handed.append(0 if state.absent is None else state.absent.handed)
    return Place(floor, floor, handed_to_others=max(handed)), Losses(state.next - 1 if was_forgotten else 0)


def come_back(client: KnownClient) -> None:
    """It is leaving the roster, so each further loss is noted as it happens."""
    client.losses.while_absent = False


def take_over(box: Mailbox, client: KnownClient, run: Run) -> None:
    """A new run has the id. Any message that the last one had fetched may be what ended it."""
    if not _ended_among_suspects(box, client):
        client.place.handed_before = client.place.handed
    client.run = run


def _ended_among_suspects(box: Mailbox, client: KnownClient) -> bool:
    """Whether the last run had yet to start one of its suspects, and so ran nothing that came after them.

    Those would otherwise become suspects too, and with each crash the line would fall further behind.
    """
    started, suspects = client.run.started, client.place.handed_before
    if not 0 < started < suspects:
        return False
    later = islice(box.walk(DELIVERABLE, started, FIRST_FEW), FIRST_FEW)
    return any(entry.seq <= suspects and awaits(client, entry) for entry in later)


def leave(box: Mailbox, client: KnownClient) -> None:
    """This run ends in good order: it has answered all that it ran, and nothing killed it."""
    run, place = client.run, client.place
    for entry in box.transaction.get([run.started]) if run.started > place.floor else ():
        box.replace([(entry, replace(entry, starts=_without(entry.starts, run.token)))])
    place.handed_at_bye = max(place.handed_at_bye, place.handed)
    run.started, place.handed = 0, place.floor


def set_receiving(box: Mailbox, client: KnownClient, receives: bool) -> None:
    """Nothing is kept for a client while it does not receive."""
    state, floor = box.state, client.place.floor
    if receives == client.receives:
        return
    client.receives = receives
    if receives:
        if sum(1 for _ in box.walk(STATUSES, floor, ENTRIES_A_STEP)) < state.next - 1 - floor:
            client.losses.last = state.next - 1
        return
    if state.counts[CONFIRMED]:
        state.releasing = floor if state.releasing is None else min(state.releasing, floor)
    if state.counts[CONFIRMED] or state.counts[REFUSED]:
        box.tidy_at(box.now)


def release_confirmed(box: Mailbox) -> None:
    """Remove one step of what was kept only for clients that have stopped receiving."""
    state = box.state
    if state.releasing is not None:
        entries = list(islice(box.walk([CONFIRMED], state.releasing, ENTRIES_A_STEP), ENTRIES_A_STEP))
        receivers = box.receivers()
        box.drop([entry for entry in entries if not box.is_owed_to_any(receivers, entry)])
        state.releasing = entries[-1].seq if len(entries) == ENTRIES_A_STEP else None
    if state.releasing is not None:
        box.tidy_at(box.now)


# What an operator does


def retry(box: Mailbox, entries: list[Entry]) -> None:
    """Put new messages in place of failed ones. With an origin, one that fails again is kept again."""
    bodies = box.transaction.bodies(entries)
    box.drop(entries)
    for entry, body in zip(entries, bodies, strict=True):
        origin = box.origin if entry.origin else ""
        box.append(Sent(new_token(), origin, [body], entry.event, box.rules.ttl, entry.client, entry.headers))
    box.wake()


def discard(box: Mailbox, entries: list[Entry]) -> None:
    if entries:
        recall(box, entries)
        box.abandon(entries, DROPPED)
        box.wake()  # so that a held poll says `missed` now
