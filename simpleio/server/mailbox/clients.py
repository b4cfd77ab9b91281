"""Which clients a user has, which of them are live, and so whether the user is online.

A client is known from its first session until its goodbye, and messages wait for it all that time. One whose
id was chosen stays known after that, so that its next run resumes where this one stopped. So does a page,
for a while: it cannot tell a reload from a closed tab, and its goodbye says how long it may be away.

A request in a session that we do not know changes nothing: it may be a late copy from a client that we have
forgotten, and would run its messages again. A live client answers by asking for a new session.
"""

import math

from ...errors import TransportError
from ...protocol.ids import new_token
from ...protocol.messages import Request
from ..inbound import deduplication
from ..inbound.records import Session
from . import absent, moves
from .moves import Mailbox
from .records import KnownClient, Run

REMEMBER_S = 7 * 86_400.0  # for which an absent client's session is kept, unless the ttl is longer
MAX_ABSENT = 1024  # clients that one user keeps after they have ceased to be live
MAX_IDLE = 2048  # live clients of one user that have no request open
PAGE_LIVE_S = 10.0  # for which a page that has left stays live, so that a link does not flap presence
PAGE_KNOWN_S = 3600.0  # for which messages wait for it, unless it asks for longer
RETURN_WITHIN_S = 5.0  # for a client to come back after a disconnect, before it ceases to be live
MAX_RUNS = 16  # of one client id, whose sessions are kept

ENDED = "ended"  # in place of a poll's token. An empty one also makes the client pause, as after a logout


def key_of(request: Request) -> str:
    """A peer without sessions never takes the place of one of our clients."""
    return request.client if request.extra.stream else f"\0{request.client}"


def run_of(request: Request) -> str:
    return request.extra.run or request.extra.stream or ""


def only_for_logins() -> TransportError:
    return TransportError(
        "this store has served users who log in, so an anonymous client could read their messages: "
        "give the anonymous server a store of its own",
        403,
    )


def find(box: Mailbox, request: Request) -> tuple[KnownClient | None, Session | None]:
    """An absent client leaves the roster, until the next tidying."""
    key, clients = key_of(request), box.state.clients
    if (client := clients.get(key)) is None and (client := box.roster.clients.pop(key, None)) is not None:
        clients[key] = client
        moves.come_back(client)
        box.save_roster()
        box.tidy_at(box.now + 1)
    return client, None if client is None else client.sessions.get(request.extra.stream or "")


def admit(box: Mailbox, request: Request, anonymous: bool) -> tuple[KnownClient, Session] | None:
    """Note that this client is live. None if its session is unknown. Raises TransportError.

    A courier speaks for a run that has left. If another run has the id, the courier only gets its session.
    """
    state, extra, now = box.state, request.extra, box.now
    if extra.session is None:
        _keep_visitors_out(box, request, anonymous)
    client, session = find(box, request)
    if extra.session is not None and (session is None or session.token != extra.session):
        return None
    live = client is not None and client.live_until > now
    if client is not None and live and run_of(request) in client.run.displaced and not extra.courier:
        raise TransportError("displaced: a newer live client has the same client id; give each its own", 409)
    if not live:
        _require_room(box, client)
    client = client or _enrol(box, request)
    session = session or _open_session(box, client, extra.stream or "")
    session.seen, client.anonymous = now, anonymous
    if client.run.token != run_of(request):
        may_be_late_copy = live and extra.session is None  # so it must first use its session
        if may_be_late_copy or extra.courier:
            return client, session
        _take_over(box, client, run_of(request))
    moves.set_receiving(box, client, extra.receive)
    if not live:
        _note_if_offline(box)  # which `online()` has shown, although the sweep has yet to
    client.is_page = extra.bye and extra.chosen and (extra.away > 0 or not client.chosen)
    client.chosen = extra.chosen and (client.chosen or not client.is_page)
    client.away = extra.away
    client.run.rewinds = max(client.run.rewinds, extra.rewinds or 0)
    client.seen, client.live_until = now, now + box.rules.offline_after
    box.tidy_at(client.live_until)
    if not state.online:
        state.online = True
        box.effects.presence.append(True)
    return client, session


