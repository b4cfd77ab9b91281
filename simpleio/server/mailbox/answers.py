"""What a client's acks do to the mailbox.

The first success settles a message. It then stays only for the other clients that were known by then.

A refusal settles it once no client that is at hand could still succeed. The message is then withdrawn from
all, or a client that came back tomorrow would run a command whose sender was told that it failed. Nobody
waits for the outcome of a published message, so there a refusal is just that client's answer, and
is kept for the operator.

To pass is not to answer. The message stays owed, and a poll without a cursor gets it again.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache, partial
from itertools import islice

from msgspec import Raw
from msgspec.structs import replace

from ...protocol import messages
from ...protocol.ids import new_token
from ...protocol.limits import MAX_ERROR
from ...protocol.messages import NO_BODY, Ack
from ...queues import KEEP_FAILED
from ..log import aliases
from .moves import STEP, Mailbox, Sent, awaits, is_owed
from .records import CONFIRMED, DELIVERABLE, FAILED, PASSED, REFUSED, WAITING, Client, Entry

AT_HAND = 2.0  # seconds after its last request for which a client's answer is waited for


def at_hand_until(client: Client) -> float:
    return min(client.live_until, max(client.seen, client.poll_until) + AT_HAND)


def acknowledge(box: Mailbox, client: Client, acks: list[Ack]) -> None:
    """An ack counts only if its whole id is a stored message's: a number may have been used again."""
    by_id = {ack.id: ack for ack in acks}
    seqs = sorted(aliases.numbers_of(box.transaction, by_id))
    seqs = seqs[bisect_right(seqs, client.floor) : bisect_left(seqs, box.state.next)]
    answers: list[tuple[Entry, Ack]] = []
    remarks: list[tuple[Entry, Entry]] = []
    other_runs = cache(partial(_other_runs, box, client)) if any(ack.outcome for ack in acks) else set[str]
    for entry in box.transaction.get(seqs) if seqs and box.state.size else ():
        ack = by_id.get(entry.alias or f"{entry.token}.{entry.seq}")
        if ack is None or not is_owed(client, entry):
            continue
        if ack.outcome is None or not client.run:
            answers.append((entry, ack))
        elif (changed := _remark(client, entry, ack.outcome, other_runs)) != entry:
            remarks.append((entry, changed))
    box.replace(remarks)
    if answers:
        answer(box, client, answers)
    if box.state.counts[REFUSED]:
        settle_refusals(box)


def _remark(client: Client, entry: Entry, outcome: str, other_runs: Callable[[], set[str]]) -> Entry:
    starts = _without(entry.starts, client.run)
    if outcome == messages.STARTED:
        client.started = entry.seq
        return replace(entry, starts=(*starts, client.run))
    if outcome in (messages.PASSED, messages.UNCLAIMED) and client.passer not in entry.passed:
        status = PASSED if entry.status == WAITING and outcome == messages.PASSED else entry.status
        passed = (*(each for each in entry.passed if each.partition(" ")[0] in other_runs()), client.passer)
        return replace(entry, starts=starts, status=status, passed=passed)
    return replace(entry, starts=starts)


def _other_runs(box: Mailbox, client: Client) -> set[str]:
    """Those whose passes may still count. One that was displaced can come back."""
    receivers = box.receivers() + box.absent_receivers()
    return {run for each in receivers for run in (each.run, *each.displaced)} - {client.run}


def _without(runs: tuple[str, ...], run: str) -> tuple[str, ...]:
    return tuple(each for each in runs if each != run) if runs else runs


def answer(box: Mailbox, client: Client, answers: list[tuple[Entry, Ack]]) -> None:
    """Record a client's answers to entries that it is owed, in their order."""
    last = answers[-1][0].seq
    client.handed = max(client.handed, last)
    if last - client.floor == len(answers):  # as nearly always, so most entries need no mark
        client.floor = last
    others = [other for other in box.receivers() if other is not client]
    is_alone = not others and box.state.absent is None
    outcomes, done, changes, refused = [], [], [], []
    for entry, ack in answers:
        status = CONFIRMED
        if entry.origin and entry.status != CONFIRMED:
            if ack.error is None:
                outcomes.append((entry.origin, ack))
            else:
                status = REFUSED
        elif ack.error is not None and not entry.origin:
            refused.append((entry, ack.error))
        if status == CONFIRMED and (is_alone or not _is_still_owed(box, others, entry)):
            done.append(entry)
        elif (changed := _answered(box, client, entry, ack, status)) != entry:
            changes.append((entry, changed))
    box.report(outcomes)
    box.replace(changes)
    if refused:
        done = _keep_refused(box, "" if is_alone else client.id, refused, done)
    box.drop(done)
    if targeted := [entry for _, entry in changes if entry.status == REFUSED and entry.client]:
        fail(box, [(entry, entry.error or "") for entry in targeted])  # no other client could succeed
    # A wide gap with as many unsettled messages is a backlog that this client has passed: spare the read.
    gap = last - client.floor - len(answers)
    is_backlog = gap > STEP and box.state.counts[WAITING] + box.state.counts[PASSED] > gap / 2
    if client.floor < last and not is_backlog:
        _raise_floor(box, client, len(answers) + 8)


