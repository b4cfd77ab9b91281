"""Lets one request at a time run a session's messages.

A client that hears nothing sends its batch again, perhaps to another worker, while the first is still
running it. So a request takes the session's lease before its handlers start, renews it while they run, and
gives it up in the transaction that records their acks. A worker that dies stops renewing, and so blocks the
line for a few seconds only.
"""

from collections.abc import Container

from .records import Session

LEASE = 3.0  # seconds for which a killed worker keeps others from its client's messages
GRACE = 2.0  # seconds more, once that is noticed: it may be the store that was away, and not the worker


def take(session: Session, token: str, now: float, running: Container[str]) -> bool:
    """``running`` has the tokens whose handlers are running in this process, whatever the clock says."""
    if session.lease and session.lease_until <= now and not session.overdue:
        session.overdue, session.lease_until = True, now + GRACE
    if session.lease_until > now or session.lease in running:
        return False
    session.lease = token
    renew(session, now)
    return True


def renew(session: Session, now: float) -> None:
    session.lease_until, session.overdue = now + LEASE, False


def give_up(session: Session) -> None:
    session.lease, session.lease_until = "", 0.0
