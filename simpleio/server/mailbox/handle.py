"""An operator's handle on a user's mailbox."""

from ...protocol.ids import new_token
from ...queues import ClientStatus, QueuedMessage, QueueStatus, readable
from ..log.inspection import LogHandle, step
from ..log.records import STATUSES, Entry, Sent
from ..stores.contract import Store
from ..transactor import Transactor
from . import moves
from .moves import Mailbox
from .records import FAILED, UNSETTLED

PROBE_USER = ""  # no real user has this name
PROBE_TTL_S = 10.0  # after which the sweep removes a probe whose process died


def users(store: Store) -> list[str]:
    return sorted(user for user in store.keys("") if user != PROBE_USER)


def check(transactor: Transactor) -> None:
    """A real append, since a full store still takes a commit that adds nothing."""
    probe = Sent(new_token(), "", [b"null"], None, PROBE_TTL_S)
    transactor.transact(PROBE_USER, lambda box: box.append(probe))
    transactor.transact(PROBE_USER, lambda box: box.drop(step(box, STATUSES, 0, box.state.next)))


def status(box: Mailbox) -> QueueStatus:
    """Reads no body, and at most one entry for each unsettled status."""
    state = box.state
    first = next(box.walk(UNSETTLED, 0, 1), None)
    clients = [*state.clients.values(), *box.roster.clients.values()]
    return QueueStatus(
        waiting=sum(state.counts[each] for each in UNSETTLED),
        size=state.size,
        oldest=None if first is None else max(0.0, box.now - first.sent),
        failed=state.counts[FAILED],
        clients=tuple(ClientStatus(each.id, each.live_until > box.now, each.seen) for each in clients),
    )


class MailboxHandle(LogHandle):
    _WAITING, _FAILED = UNSETTLED, FAILED

    def __repr__(self) -> str:
        """Only the start of the name, because an anonymous user's name is their secret."""
        return f"<Mailbox of {self._key[: min(4, len(self._key) // 2)]}...>"

    def status(self) -> QueueStatus:
        return self._transact(status)

    def _copy(self, entry: Entry, body: bytes) -> QueuedMessage:
        return QueuedMessage(
            id=entry.id,
            event=entry.event,
            body=readable(body),
            headers=dict(entry.headers or {}),
            time=entry.sent,
            expires=entry.expires,
            error=entry.error if entry.status == FAILED else moves.hindrance(entry),
            client=entry.client or None,
        )

    def _retry(self, id: str | None) -> int:
        return self._change(id, [FAILED], moves.retry)

    def _drop(self, id: str | None) -> int:
        return self._change(id, STATUSES, moves.discard)
