"""Which clients a user has, which of them are live, and so whether the user is online.

A client is known from its first session until its goodbye, and messages wait for it all that time. One whose
id was chosen stays known after that, so that its next run resumes where this one stopped.

A request in a session that we do not know changes nothing: it may be a late copy from a client that we have
forgotten, and would run its messages again. A live client answers by asking for a new session.
"""

import math
from itertools import islice

from ...errors import TransportError
from ...protocol.ids import new_token
from ...protocol.messages import Request
from . import answers, deduplication
from .mailbox import STEP, Mailbox, awaits
from .records import DELIVERABLE, PASSED, STATUSES, WAITING, Client, Session

REMEMBER = 7 * 86_400.0  # seconds for which an absent client's session is kept, unless the ttl is longer
MAX_ABSENT = 1024  # clients with no request open that one user keeps
MAX_RUNS = 16  # of one client id, whose sessions are kept


def key_of(request: Request) -> str:
    """A peer without sessions never takes the place of one of our clients."""
    return request.client if request.extra.stream else f"\0{request.client}"


def run_of(request: Request) -> str:
    return request.extra.run or request.extra.stream or ""


def find(box: Mailbox, request: Request) -> Session | None:
    client = box.state.clients.get(key_of(request))
    return None if client is None else client.sessions.get(request.extra.stream or "")


def admit(box: Mailbox, request: Request, anonymous: bool) -> tuple[Client, Session] | None:
    """Note that this client is live. None if its session is unknown. Raises TransportError."""
    state, extra, now = box.state, request.extra, box.now
    client, session = state.clients.get(key_of(request)), find(box, request)
    if extra.session is not None and (session is None or session.token != extra.session):
        return None
    live = client is not None and client.live_until > now
    if client is not None and live and run_of(request) in client.displaced:
        raise TransportError("displaced: a newer live client has the same client id; give each its own", 409)
    if not live:
        _make_way(box, client)
    client = client or _enrol(box, request, anonymous)
    session = session or _open_session(box, client, extra.stream or "")
    session.seen = now
    if client.run != run_of(request):
        if live and extra.session is None:  # it may be a late copy, so it must first use its session
            return client, session
        _take_over(box, client, run_of(request))
    if not extra.receive:
        answers.stop_waiting_for(box, client)
    elif not client.receives:
        _resume_receiving(box, client)
    client.receives, client.chosen = extra.receive, extra.chosen
    client.rewinds = max(client.rewinds, extra.rewinds or 0)
    client.seen, client.live_until = now, now + box.rules.offline_after
    box.tidy_at(client.live_until)
    if not state.online:
        state.online = box.effects.presence = True
    return client, session


def _resume_receiving(box: Mailbox, client: Client) -> None:
    """Nothing was kept for this id while its latest run only sent."""
    last = box.state.next - 1
    if sum(1 for _ in box.walk(STATUSES, client.floor, STEP)) < last - client.floor:
        client.lost = last


def _make_way(box: Mailbox, newcomer: Client | None) -> None:
    clients = box.state.clients
    if len(clients) < min(box.rules.max_clients, MAX_ABSENT):
        return
    others = [(key, client) for key, client in clients.items() if client is not newcomer]
    absent = [(key, client) for key, client in others if _busy_until(client) <= box.now]
    if len(others) - len(absent) >= box.rules.max_clients:
        why = f"this user already has max_clients={box.rules.max_clients} clients with a request open"
        raise TransportError(why, 429)
    if len(absent) >= MAX_ABSENT:
        absent.sort(key=lambda pair: (_is_owed_acks(pair[1]), pair[1].chosen, pair[1].seen))
        for key, _ in absent[: 1 + len(absent) - MAX_ABSENT]:
            _forget(box, key)


def _busy_until(client: Client) -> float:
    polling = min(client.poll_until, client.live_until)
    return max([polling, *(session.lease_until for session in client.sessions.values())])


def _is_owed_acks(client: Client) -> bool:
    return any(session.owed or session.lease for session in client.sessions.values())


