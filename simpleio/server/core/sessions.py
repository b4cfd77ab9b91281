"""Which clients a user has, which of them are live, and so whether the user is online. Pure."""

from ...errors import TransportError
from ...protocol.ids import new_token
from ...protocol.messages import Request
from . import spans
from .mailbox import Mailbox
from .records import Session

REMEMBER = 7 * 86_400.0  # seconds for which an absent client's last batch is still known as handled


def key_of(request: Request) -> str:
    return f"{request.extra.stream or ''} {request.client}"


def admit(box: Mailbox, request: Request) -> Session | None:
    """Note that this client is live. None if its session is not one that we know.

    A request in an unknown session may be a late copy from a client that we have forgotten, so it
    changes nothing. A live client answers by asking for a new session.
    """
    state, extra = box.state, request.extra
    peer = state.peers.get(key_of(request))
    if extra.session is not None and (peer is None or peer.session != extra.session):
        return None
    if peer is None:
        peer = _enrol(box, request)
    proven = extra.session is not None
    if extra.stream and (peer.live_until <= box.now or proven > peer.proven):
        _contend(box, peer, peer.proven or proven)
    peer.proven |= proven
    peer.receives = extra.receive
    peer.live_until = box.now + box.rules.offline_after
    state.due = min(state.due, peer.live_until)
    if not state.online:
        state.online = box.effects.presence = True
    return peer


def _enrol(box: Mailbox, request: Request) -> Session:
    state = box.state
    if len(state.peers) >= box.rules.max_clients:
        absent = [key for key, peer in state.peers.items() if _absent(box, peer)]
        if not absent:
            raise TransportError(
                f"this user already has max_clients={box.rules.max_clients} live clients", 429
            )
        _forget(box, min(absent, key=lambda key: (state.peers[key].owed, state.peers[key].live_until)))
    position = box.position(request.extra.cursor)
    known = spans.below(state.next if position is None else position + 1)
    state.births += 1
    peer = Session(request.client, new_token(), state.births, spans.both(state.settled, known))
    state.peers[key_of(request)] = peer
    return peer


def _contend(box: Mailbox, peer: Session, proven: bool) -> None:
    """Of live clients with one id, the newest wins."""
    rivals = [
        other
        for key, other in box.state.peers.items()
        if other.client == peer.client and other is not peer and other.live_until > box.now and key[0] != " "
    ]
    if any(other.proven and other.born > peer.born for other in rivals):
        raise TransportError("displaced: a newer live client has the same client id; give each its own", 409)
    for other in rivals:
        if proven and other.born < peer.born:
            other.live_until = box.state.due = box.now
            box.wake()


def dismiss(box: Mailbox, request: Request, peer: Session) -> None:
    """The client said goodbye."""
    peer.live_until = box.now
    box.wake()
    tidy(box)
    if not peer.owed and _absent(box, peer) and key_of(request) in box.state.peers:
        _forget(box, key_of(request))


def end_polls(box: Mailbox) -> None:
    box.wake()
    for peer in box.state.peers.values():
        peer.poll = ""


def tidy(box: Mailbox) -> None:
    """Do what the passing of time calls for, and say when there will be more."""
    state = box.state
    box.expire()
    box.release()
    due = box.next_due()
    for key, peer in list(state.peers.items()):
        forget_at = peer.live_until + (REMEMBER if peer.proven or peer.owed else 0)
        if _absent(box, peer) and forget_at <= box.now:
            _forget(box, key)
        else:
            due = min(due, peer.live_until if peer.live_until > box.now else max(forget_at, peer.lease_until))
    state.due = due
    if state.online and all(peer.live_until <= box.now for peer in state.peers.values()):
        state.online = False
        just_came = box.effects.presence  # then this is a goodbye from an offline user, and changes nothing
        box.effects.presence = None if just_came else False


def _absent(box: Mailbox, peer: Session) -> bool:
    return max(peer.live_until, peer.lease_until) <= box.now


def _forget(box: Mailbox, key: str) -> None:
    box.save(f"replies {box.state.peers.pop(key).session}", [])