def _keep_visitors_out(box: Mailbox, request: Request, anonymous: bool) -> None:
    """An anonymous user's only client id is its name, so any other shows that the mailbox is a login's."""
    known = {**box.roster.clients, **box.state.clients} if anonymous else box.state.clients
    if anonymous and any(client.id != request.client for client in known.values()):
        raise only_for_logins()
    if not anonymous and (visitors := [key for key, client in known.items() if client.anonymous]):
        for key in visitors:
            _release(box, box.state.clients.pop(key))
        box.wake()


def _require_room(box: Mailbox, newcomer: KnownClient | None) -> None:
    if len(box.state.clients) < min(box.rules.max_clients, MAX_IDLE):
        return
    live = [each for each in box.state.clients.values() if each is not newcomer and each.live_until > box.now]
    busy = sum(_has_request_open(client, box.now) for client in live)
    if busy >= box.rules.max_clients:
        why = f"this user already has max_clients={box.rules.max_clients} clients with a request open"
        raise TransportError(why, 429)
    if len(live) - busy >= MAX_IDLE:
        raise TransportError(f"this user already has {MAX_IDLE} live clients with no request open", 429)


def _has_request_open(client: KnownClient, now: float) -> bool:
    return client.poll_until > now or any(session.lease for session in client.sessions.values())


def _is_owed_acks(client: KnownClient) -> bool:
    return any(session.owed or session.lease for session in client.sessions.values())


def _enrol(box: Mailbox, request: Request) -> KnownClient:
    had_a_place = request.extra.chosen and absent.fingerprint(request.client) in box.roster.forgotten
    place, losses = moves.first_place(box, had_a_place or request.extra.cursor is not None)
    box.state.births += 1
    client = KnownClient(request.client, box.state.births, Run(run_of(request)), place, losses, since=box.now)
    box.state.clients[key_of(request)] = client
    return client


def _open_session(box: Mailbox, client: KnownClient, stream: str) -> Session:
    sessions = client.sessions
    if len(sessions) >= MAX_RUNS:
        by_use = sorted(sessions, key=lambda each: sessions[each].seen)[:-2]  # the latest may be in use
        spare = min(by_use, key=lambda each: sessions[each].owed)
        deduplication.forget(box.transaction, sessions.pop(spare))
    box.state.births += 1
    session = sessions[stream] = Session(new_token(), box.state.births)
    return session


def _take_over(box: Mailbox, client: KnownClient, run: str) -> None:
    """Of live clients with one id, the newest wins."""
    box.wake()
    displaced = (*(each for each in client.run.displaced if each != run), client.run.token)
    moves.take_over(box, client, Run(run, displaced[-MAX_RUNS:]))
    client.poll, client.poll_until = "", 0.0


def dismiss(box: Mailbox, client: KnownClient, session: Session) -> None:
    """The client said goodbye."""
    box.wake()
    moves.leave(box, client)
    client.poll, client.poll_until = ENDED, box.now
    client.live_until = min(client.live_until, box.now + (PAGE_LIVE_S if client.is_page else 0))
    session.token = new_token()  # so that a request which the goodbye has overtaken cannot bring it back
    resumes = client.is_page or (client.chosen and not (client.anonymous and not box.state.size))
    if not resumes:
        _end(box, client)
    tidy(box)


def _end(box: Mailbox, client: KnownClient) -> None:
    """It will not be back, unless to ask for acks that it never got."""
    moves.set_receiving(box, client, False)
    if not _is_owed_acks(client):
        _release(box, client)