def _is_still_owed(box: Mailbox, present: list[Client], entry: Entry) -> bool:
    return any(is_owed(client, entry) for client in present) or box.is_owed_to_absent(entry)


def _keep_refused(
    box: Mailbox, client: str, refused: list[tuple[Entry, str]], done: list[Entry]
) -> list[Entry]:
    """Keep published messages as failed, for a retry to go to this ``client``. Returns the rest of ``done``.

    One that other clients are still owed stays as it is, and a copy fails in its place if that fits.
    """
    spare = {entry.seq: entry for entry in done}
    for entry, why in refused:
        kept = spare.pop(entry.seq, None) or _copy(box, entry)
        if kept is not None:
            failed = replace(kept, status=FAILED, error=why, expires=box.now + KEEP_FAILED, client=client)
            box.replace([(kept, failed)])
    return list(spare.values())


def _copy(box: Mailbox, entry: Entry) -> Entry | None:
    state, rules = box.state, box.rules
    if sum(state.counts) >= rules.max_mailbox or state.size + entry.size > rules.max_mailbox_bytes:
        return None
    bodies = box.transaction.bodies([entry])
    seq = box.append(Sent(new_token(), "", bodies, entry.event, KEEP_FAILED, headers=entry.headers))
    return box.transaction.get([seq])[0] if seq else None


def _answered(box: Mailbox, client: Client, entry: Entry, ack: Ack, status: int) -> Entry:
    error, data = _kept_of(box, ack) if status == REFUSED else (None, b"")
    return replace(
        _with_data(entry, data),
        status=status,
        answered=entry.answered if entry.seq <= client.floor else (*entry.answered, client.number),
        births=box.state.births if entry.births is None else entry.births,
        starts=_without(entry.starts, client.run),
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


def _raise_floor(box: Mailbox, client: Client, most: int) -> None:
    """Take the floor past gaps, and past what was answered out of order. This only saves later work."""
    for count, entry in enumerate(box.walk(DELIVERABLE, client.floor, most + 1)):
        if count == most or is_owed(client, entry):
            client.floor = entry.seq - 1
            return
    client.floor = box.state.next - 1


def settle_refusals(box: Mailbox) -> None:
    """Clients answer in order, so where one message still waits for a client, the later ones do too."""
    at_hand = [client for client in box.receivers() if at_hand_until(client) > box.now]
    settled = []
    for entry in box.walk([REFUSED], 0, 64):
        if waited_for := [at_hand_until(client) for client in at_hand if awaits(client, entry)]:
            box.tidy_at(min(waited_for))
            break
        settled.append(entry)
        if len(settled) == STEP:
            box.tidy_at(box.now)
            break
    fail(box, [(entry, _refusal(box, entry)) for entry in settled])


def _refusal(box: Mailbox, entry: Entry) -> str:
    if box.holders([entry]):
        return f"{(entry.error or '')[:MAX_ERROR]} (another client had fetched it, and may have run it)"
    return entry.error or ""


def fail(box: Mailbox, failures: list[tuple[Entry, str]]) -> None:
    """Tell the senders of these unsettled entries why they failed, and withdraw them from every client."""
    until = box.now + KEEP_FAILED
    outcomes, changes = [], []
    for entry, why in failures:
        outcomes.append(
            (entry.origin, Ack(entry.id, error=why, data=Raw(entry.data) if entry.data else NO_BODY))
        )
        changes.append((entry, replace(_with_data(entry, b""), status=FAILED, error=why, expires=until)))
    box.recall([entry for entry, _ in failures])
    box.report(outcomes)
    box.replace(changes)


def forget_start(box: Mailbox, client: Client) -> None:
    """This run is ending in good order, so the message that it had started did not kill it."""
    if client.started > client.floor:
        for entry in box.transaction.get([client.started]):
            box.replace([(entry, replace(entry, starts=_without(entry.starts, client.run)))])
    client.started = 0


def stop_waiting_for(box: Mailbox, client: Client) -> None:
    """This client receives no more, so what was kept only for it can go."""
    state = box.state
    if client.receives and state.counts[CONFIRMED]:
        state.releasing = client.floor if state.releasing is None else min(state.releasing, client.floor)
    if client.receives and (state.counts[CONFIRMED] or state.counts[REFUSED]):
        box.tidy_at(box.now)
    client.receives = False


def tidy(box: Mailbox) -> None:
    state = box.state
    if state.counts[REFUSED]:
        settle_refusals(box)
    if state.releasing is not None:
        entries, receivers = list(islice(box.walk([CONFIRMED], state.releasing, STEP), STEP)), box.receivers()
        box.drop([entry for entry in entries if not _is_still_owed(box, receivers, entry)])
        state.releasing = entries[-1].seq if len(entries) == STEP else None
    if state.releasing is not None:
        box.tidy_at(box.now)
