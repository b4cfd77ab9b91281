"""A store as a tool sees it, with no server around it.

A `Server` creates and migrates its store, and sweeps it by its own options. A tool that was given a mistyped
URL, or that runs beside an older server, must do none of that. So a visitor has no thread and no deliveries,
and commits only what it is asked to.
"""

from collections.abc import Iterator

from .._system.access import Access
from ..errors import StoreError
from ..protocol.ids import new_token
from ..queues import Queue, QueueStatus
from . import stores
from .mailbox import handle
from .rules import Rules
from .transactor import Transactor

USERS_A_STEP = 1000


class Visitor:
    """``ttl`` is for the messages that it retries. The default is a server's."""

    def __init__(self, url: str, access: Access, ttl: float | None = None) -> None:
        self.origin = new_token()
        self._store = stores.opener(url, access)(self)
        self._transactor = Transactor(self._store, Rules(ttl=ttl or Rules.ttl), self.origin)

    def mailbox(self, user: str) -> Queue:
        return handle.MailboxHandle(lambda: self._transactor, user)

    def statuses(self) -> Iterator[tuple[str, QueueStatus | StoreError]]:
        """Of every user, in order of name. An error stands for a damaged mailbox."""
        users = handle.users(self._store)
        for start in range(0, len(users), USERS_A_STEP):
            some = users[start : start + USERS_A_STEP]
            yield from zip(some, self._transactor.transact_each(some, handle.status), strict=True)

    def close(self) -> None:
        self._store.close()

    # As the store's listener

    def announced(self, announcement: tuple[str, str] | None) -> None:
        """It waits for nothing."""

    def is_waiting(self) -> bool:
        return False
