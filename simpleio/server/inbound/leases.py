"""Lets one request at a time run a session's messages, and keeps a fatal message from blocking the line.

A client that hears nothing sends its batch again, perhaps to another worker, while the first is still
running it. So a request takes the session's lease before its handlers start, and gives it up in the
transaction that records their acks. Nobody renews a lease. Its process has one heartbeat, which names all
the requests that it is running, and whoever finds the lease run out consults that.

A lease that no heartbeat upholds means that its worker died. Any message of that batch may have been the
cause, so each is now a suspect, and runs alone. Only a death while it runs alone counts against a message.
Other clients' messages may still be the cause of that, so from then on it is also isolated: its process
runs no other such message beside it.
"""

import math
from collections.abc import Container

from ..log.transaction import Transaction
from ..rules import Timings
from .records import Session, Tries


def is_free(transaction: Transaction, session: Session, running: Container[str], timings: Timings) -> bool:
    """``running`` has the tokens of this process's requests, which are alive whatever the clock says."""
    if not session.lease:
        return True
    if session.lease in running:
        return False
    now, lease, grace = transaction.now, timings.lease, timings.lease_grace
    if session.lease_until <= now:
        beat = now - transaction.since_heartbeat(session.lease)
        if not session.overdue or beat > session.lease_until - grace:  # it has beaten since that was noticed
            session.overdue = beat + lease <= now
            session.lease_until = now + grace if session.overdue else beat + lease
    session.lease_until = min(session.lease_until, now + lease)  # in case the clock has stepped back
    if session.lease_until > now:
        return False
    note_death(session, session.leased)
    give_up(session)
    return True


def needs_isolation(session: Session, max_attempts: int) -> bool:
    """Whether the next message has been in hand at two deaths, or is a suspect that has one try left."""
    deaths = 0 if session.tries is None else session.tries.deaths
    return session.suspects > 0 and deaths >= min(1, max_attempts - 1)


def note_death(session: Session, suspects: int) -> None:
    if session.suspects and session.tries is not None:
        session.tries.deaths += 1
    session.suspects = max(session.suspects, suspects)


def tries_of(session: Session, id: str) -> Tries:
    """The history of the message that is now at the head of the line."""
    if session.tries is None or session.tries.id != id:
        session.tries = Tries(id, runs=1 if session.suspects else 0)
    return session.tries


def note_answers(session: Session, count: int) -> None:
    session.suspects = max(0, session.suspects - count)
    session.tries = None


def note_no_start(session: Session) -> None:
    if session.tries is not None:
        session.tries.runs -= 1


def note_retry(tries: Tries, now: float, after: float, ttl: float) -> bool:
    """False if the message has been retried for its whole ``ttl``."""
    if tries.retry_until == math.inf:
        tries.retry_until = now + ttl
    tries.retry_at = min(now + after, tries.retry_until)
    return now < tries.retry_until


def take(session: Session, token: str, count: int, until: float) -> None:
    session.lease, session.leased = token, count
    session.lease_until, session.overdue = until, False


def give_up(session: Session) -> None:
    session.lease, session.lease_until, session.overdue, session.leased = "", 0.0, False, 0