def disconnect(box: Mailbox) -> None:
    """Open polls are ended by name, whatever the clock does. The time is for a client between two polls."""
    box.wake()
    box.state.disconnected = box.now
    for client in box.state.clients.values():
        client.poll, client.live_until = "", min(client.live_until, box.now + RETURN_WITHIN_S)
        box.tidy_at(client.live_until)


def forget(box: Mailbox, id: str | None) -> None:
    """Remove the client with this id, or all of them, live or not."""
    roster = box.roster
    for clients in (box.state.clients, roster.clients):
        for key in [key for key, client in clients.items() if id in (None, client.id)]:
            _evict(box, clients.pop(key))
    if id is None:
        roster.forgotten.clear()
    box.save_roster()
    box.wake()
    tidy(box)


def tidy(box: Mailbox) -> None:
    """Do what the passing of time calls for, and say when there will be more."""
    state = box.state
    state.due = math.inf
    _tidy_clients(box)
    box.tidy()
    if box.effects.presence == [True] and state.online_until <= box.now:
        state.online, box.effects.presence = False, []  # a goodbye from an offline user changes nothing
    _note_if_offline(box)


def _note_if_offline(box: Mailbox) -> None:
    if box.state.online and box.state.online_until <= box.now:
        box.state.online = False
        box.effects.presence.append(False)


def _tidy_clients(box: Mailbox) -> None:
    """Clients that have ceased to be live go to the roster, unless there is nothing to keep them for."""
    state, leaving = box.state, {}
    for key, client in list(state.clients.items()):
        if client.live_until > box.now:
            box.tidy_at(client.live_until)
        elif _age(box, state.clients.pop(key)) is not None:
            leaving[key] = client
    if leaving or (state.absent is not None and state.absent.due <= box.now):
        box.roster.clients.update(leaving)
        _tidy_roster(box)
    if state.absent is not None:
        box.tidy_at(state.absent.due)
    box.effects.is_gone &= not state.known_clients


def _tidy_roster(box: Mailbox) -> None:
    roster, clients = box.roster, box.roster.clients
    roster.due = math.inf
    for key, client in list(clients.items()):
        if (due := _age(box, client)) is None:
            del clients[key]
        else:
            roster.due = min(roster.due, due)
    by_worth = sorted(
        clients, key=lambda key: (clients[key].chosen, _is_owed_acks(clients[key]), clients[key].seen)
    )
    for key in by_worth[:-MAX_ABSENT]:
        _evict(box, clients.pop(key))
    box.save_roster()


def _age(box: Mailbox, client: KnownClient) -> float | None:
    """Drop what an absent client no longer needs. Returns when to look again, or None if that was all."""
    due = math.inf
    if not client.run.token:
        moves.set_receiving(box, client, False)
    elif client.is_page and not client.chosen:
        due = client.seen + min(client.away or PAGE_KNOWN_S, REMEMBER_S)
        if due <= box.now:
            due = math.inf
            _end(box, client)
    for stream, session in list(client.sessions.items()):
        is_worth_keeping = stream or session.owed or session.lease
        if (until := session.seen + (max(REMEMBER_S, box.rules.ttl) if is_worth_keeping else 0)) <= box.now:
            deduplication.forget(box.transaction, client.sessions.pop(stream))
        else:
            due = min(due, until)
    if client.sessions or (client.chosen and client.receives and not client.anonymous):
        return due
    _release(box, client)
    box.effects.is_gone |= client.anonymous
    return None


def _evict(box: Mailbox, client: KnownClient) -> None:
    """It loses its place, although it may be back. Save the roster afterwards."""
    if client.chosen and client.receives:
        box.roster.forgotten.add(absent.fingerprint(client.id))
    _release(box, client)
    box.effects.is_gone |= client.anonymous


def _release(box: Mailbox, client: KnownClient) -> None:
    """Remove all that is kept for this client."""
    moves.set_receiving(box, client, False)
    while client.sessions:
        deduplication.forget(box.transaction, client.sessions.popitem()[1])