def _enrol(box: Mailbox, request: Request, anonymous: bool) -> Client:
    """A new client gets what nobody has answered."""
    state = box.state
    first = next(box.walk([WAITING, PASSED], 0, 1), None)
    floor = (state.next if first is None else first.seq) - 1
    state.births += 1
    client = Client(request.client, state.births, run_of(request), {}, floor, floor, anonymous=anonymous)
    client.handed_to_others = max([other.handed for other in box.receivers()], default=0)
    if request.extra.cursor is not None:  # we had forgotten it, so nothing was kept for it
        client.lost = state.next - 1
    state.clients[key_of(request)] = client
    return client


def _open_session(box: Mailbox, client: Client, stream: str) -> Session:
    sessions = client.sessions
    if len(sessions) >= MAX_RUNS:
        by_use = sorted(sessions, key=lambda each: sessions[each].seen)[:-2]  # the latest may be in use
        spare = min(by_use, key=lambda each: sessions[each].owed)
        deduplication.forget(box.transaction, sessions.pop(spare))
    box.state.births += 1
    session = sessions[stream] = Session(new_token(), box.state.births)
    return session


def _take_over(box: Mailbox, client: Client, run: str) -> None:
    """Of live clients with one id, the newest wins."""
    box.wake()
    client.displaced = (*(each for each in client.displaced if each != run), client.run)[-MAX_RUNS:]
    client.run, client.poll, client.poll_until = run, "", 0.0
    if not _ended_among_suspects(box, client):
        client.handed_before = client.handed
    client.started = client.rewinds = client.rewinds_due = 0


def _ended_among_suspects(box: Mailbox, client: Client) -> bool:
    """Whether the last run had yet to start one of its suspects, and so ran nothing that came after them.

    Those would otherwise become suspects too, and with each crash the line would fall further behind.
    """
    if not 0 < client.started < client.handed_before:
        return False
    later = islice(box.walk(DELIVERABLE, client.started, 8), 8)
    return any(entry.seq <= client.handed_before and awaits(client, entry) for entry in later)


def dismiss(box: Mailbox, request: Request, client: Client, session: Session) -> None:
    """The client said goodbye."""
    box.wake()
    answers.forget_start(box, client)
    client.live_until = client.poll_until = box.now
    client.handed = client.floor  # it has run nothing that it has not answered
    session.token = new_token()  # so that a request which the goodbye has overtaken cannot bring it back
    resumes = client.chosen and not (client.anonymous and not box.state.size)
    if not resumes:
        answers.stop_waiting_for(box, client)
        if not _is_owed_acks(client):
            _forget(box, key_of(request))
    tidy(box)


def end_polls(box: Mailbox) -> None:
    """Open polls are ended by name, whatever the clock does. The time is for a client between two polls."""
    box.wake()
    box.state.disconnected = box.now
    for client in box.state.clients.values():
        client.poll = ""


def tidy(box: Mailbox) -> None:
    """Do what the passing of time calls for, and say when there will be more."""
    state = box.state
    state.due = math.inf
    for key, client in list(state.clients.items()):
        if client.live_until > box.now:
            box.tidy_at(client.live_until)
        else:
            _tidy_absent(box, key, client)
    box.tidy()
    answers.tidy(box)
    if state.online and state.online_until <= box.now:
        state.online = False
        just_came = box.effects.presence  # then this is a goodbye from an offline user, and changes nothing
        box.effects.presence = None if just_came else False


def _tidy_absent(box: Mailbox, key: str, client: Client) -> None:
    if not client.run:
        answers.stop_waiting_for(box, client)
    for stream, session in list(client.sessions.items()):
        worth_keeping = bool(stream) or session.owed or bool(session.lease)
        until = max(
            session.lease_until, session.seen + (max(REMEMBER, box.rules.ttl) if worth_keeping else 0)
        )
        if until <= box.now:
            deduplication.forget(box.transaction, client.sessions.pop(stream))
        else:
            box.tidy_at(until)
    if client.sessions or (client.chosen and client.receives and not client.anonymous):
        return
    _forget(box, key)


def _forget(box: Mailbox, key: str) -> None:
    client = box.state.clients.pop(key)
    answers.stop_waiting_for(box, client)
    for session in client.sessions.values():
        deduplication.forget(box.transaction, session)
